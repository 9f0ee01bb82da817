"""Quantizing a checkpoint's entries as they are read."""

import dataclasses
import math

import jax
import numpy as np

from jaxmx.checkpoints.entries import F32, U8, Entry, Parts, leaf_shapes
from jaxmx.formats import Format
from jaxmx.primitives.quantize import quantize

# Blocks are independent, so any tensor is done in batches of these sizes. That bounds both the
# memory and the number of compiles.
_BATCH_SIZES = (1 << 7, 1 << 11, 1 << 15)

# The one array for batches of each shape. JAX lets go of an argument late, so new ones pile up.
Buffers = dict[tuple[int, int], np.ndarray]


def quantized(entry: Entry, format: Format, axis: int, scale: str, buffers: Buffers) -> Entry:
    """An entry that gives `jaxmx.quantize` of this one when it is read."""
    codes_shape, scales_shape, rows = leaf_shapes(entry.shape, format, axis)

    def read() -> Parts:
        values = np.moveaxis(entry.read(), axis, -1)
        if padding := -values.shape[-1] % format.block:
            values = np.pad(values, [(0, 0)] * len(rows) + [(0, padding)])
        blocks = values.reshape(-1, format.block)
        codes, scales, factor = _quantize_blocks(blocks, format, scale, buffers)
        return Parts(
            codes.reshape(codes_shape), scales.reshape(scales_shape), np.full(rows, factor)
        )

    nbytes = math.prod(codes_shape) + math.prod(scales_shape) + math.prod(rows) * F32.itemsize
    return dataclasses.replace(
        entry, dtype=F32, nbytes=nbytes, read=read, format=format, axis=axis, encoded=None
    )


_quantize_batch = jax.jit(quantize, static_argnames=("format", "scale"))


def _quantize_blocks(blocks: np.ndarray, format: Format, scale: str, buffers: Buffers) -> Parts:
    size = next((size for size in _BATCH_SIZES if len(blocks) <= 4 * size), _BATCH_SIZES[-1])
    starts = range(0, len(blocks), size)

    if (size, format.block) not in buffers:
        buffers[size, format.block] = np.empty((size, format.block), F32)

    def batch(start: int) -> np.ndarray:
        values = buffers[size, format.block]
        values[len(blocks) - start :] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            values[: len(blocks) - start] = blocks[start : start + size]
        return values

    tensor_scale = None
    if format.scale == "e4m3":
        magnitudes = (np.abs(batch(start)) for start in starts)
        amax = max((m.max(initial=0, where=np.isfinite(m)) for m in magnitudes), default=0)
        largest = _quantize_batch(np.array([amax], F32), format=format.name)
        tensor_scale = np.asarray(largest.factor_bits).view(F32)

    codes, scales = np.empty((len(blocks), format.block_bytes), U8), np.empty((len(blocks), 1), U8)
    for start in starts:
        t = _quantize_batch(
            batch(start), format=format.name, scale=scale, tensor_scale=tensor_scale
        )
        codes[start : start + size] = np.asarray(t.codes)[: len(blocks) - start]
        scales[start : start + size] = np.asarray(t.scales)[: len(blocks) - start]
    return Parts(codes, scales, np.ones((), F32) if tensor_scale is None else tensor_scale)
