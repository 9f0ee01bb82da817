"""Letting matmul kernels read a dense operand as it is stored.

A kernel takes either layout and rounds to bf16 itself. A transpose or a cast in front of it would
otherwise copy the whole matrix in every call.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxmx import jaxprs
from jaxmx.primitives.dot_general import Side, dot_general_p


def read_as_stored(jaxpr: Any) -> Any:
    return jaxprs.map_jaxprs(jaxpr, _rewrite)


def _rewrite(jaxpr: Jaxpr) -> Jaxpr:
    producers = {id(result): equation for equation in jaxpr.eqns for result in equation.outvars}

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is not dot_general_p:
            return equation
        operands, sides = list(equation.invars), dict(equation.params)
        for place, name in ((0, "lhs"), (-1, "rhs")):
            while source := _source(producers.get(id(operands[place])), sides[name]):
                operands[place], sides[name] = source
        return equation.replace(invars=operands, params=sides)

    return jaxprs.with_equations(jaxpr, list(map(rewrite, jaxpr.eqns)))


def _source(producer: JaxprEqn | None, side: Side) -> tuple[Any, Side] | None:
    """What `producer` made an operand from, if the dot can take that instead."""
    if producer is None or side.format or side.stacked:
        return None
    if producer.primitive is lax.convert_element_type_p:
        source: Any = producer.invars[0]
        return (source, side) if source.aval.dtype in (jnp.float32, jnp.bfloat16) else None
    if producer.primitive is lax.transpose_p:
        earlier = side.before_transpose(producer.params["permutation"])
        return None if earlier is None else (producer.invars[0], earlier)
    return None
