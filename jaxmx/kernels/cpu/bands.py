"""Reading a workgroup's rows of `b` once, in the way that gets the most from memory.

A kernel works on a few rows at once, a strip. If those were neighbours, and short, it would jump
back and forth within a page, which defeats the hardware's prefetching. So the rows are cut into a
few bands that lie far apart, and a strip is one row of each band.
"""

from collections.abc import Iterator
from typing import Any

from jaxmx.kernels.builder import Buffer, Value, index, loop, minimum
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.kernel import CACHE_LINE, Kernel, ceil_div, prefetch, share
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Matmul

PREFETCH_LINES = 32
SCALES_AHEAD = 256


class Bands:
    """`height` bands, read `step` elements at a time, over `count` rows from row `first`."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Matmul,
        b: Parts[Buffer],
        height: int,
        step: int,
        least_rows: int,
        most_rows: int | None = None,
    ) -> None:
        n, k = problem.n, problem.k
        self._b, self._height, self._steps = b, height, ceil_div(k, step)
        self._sizes = operands.row_sizes(problem.b, k)
        self._step_size = operands.row_sizes(problem.b, step)[0]
        strips = ceil_div(n, height)
        self._length = share(strips, least_rows // height)
        most = min(n, most_rows or n) // height
        if self._length > most:
            self._length = ceil_div(strips, ceil_div(strips, most))
        rows = self.count = self._length * height
        self.batch = kernel.workgroup(1, problem.batch)
        # The last workgroup moves back to end at n. The rows that it then shares with its
        # neighbour get the same values from both.
        first = minimum(kernel.workgroup(0, ceil_div(n, rows)) * rows, n - rows)
        self.first = self.batch * n + first
        self._prefetch_starts()

    def row(self, strip: Value, band: Any) -> Value:
        """A row of `b`, counted across the batch."""
        return self.first + strip + band * self._length

    def rows(self, strip: Value) -> list[Value]:
        return [self.row(strip, band) for band in range(self._height)]

    def strips(self) -> Iterator[Value]:
        """Wrap a `for` body in the loop over strips."""
        for strip in loop(0, self._length):
            if len(self._sizes) > 1:
                size = self._sizes[1]
                for row in self.rows(strip):
                    for start in loop(0, size, CACHE_LINE):
                        prefetch(self._b.scales, row * size + start + max(size, SCALES_AHEAD))
            yield strip

    def prefetch(self, strip: Value, step: Value) -> None:
        """Ask for as many lines as a step reads. Short steps serve the bands in turn."""
        line = operands.line_elements(self._b.values)
        turns = max(1, line // self._step_size)
        turns = next(t for t in range(turns, 0, -1) if self._height % t == 0)
        turn = (strip * self._steps + step) % turns
        for band in range(0, self._height, turns):
            start = self.row(strip, turn + band) * self._sizes[0] + step * self._step_size
            for offset in range(0, self._step_size, line):
                prefetch(self._b.values, start + (offset + PREFETCH_LINES * line))

    def _prefetch_starts(self) -> None:
        """Ask for what no earlier strip will: the factors, and the first scales and codes."""
        lengths = [
            PREFETCH_LINES * operands.line_elements(self._b.values),
            SCALES_AHEAD,
            self._length,
        ]
        parts = zip(filter(None, self._b), [*self._sizes, 1], lengths, strict=False)
        for buffer, size, length in reversed(list(parts)):
            for offset in loop(0, length, operands.line_elements(buffer)):
                for row in self.rows(index(0)):
                    prefetch(buffer, row * size + offset)
