"""sin, cos and tan. IREE's lose all accuracy near zero and far from it, and lack f64."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx.lowering.iree.workarounds.polynomials import polynomial
from jaxmx.lowering.iree.workarounds.rules import Operation, workaround

_WORD = 32
_MASK = 2**_WORD - 1
# Words of zeros before the point of 1 / 2π, for the exponents of numbers near 1.
_LEADING_WORDS = 2


@workaround("sin", "cos", "tan", when=lambda op: op.takes(jnp.floating), x64=True)
def _trigonometric(op: Operation, x: jax.Array) -> jax.Array:
    quadrant, angle = _reduce(jnp.abs(x))
    terms = 9 if x.dtype == jnp.float64 else 5
    square = angle * angle
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(2 * terms + 1)]
    sine = angle + angle * square * polynomial(square, series[3::2])
    cosine = polynomial(square, series[::2])
    quadrant += op.name == "cos"
    is_odd = quadrant & 1 == 1
    if op.name == "tan":
        result = jnp.where(is_odd, -cosine, sine) / jnp.where(is_odd, sine, cosine)
    else:
        result = jnp.where(is_odd, cosine, sine)
        result = jnp.where(quadrant & 2 == 2, -result, result)
    if op.name != "cos":
        result = jnp.where(jnp.signbit(x), -result, result)
    return jnp.where(jnp.isfinite(x), result, jnp.nan)


def _reduce(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Write x ≥ 0 as quadrant · π/2 + angle, with |angle| ≤ π/4, by Payne and Hanek's method."""
    turns = _turns(x)
    # The top two bits, rounded, are the quadrant. What remains is a signed fraction.
    quadrant = (turns[0] + np.uint32(1 << (_WORD - 3))) >> (_WORD - 2)
    first = lax.bitcast_convert_type(turns[0] - (quadrant << (_WORD - 2)), jnp.int32)
    # Complementing a negative fraction makes all its words add up without cancelling.
    flip = lax.bitcast_convert_type(first >> (_WORD - 1), jnp.uint32)
    fraction = jnp.zeros_like(x)
    for word in reversed([lax.bitcast_convert_type(first, jnp.uint32), *turns[1:]]):
        fraction = (fraction + (word ^ flip).astype(x.dtype)) * 2.0**-_WORD
    angle = jnp.where(first < 0, -fraction, fraction) * math.tau
    is_small = x <= math.pi / 4
    return jnp.where(is_small, 0, quadrant), jnp.where(is_small, x, angle)


def _turns(x: jax.Array) -> list[jax.Array]:
    """The fraction of x / 2π as 32-bit words, highest first, for x ≥ 1/2."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"uint{info.bits}")
    significand = (bits & (2**info.nmant - 1) | 2**info.nmant).astype(jnp.uint64)
    exponent = (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1 + info.nmant)
    factors = [significand] if info.bits == 32 else [significand >> _WORD, significand & _MASK]
    count = 3 * len(factors)
    window = _window(exponent, count, info.maxexp - info.nmant)
    # Long multiplication, dropping the whole turns. Column 0 is the highest.
    columns = [jnp.zeros_like(significand)] * count
    for shift, factor in enumerate(reversed(factors)):
        for place, word in enumerate(window[shift:]):
            product = factor * word.astype(jnp.uint64)
            columns[place] += product & _MASK
            if place:
                columns[place - 1] += product >> _WORD
    for place in range(count - 1, 0, -1):
        columns[place - 1] += columns[place] >> _WORD
    return [column.astype(jnp.uint32) for column in columns[: 2 * len(factors)]]


def _window(exponent: jax.Array, count: int, highest: int) -> list[jax.Array]:
    """`count` words of the fraction of 2^exponent / 2π."""
    start = jnp.maximum(exponent + _LEADING_WORDS * _WORD, 0).astype(jnp.uint32)
    first, shift = start >> 5, start & (_WORD - 1)
    starts = highest // _WORD + _LEADING_WORDS + 1
    table = _inverse_tau(starts + count)

    def word(offset: int) -> jax.Array:
        # Selects stay vectorized and fused, which a gather would not.
        found = jnp.full_like(first, table[offset])
        for place in range(1, starts):
            found = lax.select(first == place, lax.full_like(first, table[place + offset]), found)
        return found

    words = [word(offset) for offset in range(count + 1)]
    return [words[i] << shift | words[i + 1] >> 1 >> (_WORD - 1 - shift) for i in range(count)]


@functools.cache
def _inverse_tau(count: int) -> list[np.uint32]:
    bits = (count - _LEADING_WORDS) * _WORD
    one = 1 << (bits + 64)

    def arccot(n: int) -> int:
        return sum(
            (-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4 + 16)
        )

    tau = 8 * (4 * arccot(5) - arccot(239))  # Machin's formula
    fraction = (one << bits) // tau
    return [np.uint32(fraction >> (_WORD * place) & _MASK) for place in reversed(range(count))]
