"""Many rows of `a`: decode a panel of `b` once, into L1, and run every row of `a` against it."""

from collections.abc import Sequence
from typing import Any

from jaxmx.kernels.builder import (
    Value,
    constant,
    first_lanes,
    fold,
    index,
    loop,
    minimum,
    when,
    where,
)
from jaxmx.kernels.cpu import lines, operands
from jaxmx.kernels.cpu.arithmetic import PanelArithmetic
from jaxmx.kernels.cpu.floats import PanelFloats
from jaxmx.kernels.cpu.kernel import STACK_BYTES, Kernel, ceil_div, dispatch, prefetch
from jaxmx.kernels.cpu.machine import Machine
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Matmul

# Each block of this many rows of `a` decodes `b` again.
BLOCK_ROWS = 512
LEAST_PRODUCTS = 1 << 21


def multiply(
    launcher: Launcher,
    problem: Matmul,
    machine: Machine,
    arithmetic: PanelArithmetic,
    a: Sequence[Named],
    b: Sequence[Named],
) -> Named:
    vectors = min(arithmetic.tile_vectors, ceil_div(problem.n, machine.lanes))
    # A narrow panel leaves registers for more rows. Tiles of equal height waste the least.
    most_rows = min(arithmetic.tile_rows * arithmetic.tile_vectors // vectors, 12)
    rows = ceil_div(problem.m, ceil_div(problem.m, most_rows))
    if problem.a.transposed:
        assert isinstance(arithmetic, PanelFloats)
        records = lines.prepare_lines(launcher, problem, arithmetic, a[0], rows)
    else:
        records = operands.prepare_rows(launcher, problem, arithmetic, a, rows)
    with dispatch(launcher, "panel", [records, *a[2:], *b], problem.results) as kernel:
        _Panels(kernel, problem, machine.lanes, arithmetic, vectors, rows).emit()
    return kernel.results[0]


class _Panels:
    """A panel is `vectors` registers of `b`'s rows by a chunk of k; a tile is `rows` of `a`."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Matmul,
        lanes: int,
        arithmetic: PanelArithmetic,
        vectors: int,
        rows: int,
    ) -> None:
        self.kernel, self.problem, self.arithmetic = kernel, problem, arithmetic
        self.lanes, self.vectors, self.rows = lanes, vectors, rows
        self.width = vectors * lanes
        self.steps = ceil_div(problem.k, arithmetic.step)
        self.tiles = ceil_div(problem.m, rows)
        self.step_words = arithmetic.depth * self.width
        chunks = ceil_div(self.steps, STACK_BYTES // (4 * self.step_words))
        self.chunk = ceil_div(self.steps, chunks)
        self.panel = kernel.stack("i32", self.chunk * self.step_words)
        a_count = 2 if problem.a.format else 1
        self.a, self.b = kernel.inputs[:a_count], kernel.inputs[a_count:]
        self.read_columns = arithmetic.column_reader(kernel, self.b)

    def emit(self) -> None:
        m, n, k = self.problem.m, self.problem.n, self.problem.k
        panels = ceil_div(n, self.width)
        # With few panels, only smaller blocks of rows give every core some work.
        block_rows = BLOCK_ROWS if panels >= 8 else max(64, LEAST_PRODUCTS // (n * k))
        blocks = ceil_div(m, block_rows)
        self.block_tiles = ceil_div(self.tiles, blocks)
        blocks = ceil_div(self.tiles, self.block_tiles)
        block = self.kernel.workgroup(1, self.problem.batch * blocks)
        self.batch, first_tile = block // blocks, block % blocks * self.block_tiles
        stop_tile = first_tile + self.block_tiles
        least = LEAST_PRODUCTS // (self.block_tiles * self.rows * self.width * k)
        if self.problem.b.transposed:
            least = max(least, min(lines.LEAST_RUN // self.width, panels // 8))
        first_panel, stop_panel = self.kernel.spread(0, panels, max(least, min(2, panels // 8)))

        for panel, first_step in self._in_memory_order(first_panel, stop_panel):
            column = panel * self.width
            count = minimum(self.steps - first_step, self.chunk)
            self._fill(column, first_step)
            for tile in loop(first_tile, minimum(stop_tile, m // self.rows)):
                self._multiply_tile(tile, tile - first_tile, self.rows, column, first_step, count)
            if m % self.rows:
                with when(stop_tile >= self.tiles):
                    last = index(self.tiles - 1)
                    self._multiply_tile(
                        last, last - first_tile, m % self.rows, column, first_step, count
                    )

    def _in_memory_order(self, first_panel: Value, stop_panel: Value) -> Any:
        if self.problem.b.transposed:
            for first_step in loop(0, self.steps, self.chunk):
                for panel in loop(first_panel, stop_panel):
                    yield panel, first_step
        else:
            for panel in loop(first_panel, stop_panel):
                for first_step in loop(0, self.steps, self.chunk):
                    yield panel, first_step

    def _fill(self, column: Value, first_step: Value) -> None:
        whole, rest = divmod(self.problem.k, self.arithmetic.step)
        last_vector = (self.problem.n - 1) // self.lanes * self.lanes
        for vector in loop(0, self.vectors):
            # Past n, the last vector repeats. Its sums are never stored.
            first = minimum(column + vector * self.lanes, last_vector)
            if whole:
                for step in loop(first_step, minimum(first_step + self.chunk, whole)):
                    self._fill_step(first, vector, step, first_step, self.arithmetic.step)
            if rest:
                with when(first_step + self.chunk > whole):
                    self._fill_step(first, vector, index(whole), first_step, rest)

    def _fill_step(
        self, first: Value, vector: Value, step: Value, first_step: Value, length: int
    ) -> None:
        n, k, arithmetic = self.problem.n, self.problem.k, self.arithmetic
        position = (step - first_step) * self.step_words + vector * self.lanes

        def store(columns: Sequence[Value]) -> None:
            for place, words in enumerate(columns):
                self.panel.store(words, position + place * self.width)

        def copy_lines(present: int) -> None:
            assert isinstance(arithmetic, PanelFloats)
            start = (self.batch * k + step * arithmetic.step) * n + first
            store(
                arithmetic.from_lines(
                    lines.line_reader(self.b[0], start, n, length, present, self.lanes)
                )
            )

        if self.problem.b.transposed:
            lines.with_edge(first, n, self.lanes, copy_lines)
        else:
            origin = self.batch * n
            store(self.read_columns(origin + first, origin + (n - 1), step, length))

    def _multiply_tile(
        self, tile: Value, turn: Value, rows: int, column: Value, first_step: Value, count: Value
    ) -> None:
        record = self.arithmetic.record
        row_stride, word_stride = (1, self.rows) if self.problem.a.transposed else (record, 1)
        first_record = (self.batch * self.tiles + tile) * self.steps + first_step

        def advance(step: Value, totals: list[Value]) -> list[Value]:
            origin = (first_record + step) * (self.rows * record)

            def column_vectors(place: Any) -> list[Value]:
                position = step * self.step_words + place * self.width
                starts = range(0, self.width, self.lanes)
                return [self.panel.load(position + start, self.lanes) for start in starts]

            def word(row: int, place: Any) -> Value:
                position = origin + place * word_stride + row * row_stride
                return self.a[0].load(position).broadcast(self.lanes)

            self._prefetch(column, first_step + step, turn)
            return self.arithmetic.multiply(totals, rows, column_vectors, word)

        zeros = [constant(0, "f32", self.lanes)] * (rows * self.vectors)
        self._add_to_result(fold(0, count, 1, zeros, advance), tile, column, first_step)

    def _prefetch(self, column: Value, step: Value, turn: Value) -> None:
        """Ask for a share of the next panel, so that memory works while the tiles multiply."""
        n, k, length = self.problem.n, self.problem.k, self.arithmetic.step
        following = column + self.width
        if self.problem.b.transposed:
            portion = ceil_div(length, self.block_tiles)
            start = (self.batch * k + step * length + turn * portion) * n + following
            for line in range(portion):
                for offset in range(0, self.width, operands.line_elements(self.b[0])):
                    prefetch(self.b[0], start + (line * n + offset))
            return
        for buffer, size in zip(self.b, operands.row_sizes(self.problem.b, k), strict=False):
            per_step = ceil_div(self.width * size, self.steps)
            portion = ceil_div(per_step, self.block_tiles)
            start = (self.batch * n + following) * size + step * per_step + turn * portion
            for offset in range(0, portion, operands.line_elements(buffer)):
                prefetch(buffer, start + offset)

    def _add_to_result(
        self, totals: list[Value], tile: Value, column: Value, first_step: Value
    ) -> None:
        problem, (y,) = self.problem, self.kernel.outputs
        is_last = first_step + self.chunk >= self.steps
        for vector in range(self.vectors):
            first = column + vector * self.lanes
            mask = first_lanes(problem.n - first, self.lanes) if problem.n % self.width else None
            b_row = self.batch * problem.n + first
            b_factors = operands.factors(problem.b, self.b, b_row, self.lanes, mask)
            for row, total in enumerate(totals[vector :: self.vectors]):
                a_row = self.batch * problem.m + tile * self.rows + row
                position = a_row * problem.n + first
                if self.chunk < self.steps:
                    total += where(first_step > 0, y.load(position, self.lanes, mask), 0)
                for factor in (*operands.factors(problem.a, self.a, a_row), *b_factors):
                    total *= where(is_last, factor, 1)
                y.store(total, position, mask)
