"""A window that takes one step along an axis and leaves input over, which IREE cannot compile."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxmx.lowering.iree.workarounds.rules import Operation, workaround


class _Walk(NamedTuple):
    """How a window moves along one axis."""

    stride: int
    padding: tuple[int, int]
    room: int  # by how much the padded input is longer than the window

    @property
    def has_one_step(self) -> bool:
        return 0 < self.room < self.stride


def _walks(op: Operation) -> Iterator[_Walk]:
    params, shape = op.params, op.operands[0].shape
    if op.name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        lengths = [shape[axis] for axis in numbers.lhs_spec[2:]]
        windows = [op.operands[1].shape[axis] for axis in numbers.rhs_spec[2:]]
        dilations = params["lhs_dilation"], params["rhs_dilation"]
    else:
        lengths, windows = shape, params["window_dimensions"]
        dilations = params["base_dilation"], params["window_dilation"]
    axes = zip(
        lengths, windows, *dilations, params["window_strides"], params["padding"], strict=True
    )
    for length, window, base, spread, stride, padding in axes:
        yield _Walk(stride, padding, (length - 1) * base + sum(padding) - (window - 1) * spread)


@workaround(
    "conv_general_dilated",
    "reduce_window",
    "reduce_window_max",
    "reduce_window_min",
    "reduce_window_sum",
    when=lambda op: any(walk.has_one_step for walk in _walks(op)),
)
def _crop_what_is_left_over(op: Operation, *operands: jax.Array) -> jax.Array | Sequence[Any]:
    walks = [
        _Walk(1, (walk.padding[0], walk.padding[1] - walk.room), 0) if walk.has_one_step else walk
        for walk in _walks(op)
    ]
    strides, padding, _ = zip(*walks, strict=True)
    return op.bind(*operands, window_strides=strides, padding=padding)
