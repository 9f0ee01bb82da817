"""On one device, where an array lives means nothing, and IREE cannot parse JAX's word for it.

These go before lowering, which would describe the mesh of any sharding that it met.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_PLACEMENTS = ("sharding_constraint", "reshard", "layout_constraint", "device_put")


def choose_rule(equation: JaxprEqn) -> Callable[..., Any] | None:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        return _call if any(isinstance(x, jax.sharding.Sharding) for x in shardings) else None
    return _identity if name in _PLACEMENTS else None


def _identity(*operands: Any, **params: Any) -> Any:
    return operands


def _call(*operands: Any, jaxpr: Any, **params: Any) -> Any:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)
