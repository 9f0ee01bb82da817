"""Integers: IREE's casts from floats do not saturate, and it often takes unsigned for signed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx.lowering.iree.workarounds.rules import Operation, workaround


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


def _as_signed(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


@workaround(
    "rev", "cumsum", "cumprod", "cummax", "cummin", when=lambda op: op.takes(jnp.unsignedinteger)
)
def _on_signed_bits(op: Operation, x: jax.Array) -> jax.Array:
    signed = _as_signed(x)
    # With the top bit flipped, signed integers are in the unsigned order.
    flip = jnp.iinfo(signed.dtype).min if op.name in ("cummax", "cummin") else 0
    return lax.bitcast_convert_type(op.bind(signed ^ flip) ^ flip, x.dtype)


def _has_unsigned_operand(op: Operation) -> bool:
    return any(x.dtype.kind in "ub" for x in op.operands)


@workaround("dot_general", "conv_general_dilated", when=_has_unsigned_operand)
def _signed_product(op: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = op.results[0].dtype
    operands = [x.astype(jnp.int32 if dtype.kind == "b" else dtype) for x in (a, b)]
    if dtype.kind != "u":
        return op.bind(*operands, preferred_element_type=None).astype(dtype)
    sums = op.bind(*map(_as_signed, operands), preferred_element_type=None)
    return lax.bitcast_convert_type(sums, dtype)
