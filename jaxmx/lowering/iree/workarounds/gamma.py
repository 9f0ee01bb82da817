"""The gamma family. IREE builds it from its own sine and power, which fail near the poles.

All of it is computed in f64, so f32 results stay accurate where terms cancel, near the zeros.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.polynomials import polynomial
from jaxmx.lowering.iree.workarounds.rules import Operation, workaround

# The series below are accurate from here on. A recurrence carries smaller arguments up to them.
_SHIFT = 10
# The Bernoulli numbers B2, B4, ..., by their index.
_BERNOULLI = {
    2: 1 / 6,
    4: -1 / 30,
    6: 1 / 42,
    8: -1 / 30,
    10: 5 / 66,
    12: -691 / 2730,
    14: 7 / 6,
    16: -3617 / 510,
}


def _sin_pi(x: jax.Array) -> jax.Array:
    """sin(πx), for |x| ≤ 1/2."""
    series = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(11)]
    return x * polynomial(x * x, series)


def _lgamma(x: jax.Array) -> jax.Array:
    """Stirling's series, reflected for negative x."""
    size = jnp.abs(x)
    is_small = size < _SHIFT
    z = jnp.where(is_small, size + _SHIFT, size)
    series = polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    steps = jnp.where(is_small, math.prod((size + k for k in range(1, _SHIFT)), start=size), 1)
    y = (z - 0.5) * (jnp.log(z) - 1) + (math.log(math.tau) - 1) / 2 + series - jnp.log(steps)
    y = jnp.where((size == 1) | (size == 2), 0, y)
    reflected = -jnp.log(jnp.abs(_sin_pi(x - jnp.rint(x))) / math.pi) - jnp.log(size) - y
    return jnp.where(jnp.isinf(x) | (x == 0), jnp.inf, jnp.where(x < 0, reflected, y))


def _digamma(x: jax.Array) -> jax.Array:
    """The derivative of the same. As under XLA, it is NaN at the poles."""
    positive = jnp.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    y = jnp.log(z) - 0.5 / z - series - sum(1 / (positive + k) for k in reversed(range(_SHIFT)))
    from_pole = x - jnp.rint(x)
    y = jnp.where(x < 0, y - math.pi * _sin_pi(0.5 - jnp.abs(from_pole)) / _sin_pi(from_pole), y)
    return jnp.where(_is_pole(x), jnp.nan, y)


def _is_pole(x: jax.Array) -> jax.Array:
    return (x <= 0) & (x == jnp.floor(x))


def _tail(s: jax.Array, q: jax.Array) -> jax.Array:
    """The sum of (q + k)^-s over all k ≥ 0, for q ≥ 0, by the Euler-Maclaurin formula."""

    def term(k: jax.Array | int) -> jax.Array:
        return jnp.exp(-s * jnp.log(q + k))

    head = lax.fori_loop(0, _SHIFT, lambda k, total: total + term(k), jnp.zeros_like(q))
    z = q + _SHIFT
    rest, factor = z / (s - 1) + 0.5, s / z
    for n, b in _BERNOULLI.items():
        rest += factor * (b / math.factorial(n))
        factor *= (s + n - 1) * (s + n) / (z * z)
    power = term(_SHIFT)
    return head + jnp.where(power == 0, 0, power * rest)


def _zeta(s: jax.Array, q: jax.Array) -> jax.Array:
    """Hurwitz's. For negative q, the terms up to zero are a difference of two tails."""
    fraction, is_whole = q - jnp.floor(q), s == jnp.floor(s)
    is_odd = is_whole & (s / 2 != jnp.floor(s / 2))
    starts = jnp.stack([jnp.where(q < 0, fraction, q), jnp.abs(jnp.ceil(q) - q), 1 + jnp.abs(q)])
    above, below, beyond = _tail(s, starts)
    y = above + jnp.where(q < 0, jnp.where(is_odd, beyond - below, below - beyond), 0)
    y = jnp.where(_is_pole(q), jnp.where(is_odd, jnp.nan, jnp.inf), y)
    y = jnp.where((s < 1) | ((q <= 0) & ~is_whole), jnp.nan, y)
    return jnp.where(s == 1, jnp.inf, y)


def _polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    sign = jnp.where(n / 2 == jnp.floor(n / 2), -1, 1)
    y = jnp.where(n == 0, _digamma(x), sign * jnp.exp(_lgamma(n + 1)) * _zeta(n + 1, x))
    return jnp.where((n < 0) | (n != jnp.floor(n)), jnp.nan, y)


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "digamma": _digamma,
    "lgamma": _lgamma,
    "polygamma": _polygamma,
    "zeta": _zeta,
}


@workaround(*_FUNCTIONS, x64=True)
def _in_f64(op: Operation, *operands: jax.Array) -> jax.Array:
    if len(operands) > 1:
        # IREE would keep an array in memory for each step that depends on a constant alone.
        operands = lax.optimization_barrier(operands)
    wide = jnp.broadcast_arrays(*(x.astype(jnp.float64) for x in operands))
    return _FUNCTIONS[op.name](*wide).astype(op.results[0].dtype)
