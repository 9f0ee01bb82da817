"""The f64 functions that IREE expects from a C library which its modules do not have."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.polynomials import polynomial
from jaxmx.lowering.iree.workarounds.rules import Operation, workaround

_SIGNIFICAND = 2**52 - 1
_HUGE = 1e9  # from here on, 1 is lost beside a square


def _expm1(x: jax.Array) -> jax.Array:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 17)])
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1)


def _log1p(x: jax.Array) -> jax.Array:
    rounded = 1 + x
    correction = jnp.where(x < _HUGE, x / (rounded - 1), 1)
    return jnp.where(rounded == 1, x, jnp.log(rounded) * correction)


def _tanh(x: jax.Array) -> jax.Array:
    t = jnp.expm1(-2 * jnp.abs(x))
    return jnp.copysign(t / (t + 2), x)


def _sinh(x: jax.Array) -> jax.Array:
    t = jnp.expm1(jnp.abs(x))
    return jnp.copysign(jnp.where(jnp.abs(x) < 20, (t + t / (t + 1)) / 2, jnp.cosh(x)), x)


def _asinh(x: jax.Array) -> jax.Array:
    size = jnp.abs(x)
    near = jnp.log1p(size + x * x / (1 + jnp.sqrt(1 + x * x)))
    return jnp.copysign(jnp.where(size < _HUGE, near, jnp.log(size) + math.log(2)), x)


def _acosh(x: jax.Array) -> jax.Array:
    near = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x < _HUGE, near, jnp.log(x) + math.log(2))


def _cbrt(x: jax.Array) -> jax.Array:
    root = jnp.copysign(jnp.exp(jnp.log(jnp.abs(x)) / 3), x)
    return jnp.where(jnp.isfinite(x) & (x != 0), root - (root - x / (root * root)) / 3, x)


def _erf_inv(x: jax.Array) -> jax.Array:
    """Halley's method, from Winitzki's approximation."""
    size, a = jnp.abs(x), 0.147
    log = jnp.log1p(-size * size)
    middle = 2 / (math.pi * a) + log / 2
    y = jnp.where(
        size < 1e-3, size * math.sqrt(math.pi) / 2, jnp.sqrt(jnp.sqrt(middle**2 - log / a) - middle)
    )
    for _ in range(3):
        miss = jnp.where(size < 0.5, lax.erf(y) - size, 1 - size - lax.erfc(y))
        y -= miss / (2 / math.sqrt(math.pi) * jnp.exp(-y * y) + y * miss)
    return jnp.copysign(jnp.where(size == 1, jnp.inf, y), x)


def _rem(x: jax.Array, y: jax.Array) -> jax.Array:
    """Long division, in which every subtraction is exact."""
    x, divisor = jnp.broadcast_arrays(x, jnp.abs(y))
    is_defined = jnp.isfinite(x) & (divisor >= jnp.finfo(x.dtype).tiny)

    def subtract(rest: jax.Array) -> jax.Array:
        bits = rest.view(jnp.int64) & ~_SIGNIFICAND | divisor.view(jnp.int64) & _SIGNIFICAND
        multiple = bits.view(x.dtype)
        return jnp.where(
            rest >= divisor, rest - jnp.where(multiple > rest, multiple / 2, multiple), rest
        )

    start = jnp.where(is_defined, jnp.abs(x), jnp.nan)
    return jnp.copysign(lax.while_loop(lambda rest: jnp.any(rest >= divisor), subtract, start), x)


_FUNCTIONS = {
    "acos": lambda x: lax.atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "acosh": _acosh,
    "asin": lambda x: lax.atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "cbrt": _cbrt,
    "erf_inv": _erf_inv,
    "expm1": _expm1,
    "log1p": _log1p,
    "rem": _rem,
    "sinh": _sinh,
    "tanh": _tanh,
}


@workaround(*_FUNCTIONS, when=lambda op: op.dtype == jnp.float64, x64=True)
def _from_exp_and_log(op: Operation, *operands: jax.Array) -> jax.Array:
    return _FUNCTIONS[op.name](*operands)  # type: ignore[operator]
