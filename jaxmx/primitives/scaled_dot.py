"""JAX's own block-scaled matmuls, `lax.scaled_dot` and `jax.nn.scaled_matmul`, as jaxmx's."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxmx.errors import JaxmxValueError
from jaxmx.formats import format_of_arrays
from jaxmx.primitives.dot_general import dot_general
from jaxmx.primitives.round_bf16 import round_bf16
from jaxmx.small_floats import codes_of
from jaxmx.tensor import MXTensor


def choose_rule(equation: JaxprEqn) -> Callable[..., Any] | None:
    return RULES.get(equation.primitive.name)


def _scaled_dot(*arrays: jax.Array, dimension_numbers: Any, preferred_element_type: Any) -> Any:
    a, b = map(_as_operand, arrays[:2], arrays[2:], dimension_numbers[0])
    sums = dot_general(a, b, dimension_numbers)
    return sums.astype(preferred_element_type or jnp.bfloat16)


def _scaled_matmul(*arrays: jax.Array, preferred_element_type: Any) -> Any:
    length, blocks = arrays[0].shape[-1], arrays[2].shape[-1]
    if length and (not blocks or length % blocks):
        raise JaxmxValueError(f"scaled_matmul cannot share {length} elements among {blocks} scales")
    numbers = (((2,), (2,)), ((0,), (0,)))
    return _scaled_dot(
        *arrays, dimension_numbers=numbers, preferred_element_type=preferred_element_type
    )


def _as_operand(elements: jax.Array, scales: jax.Array, contracted: Sequence[int]) -> Any:
    """An MXTensor where a format fits, and else the bf16 products that JAX defines."""
    if not elements.size:
        return elements.astype(jnp.bfloat16)
    format = format_of_arrays(elements.dtype.name, scales.dtype.name)
    if format and len(contracted) == 1:
        (axis,) = contracted
        length, count = elements.shape[axis], scales.shape[axis]
        # A scale may span several of the format's blocks, or a whole row of any length.
        if count == 1 or length % (count * format.block) == 0:
            scales = jnp.repeat(scales, format.blocks(length) // count, axis)
            codes = (jnp.moveaxis(codes_of(x), axis, -1) for x in (elements, scales))
            t = MXTensor.from_parts(next(codes), next(codes), format.name)
            return t.transpose(*range(axis), -1, *range(axis, t.ndim - 1))
    for axis in contracted:
        scales = jnp.repeat(scales, elements.shape[axis] // scales.shape[axis], axis)
    # Each is rounded to bf16 here, and their product by the dot.
    a, b = (round_bf16(x.astype(jnp.float32)) for x in (elements, scales))
    return a * b


RULES: dict[str, Callable[..., Any]] = {
    "scaled_dot": _scaled_dot,
    "scaled_matmul_wrapper": _scaled_matmul,
}
