"""The matmul in plain StableHLO, as XLA's CPU backend runs it best, for where no kernel serves.

Given the portable form, XLA would write all of the decoded weights to memory. Here they are
decoded a chunk of rows at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx import array_codec, codec
from jaxmx.formats import Format
from jaxmx.lowering import portable
from jaxmx.lowering.xla import decoders
from jaxmx.primitives.dot_general import Side, split_operands
from jaxmx.targets import host_features, host_is_intel

# Values in a chunk: enough for XLA to share among threads, and few enough to stay in cache.
CHUNK_VALUES = 1 << 21
# Weights of fewer bytes are not worth a loop, or compiling a second, faster path.
LEAST_BYTES = 1 << 16


def fenced_dot(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    """The portable dot. XLA cannot run a bf16 dot whose lhs is transposed, and would make one by
    folding in a transpose from either side, so barriers keep those out."""
    operands, lhs, rhs = portable.simplified(operands, lhs, rhs)
    a, b = portable.bf16_operands(operands, lhs, rhs)
    a = a.transpose(*lhs.batch, *lhs.free(a.ndim), *lhs.contracted)
    contracted = range(a.ndim - len(lhs.contracted), a.ndim)
    in_order = Side(tuple(contracted), tuple(range(len(lhs.batch))))
    sums = portable.bf16_dot(lax.optimization_barrier(a), b, in_order, rhs)
    return portable.apply_factors(lax.optimization_barrier(sums), operands, lhs, rhs)


def chunked_dot(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    """A dot with an MX operand, no batch axes and no empty axes."""
    operands, lhs, rhs = portable.simplified(operands, lhs, rhs)
    a, b = split_operands(operands, lhs)
    weights_first = lhs.format and (not rhs.format or a[0].size > b[0].size)
    (leaves, side), (other, other_side) = ((a, lhs), (b, rhs))[:: 1 if weights_first else -1]
    assert side.format
    x = jnp.moveaxis(portable.unscaled_values(other, other_side), other_side.contracted[0], -1)
    codes, scales, factor = leaves
    sums = _multiply(
        codes.reshape(factor.size, -1),
        scales.reshape(factor.size, -1),
        array_codec.in_blocks(x.reshape(-1, x.shape[-1]), side.format),
        side.format,
    )
    rows = (factor.shape, x.shape[:-1])
    sums = sums.reshape(rows[0] + rows[1]) if weights_first else sums.T.reshape(rows[1] + rows[0])
    return portable.apply_factors(sums, operands, lhs, rhs)


def _multiply(codes: jax.Array, scales: jax.Array, x: jax.Array, format: Format) -> jax.Array:
    """[n, bytes] against [m, blocks, block], as [n, m]."""
    operands = (codes, scales, decoders.in_parts(x, format), format)
    carefully = functools.partial(_by_f32_dots, *operands, decoders.exact)
    if codes.size < LEAST_BYTES:
        return carefully()
    lift = decoders.lift(format)
    if len(x) == 1:
        sums, fits = _by_products(*operands), np.True_
        lift += codec.VALUE_LIFT
    elif "avx512bf16" in host_features() and not host_is_intel():
        sums, fits = _by_bf16_dots(*operands), decoders.fits_bf16(scales, format)
    else:
        sums, fits = _by_f32_dots(*operands, decoders.lifted_f32), np.True_
    # Lifted sums cannot underflow, and one that overflowed is not finite.
    is_right = jnp.isfinite(sums).all() & fits
    return lax.cond(is_right, lambda: sums * np.float32(2.0**-lift), carefully)


def _by_f32_dots(
    codes: jax.Array,
    scales: jax.Array,
    x_parts: Sequence[jax.Array],
    format: Format,
    decode: Callable[[jax.Array, jax.Array, Format], list[jax.Array]],
) -> jax.Array:
    columns = [part.T for part in x_parts]

    def multiply_chunk(codes: jax.Array, scales: jax.Array) -> jax.Array:
        return _total(map(_dot, decode(codes, scales, format), columns))

    return _in_chunks(multiply_chunk, codes, scales, len(x_parts[0]), format)


def _by_bf16_dots(
    codes: jax.Array, scales: jax.Array, x_parts: Sequence[jax.Array], format: Format
) -> jax.Array:
    """XLA's bf16 dot is the faster with the weights on the right, where the barrier keeps them."""
    rows = [part.astype(jnp.bfloat16) for part in x_parts]

    def multiply_chunk(codes: jax.Array, scales: jax.Array) -> jax.Array:
        parts = decoders.lifted_bf16(codes, scales, format)
        sums = _total(map(functools.partial(_dot, b_axis=1), rows, parts))
        return lax.optimization_barrier(sums).T

    return _in_chunks(multiply_chunk, codes, scales, len(x_parts[0]), format)


def _by_products(
    codes: jax.Array, scales: jax.Array, x_parts: Sequence[jax.Array], format: Format
) -> jax.Array:
    """For one row. The products fuse with the decode, and a dot adds them faster than a sum."""
    lifted = [part * np.float32(2.0**codec.VALUE_LIFT) for part in x_parts]

    def multiply_chunk(codes: jax.Array, scales: jax.Array) -> jax.Array:
        products = _total(map(jnp.multiply, decoders.unscaled(codes, format), lifted))
        multipliers = decoders.spread(decoders.lifted_multipliers(scales, format), products)
        return _dot(products * multipliers, jnp.ones_like(lifted[0]).T)

    return _in_chunks(multiply_chunk, codes, scales, 1, format)


def _in_chunks(
    multiply_chunk: Callable[[jax.Array, jax.Array], jax.Array],
    codes: jax.Array,
    scales: jax.Array,
    m: int,
    format: Format,
) -> jax.Array:
    if codes.size < LEAST_BYTES:
        return lax.optimization_barrier(multiply_chunk(codes, scales))  # as in `fenced_dot`
    n = len(codes)
    # Outside a loop, XLA would decode all of a model's layers at once, and fuse the making of x
    # into the decode, which it then fails to vectorize. It unrolls a loop of one step.
    rows = math.ceil(n / max(2, math.ceil(scales.size * format.block / CHUNK_VALUES)))

    def step(number: jax.Array, sums: jax.Array) -> jax.Array:
        # Both the slices and the update clamp, so the last chunk moves back to end at n.
        chunk = (lax.dynamic_slice_in_dim(leaf, number * rows, rows) for leaf in (codes, scales))
        return lax.dynamic_update_slice_in_dim(sums, multiply_chunk(*chunk), number * rows, 0)

    return lax.fori_loop(0, math.ceil(n / rows), step, jnp.zeros((n, m), jnp.float32))


def _dot(a: jax.Array, b: jax.Array, b_axis: int = 0) -> jax.Array:
    numbers = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a, b, numbers, lax.Precision.DEFAULT, jnp.float32)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def choose(avals: Sequence[Any], *, is_alone: bool, lhs: Side, rhs: Side) -> Callable[..., Any]:
    """`is_alone` says that XLA will not shard the operands: a loop over rows would gather them."""
    sizes = [size for aval in avals for size in aval.shape]
    is_plain = not lhs.batch and all(isinstance(size, int) and size for size in sizes)
    is_packed = any(side.format and not side.across for side in (lhs, rhs))
    return chunked_dot if is_packed and is_plain and is_alone else fenced_dot
