"""The matmul as XLA's CPU backend runs it best, for plain `jax.jit` and for eager calls.

Given the portable form, XLA would write all of the decoded weights to memory. Here they are
decoded a chunk of rows at a time, in forms that its loop vectorizer can handle.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxmx import array_codec, codec
from jaxmx.array_codec import OPS
from jaxmx.formats import E4M3, Format
from jaxmx.lowering import portable
from jaxmx.lowering.targets import host_features
from jaxmx.packing import planes
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands

# Large enough for XLA to share among threads, and small enough to stay in cache.
CHUNK_ELEMENTS = 1 << 22
# From this many rows of activations, a bf16 dot repays the cost of packing its operands.
LEAST_BF16_ROWS = 64


def fenced_dot(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    """The portable dot. XLA cannot run a bf16 dot whose lhs is transposed, and would make one by
    folding in a transpose from either side, so barriers keep those out."""
    a, b = portable.bf16_operands(operands, lhs, rhs)
    a = a.transpose(*lhs.batch, *lhs.free(a.ndim), *lhs.contracted)
    contracted = range(a.ndim - len(lhs.contracted), a.ndim)
    in_order = Side(tuple(contracted), tuple(range(len(lhs.batch))))
    sums = portable.bf16_dot(lax.optimization_barrier(a), b, in_order, rhs)
    return portable.apply_factors(lax.optimization_barrier(sums), operands, lhs, rhs)


def chunked_dot(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    """A dot with an MX operand, no batch axes and no empty axes."""
    a, b = split_operands(operands, lhs)
    weights_first = lhs.format and (not rhs.format or a[0].size > b[0].size)
    (leaves, side), (other, other_side) = ((a, lhs), (b, rhs))[:: 1 if weights_first else -1]
    assert side.format
    x = jnp.moveaxis(portable.unscaled_values(other, other_side), other_side.contracted[0], -1)
    codes, scales, factor = leaves
    sums = _multiply(
        codes.reshape(factor.size, -1, side.format.block_bytes),
        scales.reshape(factor.size, -1),
        array_codec.in_blocks(x.reshape(-1, x.shape[-1]), side.format),
        side.format,
    )
    rows = (factor.shape, x.shape[:-1])
    sums = sums.reshape(rows[0] + rows[1]) if weights_first else sums.T.reshape(rows[1] + rows[0])
    return portable.apply_factors(sums, operands, lhs, rhs)


def _multiply(codes: jax.Array, scales: jax.Array, x: jax.Array, format: Format) -> jax.Array:
    """[n, blocks, bytes] against [m, blocks, block], as [n, m]."""
    n, m = len(codes), len(x)
    # Splitting x as the codes are packed is far cheaper than putting the codes in order.
    x_parts = jnp.split(x, 8 // min(planes(format)), axis=-1)
    dtype = jnp.bfloat16 if m >= LEAST_BF16_ROWS and "avx512bf16" in host_features() else x.dtype
    columns = [part.reshape(m, -1).T.astype(dtype) for part in x_parts]
    dot = functools.partial(
        jnp.matmul, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32
    )

    def multiply_chunk(codes: jax.Array, scales: jax.Array) -> jax.Array:
        parts = _decode(codes, scales, format)
        if m == 1:
            # The products fuse with the decode, and a dot adds them up faster than a sum does.
            products = _total([part * values for part, values in zip(parts, x_parts, strict=True)])
            return dot(products.reshape(len(codes), -1), jnp.ones_like(columns[0]))
        matrices = [part.reshape(len(codes), -1).astype(dtype) for part in parts]
        return _total(list(map(dot, matrices, columns)))

    chunks = math.ceil(n * x[0].size / CHUNK_ELEMENTS)
    rows = math.ceil(n / chunks)

    def step(number: jax.Array, sums: jax.Array) -> jax.Array:
        # Both the slices and the update clamp, so the last chunk moves back to end at n.
        chunk = (lax.dynamic_slice_in_dim(leaf, number * rows, rows) for leaf in (codes, scales))
        return lax.dynamic_update_slice_in_dim(sums, multiply_chunk(*chunk), number * rows, 0)

    if rows == n:
        return lax.optimization_barrier(multiply_chunk(codes, scales))  # as in `fenced_dot`
    return lax.fori_loop(0, math.ceil(n / rows), step, jnp.zeros((n, m), jnp.float32))


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def _decode(codes: jax.Array, scales: jax.Array, format: Format) -> list[jax.Array]:
    """element × scale, as one array for each of the elements that share a byte."""
    element = format.element
    words = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16)
    if element.is_integer:
        parts = [words.astype(jnp.float32)]
    else:
        parts = [
            lax.bitcast_convert_type(codec.as_f16_bits(element, part), jnp.float16)
            for part in _left_aligned(words, format)
        ]
    scale = scales.astype(jnp.int32)[..., None]
    if format.scale == "e4m3":
        multiplier = codec.decode(OPS, E4M3, scale) * np.float32(2.0 ** codec.shortfall(element))
        return [part.astype(jnp.float32) * multiplier for part in parts]
    first, second = map(OPS.from_bits, codec.scale_halves(OPS, scale, codec.shortfall(element)))
    return [part.astype(jnp.float32) * first * second for part in parts]


def _left_aligned(words: jax.Array, format: Format) -> list[jax.Array]:
    """From a block's bytes, its codes in the top bits of 16. The bits below may hold anything."""
    if format.element.bits == 8:
        return [words << 8]
    if format.element.bits == 4:
        return [words << 12, words << 8]
    *nibbles, tops = jnp.split(words, 3, axis=-1)
    return [
        ((nibbles[part % 2] << 10 - part // 2 * 4) & 0x3C00) | ((tops << 14 - 2 * part) & -0x4000)
        for part in range(4)
    ]


def _lower(context: Any, *operands: Any, lhs: Side, rhs: Side) -> Any:
    sizes = [size for aval in context.avals_in for size in aval.shape]
    is_plain = not lhs.batch and all(isinstance(size, int) and size for size in sizes)
    can_chunk = (lhs.format or rhs.format) and is_plain and not _is_partitioned(context)
    rule = portable.lowering_rule(chunked_dot if can_chunk else fenced_dot, False)
    return rule(context, *operands, lhs=lhs, rhs=rhs)


def _is_partitioned(context: Any) -> bool:
    """Whether XLA may yet shard the operands. A loop over sharded rows would gather them."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.mesh.axis_names) != set(axes.manual_axes)
    return getattr(axes, "num_devices", None) != 1


mlir.register_lowering(dot_general_p, _lower, platform="cpu")
