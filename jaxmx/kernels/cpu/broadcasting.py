"""Some rows of `a`: lay them across the lanes, and broadcast the decoded words of `b` to them.

Unlike a panel, this never transposes `b`, which would cost as much as the products themselves.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmx.kernels.builder import Value, concatenate, constant, loop, minimum, when
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.arithmetic import BroadcastArithmetic
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div, dispatch
from jaxmx.kernels.cpu.machine import Machine
from jaxmx.kernels.cpu.shuffles import repeated, transposed, zero_padded
from jaxmx.kernels.cpu.streams import Streams
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Matmul, Tensor

MOST_ROWS = 32
MOST_STREAMS = 12
LEAST_PRODUCTS = 1 << 21
SUMS_BYTES = 24 * 1024


class _Tile(NamedTuple):
    """The rows of `a` that are in registers together."""

    vectors: int
    run: int  # a row's neighbouring lanes, which hold neighbouring words
    rows: int

    @classmethod
    def choose(cls, m: int, lanes: int, arithmetic: BroadcastArithmetic) -> "_Tile":
        def cost(tile: _Tile) -> float:
            # With one vector, each product needs a load of its own. Each tile decodes `b` again.
            return ceil_div(m, tile.rows) * (max(tile.vectors, 1.3) / tile.run + 0.3)

        counts = range(1, max(arithmetic.tile_vectors, 3) + 1)
        tiles = (cls(n, run, n * lanes // run) for n in counts for run in arithmetic.runs)
        return min(tiles, key=cost)


def applies(problem: Matmul, machine: Machine) -> bool:
    is_transposed = problem.a.transposed or problem.b.transposed
    return not is_transposed and problem.m <= MOST_ROWS and problem.n >= 4 * machine.lanes


def multiply(
    launcher: Launcher,
    problem: Matmul,
    machine: Machine,
    arithmetic: BroadcastArithmetic,
    a: Sequence[Named],
    b: Sequence[Named],
) -> Named:
    tile = _Tile.choose(problem.m, machine.lanes, arithmetic)
    records = _prepare(launcher, problem, arithmetic, a, tile)
    with dispatch(launcher, "broadcast", [records, *a[2:], *b], problem.results) as kernel:
        _Strips(kernel, problem, machine.lanes, arithmetic, tile).emit()
    return kernel.results[0]


def _prepare(
    launcher: Launcher,
    problem: Matmul,
    arithmetic: BroadcastArithmetic,
    a: Sequence[Named],
    tile: _Tile,
) -> Named:
    """Dispatch the preparation of `a`, as `[batch, tiles, steps, runs, rows, run]`."""
    m, k, record = problem.m, problem.k, arithmetic.record
    tiles, steps = ceil_div(m, tile.rows), ceil_div(k, arithmetic.step)
    shape = (problem.batch, tiles, steps, record // tile.run, tile.rows, tile.run)
    with dispatch(launcher, "prepare", a, [Tensor(shape, "i32")]) as kernel:
        prepare = arithmetic.preparer(kernel, kernel.inputs)
        batch = kernel.workgroup(1, problem.batch)
        start, stop = kernel.spread(0, steps, operands.LEAST_ELEMENTS // (m * arithmetic.step))
        for step, length in operands.steps_between(k, arithmetic.step, start, stop):
            for row in loop(0, tiles * tile.rows):
                first = ((batch * tiles + row // tile.rows) * steps + step) * (record * tile.rows)
                position = first + row % tile.rows * tile.run
                # Past m, the last row repeats. Its sums are never stored.
                for part in prepare(batch * m + minimum(row, m - 1), step, length):
                    for words in part.split(tile.run) if part.lanes else [part]:
                        kernel.outputs[0].store(words, position)
                        position += tile.rows * tile.run
    return kernel.results[0]


class _Strips:
    """Multiplies each tile by a workgroup's rows of `b`, a strip of them at a time."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Matmul,
        lanes: int,
        arithmetic: BroadcastArithmetic,
        tile: _Tile,
    ) -> None:
        self.kernel, self.problem, self.arithmetic = kernel, problem, arithmetic
        self.lanes, self.tile, self.tiles = lanes, tile, ceil_div(problem.m, tile.rows)
        registers = arithmetic.tile_rows * arithmetic.tile_vectors
        self.height = min(registers // tile.vectors, MOST_STREAMS)
        a_count = 2 if problem.a.format else 1
        self.a, self.b = kernel.inputs[:a_count], kernel.inputs[a_count:]
        self.read = arithmetic.reader(kernel, self.b)
        self.spacing = ceil_div(arithmetic.record, lanes) * lanes  # of the decoded records
        self.decoded = kernel.stack("i32", self.height * self.spacing)
        self.width = ceil_div(tile.rows, lanes) * lanes  # of a row of `sums`
        least = max(2 * lanes, LEAST_PRODUCTS // (problem.m * problem.k))
        most = SUMS_BYTES // (4 * self.width)
        self.streams = Streams(kernel, problem, self.b, self.height, arithmetic.step, least, most)
        self.sums = kernel.stack("f32", self.streams.count * self.width)

    def emit(self) -> None:
        vectors = self.tile.vectors
        for number in loop(0, self.tiles):
            for strip in self.streams.strips():
                totals = self._multiply(number, strip)
                for stream, row in enumerate(self.streams.rows(strip)):
                    sums = concatenate(totals[stream * vectors : (stream + 1) * vectors])
                    while len(sums) > self.tile.rows:
                        sums = sums[::2] + sums[1::2]
                    position = (row - self.streams.first) * self.width
                    self.sums.store(zero_padded(sums, self.width), position)
            self._store(number)

    def _multiply(self, number: Value, strip: Value) -> list[Value]:
        arithmetic, lanes, (vectors, run, rows) = self.arithmetic, self.lanes, self.tile
        steps = ceil_div(self.problem.k, arithmetic.step)
        first_record = (self.streams.batch * self.tiles + number) * steps

        def advance(step: Value, totals: list[Value], length: int) -> list[Value]:
            self.streams.prefetch(strip, step)
            for stream in loop(0, self.height):
                row, position = self.streams.row(strip, stream), stream * self.spacing
                operands.store_record(self.read, row, step, length, self.decoded, position)

            def column(place: Any) -> list[Value]:
                first = ((first_record + step) * arithmetic.record + place) * rows
                return [self.a[0].load(first + i * lanes, lanes) for i in range(vectors)]

            def word(stream: int, place: Any) -> Value:
                words = self.decoded.load(place + stream * self.spacing, run)
                return repeated(words, lanes // run)

            return arithmetic.multiply(totals, self.height, column, word, run)

        zeros = [constant(0, "f32", lanes)] * (self.height * vectors)
        return operands.fold_steps(self.problem.k, arithmetic.step, zeros, advance)

    def _store(self, number: Value) -> None:
        """Transpose the workgroup's sums into the result, with their factors."""
        problem, lanes, streams = self.problem, self.lanes, self.streams
        (y,), first_row = self.kernel.outputs, number * self.tile.rows
        present = minimum(problem.m - first_row, self.tile.rows)
        for unclamped in loop(0, streams.count, lanes):
            start = minimum(unclamped, streams.count - lanes)
            b_row = streams.first + start
            b_factors = operands.factors(problem.b, self.b, b_row, lanes)
            for first in loop(0, present, lanes):
                places = ((start + i) * self.width + first for i in range(lanes))
                columns = transposed([self.sums.load(place, lanes) for place in places])
                for lane, total in enumerate(columns[: self.tile.rows]):
                    with when(first + lane < present):
                        a_row = streams.batch * problem.m + first_row + first + lane
                        for factor in (*operands.factors(problem.a, self.a, a_row), *b_factors):
                            total *= factor
                        y.store(total, (a_row - streams.batch) * problem.n + b_row)
