"""Some rows of `a`: lay them across the lanes, and broadcast the decoded words of `b` to them.

Unlike a panel, this never transposes `b`, which would cost as much as the products themselves.
"""

from typing import Any, NamedTuple

from jaxmx.kernels.builder import Value, concatenate, constant, loop, minimum
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.arithmetic import floats, integers
from jaxmx.kernels.cpu.arithmetic.interface import BroadcastArithmetic
from jaxmx.kernels.cpu.bands import Bands
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div, launch
from jaxmx.kernels.cpu.results import Finish, Result
from jaxmx.kernels.cpu.shuffles import repeated, transposed, zero_padded
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Matmul, Tensor

MOST_ROWS = 32
MOST_STRIP_ROWS = 12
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
            # The time for each word of `b`. A tile of one vector is bound by its loads, not its
            # products, so it counts as 1.3. Every tile decodes `b` again, which is the 0.3.
            return ceil_div(m, tile.rows) * (max(tile.vectors, 1.3) / tile.run + 0.3)

        counts = range(1, max(arithmetic.tile_vectors, 3) + 1)
        tiles = (cls(n, run, n * lanes // run) for n in counts for run in arithmetic.runs)
        return min(tiles, key=cost)


def applies(problem: Matmul, isa: InstructionSet) -> bool:
    if problem.a.transposed or problem.b.transposed:
        return False
    if integers.applies(problem, isa) and not integers.suits_broadcasting(problem, isa):
        return False
    return problem.m <= MOST_ROWS and problem.n >= 4 * isa.lanes


def cost(problem: Matmul, isa: InstructionSet) -> float:
    """The decode, and a store."""
    return 4


def multiply(
    schedule: Schedule,
    problem: Matmul,
    isa: InstructionSet,
    a: Parts[Array],
    b: Parts[Array],
    finish: Finish | None = None,
) -> Array:
    arithmetic: BroadcastArithmetic
    if integers.applies(problem, isa):
        arithmetic = integers.BroadcastIntegers(problem, isa)
    else:
        arithmetic = floats.BroadcastFloats(problem, isa)
    tile = _Tile.choose(problem.m, isa.lanes, arithmetic)
    records = _prepare(schedule, problem, arithmetic, a, tile)
    with launch(schedule, "broadcasting") as kernel:
        _Strips(kernel, problem, isa, arithmetic, tile, records, a, b, finish).emit()
    return kernel.results[0]


def _prepare(
    schedule: Schedule,
    problem: Matmul,
    arithmetic: BroadcastArithmetic,
    a: Parts[Array],
    tile: _Tile,
) -> Array:
    """Launch the preparation of `a`, as `[batch, tiles, steps, runs, rows, run]`."""
    m, k, record = problem.m, problem.k, arithmetic.record
    tiles, steps = ceil_div(m, tile.rows), ceil_div(k, arithmetic.step)
    shape = (problem.batch, tiles, steps, record // tile.run, tile.rows, tile.run)
    with launch(schedule, "prepare") as kernel:
        prepare = arithmetic.preparer(kernel, kernel.read_matrix(a))
        records = kernel.output(Tensor(shape, "i32"))
        batch = kernel.workgroup(1, problem.batch)
        start, stop = kernel.spread(0, steps, operands.LEAST_ELEMENTS // (m * arithmetic.step))
        for step, length in operands.steps_between(k, arithmetic.step, start, stop):
            for row in loop(0, tiles * tile.rows):
                first = ((batch * tiles + row // tile.rows) * steps + step) * (record * tile.rows)
                position = first + row % tile.rows * tile.run
                # Past m, the last row repeats. Its sums are never stored.
                for part in prepare(batch * m + minimum(row, m - 1), step, length):
                    for words in part.split(tile.run) if part.lanes else [part]:
                        records.store(words, position)
                        position += tile.rows * tile.run
    return kernel.results[0]


class _Strips:
    """Multiplies each tile by a workgroup's rows of `b`, a strip of them at a time."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Matmul,
        isa: InstructionSet,
        arithmetic: BroadcastArithmetic,
        tile: _Tile,
        records: Array,
        a: Parts[Array],
        b: Parts[Array],
        finish: Finish | None,
    ) -> None:
        self.kernel, self.problem, self.arithmetic = kernel, problem, arithmetic
        lanes = isa.lanes
        self.lanes, self.tile, self.tiles = lanes, tile, ceil_div(problem.m, tile.rows)
        registers = arithmetic.tile_rows * arithmetic.tile_vectors
        self.height = min(registers // tile.vectors, MOST_STRIP_ROWS)
        self.records, self.b = kernel.read(records), kernel.read_matrix(b)
        self.a_factors = operands.factor_reader(kernel, problem.a, a)
        self.b_factors = operands.factor_reader(kernel, problem.b, b)
        self.result = Result(kernel, isa, problem, finish)
        self.square = kernel.stack("f32", lanes * lanes)
        self.read = arithmetic.reader(kernel, self.b)
        self.spacing = ceil_div(arithmetic.record, lanes) * lanes  # of the decoded records
        self.decoded = kernel.stack("i32", self.height * self.spacing)
        self.width = ceil_div(tile.rows, lanes) * lanes  # of a row of `sums`
        least = max(2 * lanes, LEAST_PRODUCTS // (problem.m * problem.k))
        most = SUMS_BYTES // (4 * self.width)
        self.bands = Bands(kernel, problem, self.b, self.height, arithmetic.step, least, most)
        self.sums = kernel.stack("f32", self.bands.count * self.width)

    def emit(self) -> None:
        vectors = self.tile.vectors
        for number in loop(0, self.tiles):
            for strip in self.bands.strips():
                totals = self._multiply(number, strip)
                for band, row in enumerate(self.bands.rows(strip)):
                    sums = concatenate(totals[band * vectors : (band + 1) * vectors])
                    while len(sums) > self.tile.rows:
                        sums = sums[::2] + sums[1::2]
                    position = (row - self.bands.first) * self.width
                    self.sums.store(zero_padded(sums, self.width), position)
            self._store(number)

    def _multiply(self, number: Value, strip: Value) -> list[Value]:
        arithmetic, lanes, (vectors, run, rows) = self.arithmetic, self.lanes, self.tile
        steps = ceil_div(self.problem.k, arithmetic.step)
        first_record = (self.bands.batch * self.tiles + number) * steps

        def advance(step: Value, totals: list[Value], length: int) -> list[Value]:
            self.bands.prefetch(strip, step)
            for band in loop(0, self.height):
                row, position = self.bands.row(strip, band), band * self.spacing
                operands.store_record(self.read, row, step, length, self.decoded, position)

            def column(place: Any) -> list[Value]:
                first = ((first_record + step) * arithmetic.record + place) * rows
                return [self.records.load(first + i * lanes, lanes) for i in range(vectors)]

            def word(band: int, place: Any) -> Value:
                words = self.decoded.load(place + band * self.spacing, run)
                return repeated(words, lanes // run)

            return arithmetic.multiply(totals, self.height, column, word, run)

        zeros = [constant(0, "f32", lanes)] * (self.height * vectors)
        return operands.fold_steps(self.problem.k, arithmetic.step, zeros, advance)

    def _store(self, number: Value) -> None:
        """Transpose the workgroup's sums into the result, with their factors."""
        problem, lanes, bands = self.problem, self.lanes, self.bands
        first_row = number * self.tile.rows
        present = minimum(problem.m - first_row, self.tile.rows)
        for unclamped in loop(0, bands.count, lanes):
            start = minimum(unclamped, bands.count - lanes)
            b_row = bands.first + start
            b_factors = self.b_factors(b_row, lanes)
            for first in loop(0, present, lanes):
                places = ((start + i) * self.width + first for i in range(lanes))
                columns = transposed([self.sums.load(place, lanes) for place in places])
                for lane, total in enumerate(columns[: self.tile.rows]):
                    self.square.store(total, lane * lanes)
                for row in loop(0, minimum(present - first, lanes)):
                    total = self.square.load(row * lanes, lanes)
                    a_row = bands.batch * problem.m + first_row + first + row
                    for factor in (*self.a_factors(a_row), *b_factors):
                        total *= factor
                    self.result.store(total, a_row, b_row - bands.batch * problem.n)
