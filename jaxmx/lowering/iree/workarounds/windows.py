"""Pooling: IREE does not compile the derivatives of max and min, and misreads some padding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.indexing import identity, take_rows
from jaxmx.lowering.iree.workarounds.rules import Operation, workaround


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How the windows move along one axis."""

    number: int
    length: int
    count: int
    window: int
    stride: int
    low: int
    base_dilation: int
    window_dilation: int


def _windowed_axes(op: Operation, shape: Sequence[int], pooled: Sequence[int]) -> list[_Axis]:
    params, ones = op.params, (1,) * len(shape)
    columns = (
        range(len(shape)),
        shape,
        pooled,
        params["window_dimensions"],
        params["window_strides"],
        [low for low, _ in params["padding"]],
        params.get("base_dilation", ones),
        params.get("window_dilation", ones),
    )
    axes = [_Axis(*row) for row in zip(*columns, strict=True)]
    return [
        a
        for a in axes
        if (a.count, a.window, a.stride, a.low, a.base_dilation) != (a.length, 1, 1, 0, 1)
    ]


def _as_rows(x: jax.Array, axes: list[_Axis]) -> jax.Array:
    """A row for each position along the windowed axes."""
    numbers = [axis.number for axis in axes]
    rows = math.prod(x.shape[number] for number in numbers)
    return jnp.moveaxis(x, numbers, range(len(axes))).reshape(rows, -1)


def _from_rows(rows: jax.Array, shape: Sequence[int], axes: list[_Axis]) -> jax.Array:
    numbers = [axis.number for axis in axes]
    order = [*numbers, *(number for number in range(len(shape)) if number not in numbers)]
    return jnp.moveaxis(rows.reshape([shape[i] for i in order]), range(len(axes)), numbers)


def _grid(outer: list[int], inner: list[int]) -> list[tuple[jax.Array, jax.Array]]:
    """For each axis, its outer and inner coordinate on a grid of [all outer, all inner]."""
    shape, flat = (*outer, *inner), (math.prod(outer), math.prod(inner))
    coordinates = [
        lax.broadcasted_iota(jnp.int32, shape, i).reshape(flat) for i in range(len(shape))
    ]
    return list(zip(coordinates[: len(outer)], coordinates[len(outer) :], strict=True))


def _patches(x: jax.Array, axes: list[_Axis], fill: Any) -> jax.Array:
    """Every window's values, as [place in the window, window, the other axes]."""
    rows, inside = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1), bool)
    grid = _grid([axis.window for axis in axes], [axis.count for axis in axes])
    for axis, (place, window) in zip(axes, grid, strict=True):
        dilated = window * axis.stride + place * axis.window_dilation - axis.low
        position = dilated // axis.base_dilation
        inside &= (dilated % axis.base_dilation == 0) & (dilated >= 0) & (position < axis.length)
        rows = rows * axis.length + position
    return jnp.where(inside[..., None], take_rows(_as_rows(x, axes), rows), fill)


def _winners(op: Operation, x: jax.Array, axes: list[_Axis]) -> jax.Array:
    """The first place in each window that holds its extreme."""
    x = x.astype(jnp.uint8) if x.dtype == bool else x
    if op.params["select_prim"] is lax.ge_p:
        return lax.argmax(_patches(x, axes, identity("max", x.dtype)), 0, jnp.int32)
    return lax.argmin(_patches(x, axes, identity("min", x.dtype)), 0, jnp.int32)


def _sum_where(chosen: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(chosen, x, jnp.zeros((), x.dtype)).sum(axis=0, dtype=x.dtype)


@workaround("select_and_gather_add")
def _pool_tangent(op: Operation, tangents: jax.Array, x: jax.Array) -> jax.Array:
    axes = _windowed_axes(op, x.shape, op.results[0].shape)
    patches = _patches(tangents, axes, jnp.zeros((), tangents.dtype))
    won = lax.broadcasted_iota(jnp.int32, patches.shape, 0) == _winners(op, x, axes)
    return _from_rows(_sum_where(won, patches), op.results[0].shape, axes)


@workaround("select_and_scatter_add")
def _pool_gradient(op: Operation, slopes: jax.Array, x: jax.Array) -> jax.Array:
    """Each position gathers from the few windows that cover it, so nothing is scattered."""
    if not slopes.size:
        return jnp.zeros_like(x)
    axes = _windowed_axes(op, x.shape, slopes.shape)
    rows = places = jnp.zeros((1, 1), jnp.int32)
    covers = jnp.ones((1, 1), bool)
    grid = _grid([-(-axis.window // axis.stride) for axis in axes], [axis.length for axis in axes])
    for axis, (back, position) in zip(axes, grid, strict=True):
        window = (position + axis.low) // axis.stride - back
        place = position + axis.low - window * axis.stride
        covers &= (window >= 0) & (window < axis.count) & (place < axis.window)
        rows, places = rows * axis.count + window, places * axis.window + place
    won = take_rows(_winners(op, x, axes), rows) == jnp.where(covers, places, -1)[..., None]
    return _from_rows(_sum_where(won, take_rows(_as_rows(slopes, axes), rows)), x.shape, axes)


def _looks_cumulative(op: Operation) -> bool:
    axes = zip(
        op.operands[0].shape, op.params["window_dimensions"], op.params["padding"], strict=True
    )
    return any(size == window and size - 1 in pads and all(pads) for size, window, pads in axes)


@workaround("reduce_window_sum", "reduce_window_max", "reduce_window_min", when=_looks_cumulative)
def _pad_first(op: Operation, x: jax.Array) -> jax.Array:
    """IREE takes a window over a whole padded axis for a running sum, whatever the other pad."""
    pads = zip(op.params["padding"], op.params["base_dilation"], strict=True)
    fill = identity(op.name.removeprefix("reduce_window_"), x.dtype)
    padded = lax.pad(x, fill, [(low, high, dilation - 1) for (low, high), dilation in pads])
    return op.stock(padded, padding=((0, 0),) * x.ndim, base_dilation=(1,) * x.ndim)
