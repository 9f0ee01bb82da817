"""Skipping the zeros between a transposed convolution's inputs.

Output pixels that lie a period apart meet real inputs under the same taps. They form a *phase*,
which is a smaller convolution of its own. Any other convolution has one phase, with every tap.
"""

import functools
import math
import operator

from jaxmx.kernels.builder import Value, index, minimum, where
from jaxmx.kernels.cpu.indices import coordinates
from jaxmx.kernels.problems import Axis, Convolution


class Phases:
    """All phases count as many pixels and taps as the largest, so some of those do not exist."""

    def __init__(self, problem: Convolution) -> None:
        self._batch, self._axes = problem.batch, problem.axes
        self._periods = [a.spacing // math.gcd(a.spacing, a.stride) for a in problem.axes]
        self._tap_periods = [a.spacing // math.gcd(a.spacing, a.dilation) for a in problem.axes]
        self._counts = [-(-a.count // n) for a, n in zip(self._axes, self._periods, strict=True)]
        self._window = [
            -(-a.window // n) for a, n in zip(self._axes, self._tap_periods, strict=True)
        ]
        self.count, self.taps = math.prod(self._periods), math.prod(self._window)
        self.pixels = problem.batch * math.prod(self._counts)

    def pixel(self, phase: Value, number: Value) -> tuple[list[Value], Value | None]:
        """Its coordinates, clamped to the result, and whether it exists, unless all do."""
        batch, *places = coordinates(number, (self._batch, *self._counts))
        checks = []
        for i, offset in enumerate(coordinates(phase, self._periods) if self.count > 1 else ()):
            places[i], count = places[i] * self._periods[i] + offset, self._axes[i].count
            if count % self._periods[i]:
                checks.append(places[i] < count)
                places[i] = minimum(places[i], count - 1)
        return [batch, *places], _all(checks)

    def tap(self, phase: Value, number: Value) -> tuple[list[Value], Value | None]:
        """The same for a tap, with its coordinates in the window."""
        places, checks = coordinates(number, self._window), []
        for i, offset in enumerate(coordinates(phase, self._periods)):
            if (axis := self._axes[i]).spacing > 1:
                first = index(_first_tap(axis, 0))
                for other in range(1, self._periods[i]):
                    first = where(offset == other, index(_first_tap(axis, other)), first)
                place = first + places[i] * self._tap_periods[i]
                checks.append(place < axis.window)
                places[i] = minimum(place, axis.window - 1)
        return places, _all(checks)


def _first_tap(axis: Axis, pixel: int) -> int:
    """The first that meets a real input, or one past the window."""
    places = (pixel * axis.stride + tap * axis.dilation - axis.low for tap in range(axis.window))
    return next((tap for tap, x in enumerate(places) if x % axis.spacing == 0), axis.window)


def _all(checks: list[Value]) -> Value | None:
    return functools.reduce(operator.and_, checks) if checks else None
