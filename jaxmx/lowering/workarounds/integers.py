"""Integer operations that XLA defines and IREE leaves to the hardware, where they may trap."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx.lowering.workarounds.rules import Operation, workaround


@workaround("div", "rem", when=lambda op: op.takes(jnp.integer))
def _divide(op: Operation, x: jax.Array, y: jax.Array) -> jax.Array:
    """x / 0 has all bits set and x % 0 is x. The smallest integer over -1 wraps."""
    unsafe = y == 0
    if op.takes(jnp.signedinteger):
        unsafe |= y == -1
    result = op.stock(x, jnp.where(unsafe, 1, y))
    if op.name == "rem":
        return jnp.where(y == 0, x, result)
    return jnp.where(y == 0, ~jnp.zeros_like(x), jnp.where(unsafe, -result, result))


def _is_float_to_integer(op: Operation) -> bool:
    return op.takes(jnp.floating) and jnp.issubdtype(op.results[0].dtype, jnp.integer)


@workaround("convert_element_type", when=_is_float_to_integer)
def _saturate(op: Operation, x: jax.Array) -> jax.Array:
    """Values out of range saturate, and NaN is 0."""
    dtype = op.results[0].dtype
    limits = jnp.iinfo(dtype)
    x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    # Both are zero or a power of two, so they are exact.
    low, beyond = float(limits.min), float(limits.max + 1)
    inside = op.stock(jnp.where((x >= low) & (x < beyond), x, 0))
    lowest, highest = (lax.full_like(inside, np.array(v, dtype)) for v in (limits.min, limits.max))
    return lax.select(x >= beyond, highest, lax.select(x < low, lowest, inside))
