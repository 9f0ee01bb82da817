"""JAX's floats of 8 bits and fewer, as one uint8 code an element.

These casts are JAX's own, bit for bit. Unlike `quantize`, they overflow to infinity or NaN.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx import codec
from jaxmx.array_codec import OPS
from jaxmx.formats import SMALL_FLOATS, Element

_F16 = Element("f16", bits=16, mantissa_bits=10, emin=-14, max_code=0x7BFF, has_infinity=True)
_E8M0 = np.dtype(jnp.float8_e8m0fnu)
_E8M0_SMALLEST = codec.SMALLEST_NORMAL >> 1  # the bits of 2**-127


def is_small(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name in SMALL_FLOATS


def decode(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """The f32 value of each code of `dtype`."""
    codes = codes.astype(jnp.int32)
    if dtype == _E8M0:
        bits = OPS.where(codes == 0, _E8M0_SMALLEST, codes << 23)
        return OPS.from_bits(OPS.where(codes == codec.E8M0_NAN, codec.NAN, bits))
    element = _element(dtype)
    values = codec.decode(OPS, element, codes)
    if _code(np.nan, dtype) == element.sign_bit and element.bits == 8:
        # The `fnuz` types have their one NaN in the place of -0.
        bits = OPS.where(codes == element.sign_bit, codec.SIGN | codec.NAN, OPS.to_bits(values))
        return OPS.from_bits(bits)
    return values


def encode(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The codes of `x.astype(dtype)`."""
    bits = _as_f32_bits(x)
    if dtype == _E8M0:
        return _encode_e8m0(bits).astype(jnp.uint8)
    element, nan = _element(dtype), _code(np.nan, dtype)
    # The code after the largest is infinity or NaN. A type that has neither saturates.
    overflowing = dataclasses.replace(element, max_code=_code(np.inf, dtype))
    codes = codec.encode(OPS, overflowing, bits)
    if not _code(-0.0, dtype):
        underflows = (codes == element.sign_bit) & ((bits & codec.MAGNITUDE) < codec.ONE)
        codes = OPS.where(underflows, 0, codes)
    signed_nan = nan | ((bits >> 31) & element.sign_bit)
    return OPS.where((bits & codec.MAGNITUDE) > codec.INFINITY, signed_nan, codes).astype(jnp.uint8)


def codes_of(x: jax.Array) -> jax.Array:
    """The codes that an array of small floats holds."""
    if jax.dtypes.itemsize_bits(x.dtype) == 8:
        return lax.bitcast_convert_type(x, jnp.uint8)
    return encode(x, x.dtype)


def as_array(codes: jax.Array, element: Element) -> jax.Array:
    """The values of an element's codes, in the narrowest JAX type that holds them."""
    if element.bits == jax.dtypes.itemsize_bits(jnp.dtype(element.array_type)) == 8:
        return lax.bitcast_convert_type(codes, element.array_type)
    return codec.decode(OPS, element, codes.astype(jnp.int32)).astype(element.array_type)


def _code(value: float, dtype: np.dtype) -> int:
    with np.errstate(invalid="ignore", over="ignore"):
        return int(np.float32(value).astype(dtype).view(np.uint8))


def _element(dtype: np.dtype) -> Element:
    limits = jnp.finfo(dtype)
    largest = _code(float(limits.max), dtype)
    has_infinity = bool(np.isinf(np.uint8(_code(np.inf, dtype)).view(dtype)))
    return Element(dtype.name, limits.bits, limits.nmant, limits.minexp, largest, has_infinity)


def _encode_e8m0(bits: jax.Array) -> jax.Array:
    """The nearest power of two, with ties upwards. There is no zero and no sign."""
    # XLA takes all that lies between the two smallest powers up.
    codes = OPS.where(bits <= _E8M0_SMALLEST, 0, (bits + (codec.SMALLEST_NORMAL >> 1)) >> 23)
    return OPS.where((bits <= 0) | (bits >= codec.INFINITY), codec.E8M0_NAN, codes)


def _as_f32_bits(x: jax.Array) -> jax.Array:
    """Bits that round as `x` does. A plain convert could be cancelled, or round a second time."""
    if x.dtype in (jnp.bfloat16, jnp.float16):
        bits = lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32)
        return bits << 16 if x.dtype == jnp.bfloat16 else OPS.to_bits(codec.decode(OPS, _F16, bits))
    if x.dtype == jnp.float64:
        # Of the 29 bits that f32 lacks, its last bit records whether any is set.
        bits, lacking = lax.bitcast_convert_type(x, jnp.int64), (1 << 29) - 1
        x = lax.bitcast_convert_type((bits | ((bits & lacking) + lacking)) & ~lacking, jnp.float64)
    return OPS.to_bits(x.astype(jnp.float32))
