"""Pools: each result is reduced in registers, in vectors along the last axis."""

import functools
import math
import operator

import numpy as np

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Value, constant, first_lanes, fold, loop, where
from jaxmx.kernels.cpu.indices import coordinates, flat_index
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import ceil_div, launch
from jaxmx.kernels.cpu.operands import LEAST_ELEMENTS
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems import Axis, Pool

# Each kind's neutral value, and how it combines two.
_KINDS = {
    "max": (-np.inf, builder.maximum),
    "min": (np.inf, builder.minimum),
    "sum": (0.0, operator.add),
}
# Vectors that are loaded for each tap. Several make up for the work of finding it.
VECTORS = 4


def solve(schedule: Schedule, problem: Pool, isa: InstructionSet) -> list[Array]:
    axes, (neutral, combine) = _merged(problem.axes), _KINDS[problem.kind]
    *outer, last = axes
    most = max(VECTORS * isa.lanes // last.stride, 1)
    lanes = 1 << min((last.count - 1).bit_length(), most.bit_length() - 1)
    span = (lanes - 1) * last.stride + 1
    span = 1 << (span - 1).bit_length()
    stays_inside = last.low <= 0 and (
        (ceil_div(last.count, lanes) - 1) * lanes * last.stride + last.reach - 1 + span - last.low
        <= last.length
    )
    grid = [*(axis.count for axis in outer), ceil_div(last.count, lanes)]
    window = [axis.window for axis in axes]
    with launch(schedule, "windows") as kernel:
        x, y = kernel.read(schedule.operands["x"]), kernel.output(*problem.results)
        least = 4 * LEAST_ELEMENTS // (lanes * math.prod(window))
        for number in loop(*kernel.spread(0, math.prod(grid), least)):
            *row, piece = coordinates(number, grid)
            result = [*row, piece * lanes]

            def add_tap(
                tap: Value, totals: list[Value], result: list[Value] = result
            ) -> list[Value]:
                triples = zip(axes, result, coordinates(tap, window), strict=True)
                *places, first = (i * a.stride + j * a.dilation - a.low for a, i, j in triples)
                checks = [(i >= 0) & (i < a.length) for a, i in zip(outer, places, strict=True)]
                is_inside = functools.reduce(operator.and_, checks)
                line = where(is_inside, flat_index(places, [a.length for a in outer]), 0)
                if stays_inside:
                    values = x.load(line * last.length + first, span)
                else:
                    mask = first_lanes(last.length - first, span) ^ first_lanes(0 - first, span)
                    values = where(mask, x.load(line * last.length + first, span, mask), neutral)
                values = values[: lanes * last.stride : last.stride]
                return [combine(totals[0], where(is_inside, values, neutral))]

            (total,) = fold(0, math.prod(window), 1, [constant(neutral, "f32", lanes)], add_tap)
            mask = first_lanes(last.count - result[-1], lanes) if last.count % lanes else None
            y.store(total, flat_index(result, [axis.count for axis in axes]), mask)
    return kernel.results


def _merged(axes: tuple[Axis, ...]) -> list[Axis]:
    """Two axes or more, where neighbours that have no window are one."""
    merged = [Axis(1)]
    for axis in axes:
        if axis == Axis(axis.length) and merged[-1] == Axis(merged[-1].length):
            merged[-1] = Axis(merged[-1].length * axis.length)
        else:
            merged.append(axis)
    if merged[-1] == Axis(1):
        merged.pop()
    return [Axis(1)] * (2 - len(merged)) + merged
