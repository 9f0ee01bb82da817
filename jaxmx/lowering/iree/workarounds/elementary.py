"""Functions whose special values or accuracy IREE's approximations miss."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.polynomials import polynomial
from jaxmx.lowering.iree.workarounds.rules import Operation, workaround


def _is_real(op: Operation) -> bool:
    return op.takes(jnp.floating)


@workaround("pow", when=_is_real, x64=True)
def _pow(op: Operation, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = jnp.broadcast_arrays(x, y.astype(x.dtype))
    size = (_f64_power if x.dtype == jnp.float64 else _f32_power)(jnp.abs(x), y)
    size = jnp.where(jnp.abs(x) == 1, jnp.where(jnp.isnan(y), y, 1), size)
    is_whole = jnp.floor(y) == y
    is_odd = is_whole & (jnp.floor(y / 2) != y / 2)
    result = jnp.where(jnp.signbit(x) & is_odd, -size, size)
    result = jnp.where((x < 0) & jnp.isfinite(x) & ~is_whole, jnp.nan, result)
    return jnp.where((y == 0) | (x == 1), 1, result)


def _f32_power(x: jax.Array, y: jax.Array) -> jax.Array:
    # In f32 this is tens of ulps off, which rotary frequencies cannot afford.
    return jnp.exp(y.astype(jnp.float64) * jnp.log(x.astype(jnp.float64))).astype(x.dtype)


def _f64_power(x: jax.Array, y: jax.Array) -> jax.Array:
    """Small whole powers are multiplied out, so that 2 ** 3 is 8."""
    whole = jnp.where(jnp.abs(y) < 64, jnp.trunc(y), 0)
    count, power, square = jnp.abs(whole).astype(jnp.int32), jnp.ones_like(x), x
    for bit in range(6):
        power, square = jnp.where(count >> bit & 1, power * square, power), square * square
    rest = jnp.where(y == whole, 1, jnp.exp((y - whole) * jnp.log(x)))
    return jnp.where(whole < 0, rest / power, rest * power)


@workaround("atan2", when=_is_real)
def _atan2(op: Operation, y: jax.Array, x: jax.Array) -> jax.Array:
    rise, run = jnp.abs(y), jnp.abs(x)
    slope = jnp.where(
        rise == run, (rise != 0).astype(y.dtype), lax.min(rise, run) / lax.max(rise, run)
    )
    angle = _atan_of_fraction(slope)
    angle = jnp.where(rise > run, math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


def _atan_of_fraction(x: jax.Array) -> jax.Array:
    is_high = x > math.tan(math.pi / 8)
    x = jnp.where(is_high, (x - 1) / (x + 1), x)
    terms = 21 if x.dtype == jnp.float64 else 9
    angle = x * polynomial(x * x, [(-1) ** n / (2 * n + 1) for n in range(terms)])
    return jnp.where(is_high, math.pi / 4 + angle, angle)


@workaround("cbrt", when=_is_real)
def _cbrt(op: Operation, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), x, op.stock(x))
