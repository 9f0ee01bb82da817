"""The codec applied to whole JAX arrays, whose blocks run along the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx import codec, packing
from jaxmx.formats import Format


def _narrow(value: Any) -> Any:
    """Keep Python's integers 32 bits wide under `jax_enable_x64`."""
    return np.int32(value) if isinstance(value, int) else value


class _ArrayOps:
    def where(self, condition: Any, yes: Any, no: Any) -> jax.Array:
        return jnp.where(condition, _narrow(yes), _narrow(no))

    def minimum(self, a: Any, b: Any) -> jax.Array:
        return jnp.minimum(a, b)

    def maximum(self, a: Any, b: Any) -> jax.Array:
        return jnp.maximum(a, b)

    def quotient(self, a: Any, b: Any) -> jax.Array:
        return lax.div(a, b)

    def to_bits(self, value: Any) -> jax.Array:
        return lax.bitcast_convert_type(value, jnp.int32)

    def from_bits(self, bits: Any) -> jax.Array:
        return lax.bitcast_convert_type(bits, jnp.float32)

    def to_float(self, integer: Any) -> jax.Array:
        return integer.astype(jnp.float32)

    def to_int(self, value: Any) -> jax.Array:
        return value.astype(jnp.int32)

    def block_max(self, value: Any) -> jax.Array:
        return value.max(axis=-1, keepdims=True)

    def block_sum(self, value: Any) -> jax.Array:
        return value.sum(axis=-1, keepdims=True)


OPS = _ArrayOps()


def in_blocks(x: jax.Array, format: Format) -> jax.Array:
    """Pad the last axis with zeros and split it into `[blocks, block]`."""
    *rows, length = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(rows) + [(0, -length % format.block)])
    return padded.reshape(*rows, format.blocks(length), format.block)


def quantize(
    x: jax.Array,
    tensor_scale: jax.Array,
    noise: jax.Array | None = None,
    *,
    format: Format,
    rule: str,
) -> tuple[jax.Array, jax.Array]:
    """The packed codes and the scale bytes of f32 `x`. `tensor_scale` has one value a row."""
    codes, scales = codec.quantize_block(
        OPS,
        format,
        rule,
        in_blocks(OPS.to_bits(x), format),
        OPS.to_bits(tensor_scale)[..., None, None],
        None if noise is None else in_blocks(noise, format),
    )
    return packing.pack(codes.astype(jnp.uint8), format), scales[..., 0].astype(jnp.uint8)


def dequantize(
    codes: jax.Array,
    scales: jax.Array,
    factor_bits: jax.Array | None,
    *,
    format: Format,
    padding: int,
) -> jax.Array:
    """The f32 values of an MXTensor's leaves; without `factor_bits`, element × scale alone."""
    values = codec.dequantize_block(
        OPS,
        format,
        packing.unpack(jnp.asarray(codes), format).astype(jnp.int32),
        scales.astype(jnp.int32)[..., None],
        None if factor_bits is None else OPS.to_bits(factor_bits)[..., None, None],
    )
    *rows, blocks = scales.shape
    length = blocks * format.block
    return values.reshape(*rows, length)[..., : length - padding]


def fold_scale(
    codes: jax.Array,
    scales: jax.Array,
    factor_bits: jax.Array,
    alpha: jax.Array,
    *,
    format: Format,
) -> tuple[jax.Array, jax.Array]:
    """The scale bytes and factor bits after multiplying by `alpha`, a prefix of the rows' shape."""
    alpha = lax.broadcast_in_dim(alpha, factor_bits.shape, tuple(range(alpha.ndim)))
    # Exponents are added apart from significands, so a product beyond f32's range can still fold.
    (a, a_exponent), (b, b_exponent) = (
        codec.frexp(OPS, OPS.to_bits(value)) for value in (factor_bits, alpha)
    )
    factor, carry = codec.frexp(OPS, OPS.to_bits(OPS.from_bits(a) * OPS.from_bits(b)))
    exponent = a_exponent + b_exponent + carry
    whole_product = codec.ldexp(OPS, factor, exponent)
    if format.scale != "e8m0":
        return scales, lax.bitcast_convert_type(whole_product, jnp.uint32)

    element = format.element
    magnitude = np.uint8(0xFF if element.is_integer else element.sign_bit - 1)
    has_values = (packing.unpack(codes, format) & magnitude).max(axis=-1) > 0
    movable = has_values & (scales != codec.E8M0_NAN)
    moved = scales.astype(jnp.int32) + exponent[..., None]
    blocked = (movable & ((moved < 0) | (moved > 254))).any(axis=-1)
    absorbs = ~blocked & (codec.exponent_field(factor) == codec.BIAS)
    return (
        jnp.where(movable & absorbs[..., None], moved.astype(jnp.uint8), scales),
        lax.bitcast_convert_type(jnp.where(absorbs, factor, whole_product), jnp.uint32),
    )
