"""Dropping shardings and placements, which IREE cannot parse, and which one device does not need.

They go from the jaxpr, before lowering, because JAX writes the mesh of any sharding that it meets
into the module.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxmx.lowering.iree.workarounds.registry import workaround_pass

_PLACEMENTS = ("sharding_constraint", "reshard", "layout_constraint", "device_put")


@workaround_pass("jit", *_PLACEMENTS)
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
