"""Pools. Lanes hold neighbouring results along the last axis, or else the taps of one window."""

import functools
import math
import operator

import numpy as np

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Buffer, Value, constant, first_lanes, fold, loop, minimum, where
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
    windows = _Windows(problem, VECTORS * isa.lanes)
    counts, results = [axis.count for axis in windows.axes], windows.results
    grid = [*counts[:-1], ceil_div(counts[-1], results)]
    least = 4 * LEAST_ELEMENTS // (results * math.prod(axis.window for axis in windows.axes))
    with launch(schedule, "windows") as kernel:
        x, y = kernel.read(schedule.operands["x"]), kernel.output(*problem.results)
        for number in loop(*kernel.spread(0, math.prod(grid), least)):
            *row, piece = coordinates(number, grid)
            place = [*row, piece * results]
            mask = first_lanes(counts[-1] - place[-1], results) if counts[-1] % results else None
            y.store(windows.reduce(x, place), flat_index(place, counts), mask)
    return kernel.results


class _Windows:
    """Along the last axis, a load serves several `results` or several `taps`, and never both."""

    def __init__(self, problem: Pool, most_lanes: int) -> None:
        self.axes, (self.neutral, self.combine) = _merged(problem.axes), _KINDS[problem.kind]
        last = self.axes[-1]
        fitting = max(most_lanes // _power_of_two(last.stride), 1)
        self.results, self.taps = min(_power_of_two(last.count), fitting), 1
        if last.dilation == 1 and min(last.window, most_lanes) > 2 * self.results:
            self.results, self.taps = 1, min(_power_of_two(last.window), most_lanes)

    def reduce(self, x: Buffer, result: list[Value]) -> Value:
        *outer, last = self.axes
        loads = [*(axis.window for axis in outer), ceil_div(last.window, self.taps)]

        def add(number: Value, totals: list[Value]) -> list[Value]:
            *taps, piece = coordinates(number, loads)
            triples = zip(outer, result, taps, strict=False)
            places = [i * axis.stride + j * axis.dilation - axis.low for axis, i, j in triples]
            checks = [(i >= 0) & (i < axis.length) for axis, i in zip(outer, places, strict=True)]
            is_inside = functools.reduce(operator.and_, checks)
            line = where(is_inside, flat_index(places, [axis.length for axis in outer]), 0)
            values = self._load(x, line, result[-1] * last.stride - last.low, piece * self.taps)
            return [self.combine(totals[0], where(is_inside, values, self.neutral))]

        start = constant(self.neutral, "f32", self.results * self.taps)
        (total,) = fold(0, math.prod(loads), 1, [start], add)
        while len(total) > self.results:
            total = self.combine(*total.split(len(total) // 2))
        return total

    def _load(self, x: Buffer, line: Value, corner: Value, tap: Value) -> Value:
        last = self.axes[-1]
        span = _power_of_two((self.results - 1) * last.stride + self.taps)
        first = corner + tap * last.dilation
        last_corner = (last.count - 1) // self.results * self.results * last.stride - last.low
        if self.taps == 1 and last.low <= 0 and last_corner + last.reach - 1 + span <= last.length:
            values = x.load(line * last.length + first, span)
        else:
            stop = minimum(corner + last.window, last.length) if self.taps > 1 else last.length
            mask = first_lanes(stop - first, span) & (first_lanes(0 - first, span) ^ 1)
            values = where(mask, x.load(line * last.length + first, span, mask), self.neutral)
        return values if self.taps > 1 else values[: self.results * last.stride : last.stride]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _merged(axes: tuple[Axis, ...]) -> list[Axis]:
    """Two axes or more. Neighbours that have no window become one, as do those that one covers."""
    merged = [Axis(1)]
    for axis in axes:
        length = merged[-1].length * axis.length
        if all(x == Axis(x.length) for x in (merged[-1], axis)):
            merged[-1] = Axis(length)
        elif all(x == Axis(x.length, x.length, x.stride) for x in (merged[-1], axis)):
            merged[-1] = Axis(length, length)
        else:
            merged.append(axis)
    if merged[-1] == Axis(1):
        merged.pop()
    return [Axis(1)] * (2 - len(merged)) + merged
