"""Few rows of `a`: stream `b` through once, decoding it in registers."""

import dataclasses
from collections.abc import Callable
from functools import partial

from jaxmx import codec
from jaxmx.kernels.builder import (
    Buffer,
    Value,
    concatenate,
    constant,
    fma,
    index,
    loop,
    minimum,
    when,
)
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.arithmetic import floats, integers, lifted
from jaxmx.kernels.cpu.arithmetic.interface import StreamingArithmetic
from jaxmx.kernels.cpu.bands import Bands
from jaxmx.kernels.cpu.decoders import GROUP, plain_decoder
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import STACK_BYTES, Kernel, ceil_div, launch
from jaxmx.kernels.cpu.results import Finish, Result
from jaxmx.kernels.cpu.shuffles import lane_sums
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Matmul

MOST_ROWS = 4
# A dense `b` takes few registers to decode, which leaves more for sums.
MOST_ROWS_IF_DENSE = 12
# Each workgroup prepares `a` again, which this many rows of `b` make negligible.
LEAST_B_ROWS = 128
# Shorter bands than these end before memory is up to speed.
LEAST_B_ELEMENTS = 1 << 17
# Enough independent sums to hide a multiply-add's latency.
STRIP_ROWS = 4


def applies(problem: Matmul, isa: InstructionSet) -> bool:
    if problem.a.transposed and problem.a.layers:
        return False  # this would transpose the whole stack for each of its layers
    most = MOST_ROWS if problem.b.format else MOST_ROWS_IF_DENSE
    return problem.m <= most and not problem.b.transposed


def cost(problem: Matmul, isa: InstructionSet) -> float:
    """The decode. With more rows, the products also wait for loads of `a`."""
    return 3 if problem.m <= MOST_ROWS else 5


def multiply(
    schedule: Schedule,
    problem: Matmul,
    isa: InstructionSet,
    a: Parts[Array],
    b: Parts[Array],
    finish: Finish | None = None,
) -> Array:
    if problem.a.transposed:
        problem = dataclasses.replace(problem, a=dataclasses.replace(problem.a, transposed=False))
        a = Parts(schedule.swap_last_axes(a.values))
    arithmetic: StreamingArithmetic
    if integers.applies(problem, isa):
        arithmetic = integers.StreamingIntegers(problem, isa)
    else:
        arithmetic = lifted.arithmetic(problem, isa) or floats.StreamingFloats(problem, isa)
    words = problem.m * ceil_div(problem.k, arithmetic.step) * arithmetic.record
    # Preparing `a` on the stack saves a launch, and so a barrier between the threads.
    prepared = None
    if 4 * words > STACK_BYTES:
        prepared = operands.prepare_rows(schedule, problem, arithmetic, a, problem.m)
    with launch(schedule, "streaming") as kernel:
        _Strips(kernel, problem, isa, arithmetic, a, b, finish).emit(words, prepared)
    return kernel.results[0]


class _Strips:
    """Multiplies every row of `a` by a workgroup's rows of `b`, a strip of them at a time."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Matmul,
        isa: InstructionSet,
        arithmetic: StreamingArithmetic,
        a: Parts[Array],
        b: Parts[Array],
        finish: Finish | None,
    ) -> None:
        self.kernel, self.problem, self.isa, self.arithmetic = kernel, problem, isa, arithmetic
        self.a, self.b = kernel.read_matrix(a), kernel.read_matrix(b)
        self.a_factors = operands.factor_reader(kernel, problem.a, a)
        self.b_factors = operands.factor_reader(kernel, problem.b, b)
        self.result = Result(kernel, isa, problem, finish)
        self.read = arithmetic.reader(kernel, self.b)
        sums = isa.registers // 2 if problem.m <= MOST_ROWS else isa.registers * 3 // 4
        most = min(STRIP_ROWS, sums // problem.m, problem.n)
        self.height = 1 << most.bit_length() - 1
        least = max(LEAST_B_ROWS, LEAST_B_ELEMENTS // problem.k)
        most_rows = STACK_BYTES // (4 * problem.m)
        self.bands = Bands(kernel, problem, self.b, self.height, arithmetic.step, least, most_rows)
        self.sums = kernel.stack("f32", problem.m * self.bands.count)
        self.first_a_row = self.bands.batch * problem.m

    def emit(self, words: int, prepared: Array | None) -> None:
        if prepared:
            records, origin = self.kernel.read(prepared), self.bands.batch * words
        else:
            records, origin = self._prepare(words), index(0)
        for strip in self.bands.strips():
            sums = self._multiply(strip, records, origin)
            for row, vector in enumerate(sums):
                lowered = vector * 2.0**-self.arithmetic.lift
                for band, b_row in enumerate(self.bands.rows(strip)):
                    self._store(lowered[band], self.first_a_row + row, b_row)
            if self.arithmetic.lift:
                with lifted.when_overflowed(sums):
                    self._redo_overflowed(strip, concatenate(sums))
        self._store_all()

    def _prepare(self, words: int) -> Buffer:
        arithmetic, m = self.arithmetic, self.problem.m
        records = self.kernel.stack("i32", words)
        prepare = arithmetic.preparer(self.kernel, self.a)
        for row in loop(0, m):
            for step, length in operands.steps(self.problem.k, arithmetic.step):
                a_row, position = self.first_a_row + row, (step * m + row) * arithmetic.record
                operands.store_record(prepare, a_row, step, length, records, position)
        return records

    def _multiply(self, strip: Value, records: Buffer, origin: Value) -> list[Value]:
        """For each row of `a`, a vector of its sums with the strip."""
        arithmetic, m, height = self.arithmetic, self.problem.m, self.height

        def advance(step: Value, totals: list[Value], length: int) -> list[Value]:
            self.bands.prefetch(strip, step)
            for band, b_row in enumerate(self.bands.rows(strip)):
                weights = self.read(b_row, step, length)
                for row in range(m):
                    place = row * height + band
                    position = origin + (step * m + row) * arithmetic.record
                    totals[place] = arithmetic.accumulate(totals[place], weights, records, position)
            return totals

        zeros = [constant(0, "f32", self.isa.lanes)] * (m * height)
        totals = operands.fold_steps(self.problem.k, arithmetic.step, zeros, advance)
        return [lane_sums(totals[row * height : (row + 1) * height]) for row in range(m)]

    def _redo_overflowed(self, strip: Value, sums: Value) -> None:
        """Only those, so that a sum does not depend on which others share its strip."""
        problem = self.problem
        read_a = plain_decoder(self.kernel, self.isa, problem.a, self.a, problem.k)
        read_b = plain_decoder(self.kernel, self.isa, problem.b, self.b, problem.k)
        for place in loop(0, problem.m * self.height):
            a_row = self.first_a_row + place // self.height
            b_row = self.bands.row(strip, place % self.height)
            with when(sums[place].view("i32") & codec.MAGNITUDE >= codec.INFINITY):
                total = _sum_of_products(partial(read_a, a_row), partial(read_b, b_row), problem.k)
                self._store(total, a_row, b_row)

    def _store(self, total: Value, a_row: Value, b_row: Value) -> None:
        row, bands = a_row - self.first_a_row, self.bands
        self.sums.store(total, row * bands.count + (b_row - bands.first))

    def _store_all(self) -> None:
        """Move the workgroup's sums into the result, with their factors."""
        bands = self.bands
        lanes = min(self.isa.lanes, 1 << bands.count.bit_length() - 1)
        for row in loop(0, self.problem.m):
            for unclamped in loop(0, bands.count, lanes):
                start = minimum(unclamped, bands.count - lanes)
                a_row, b_row = self.first_a_row + row, bands.first + start
                totals = self.sums.load(row * bands.count + start, lanes)
                for factor in (*self.a_factors(a_row), *self.b_factors(b_row, lanes)):
                    totals *= factor
                self.result.store(totals, a_row, b_row - bands.batch * self.problem.n)


def _sum_of_products(a: Callable[..., Value], b: Callable[..., Value], k: int) -> Value:
    def advance(group: Value, totals: list[Value], length: int) -> list[Value]:
        return [fma(a(group, length), b(group, length), totals[0])]

    (total,) = operands.fold_steps(k, GROUP, [constant(0, "f32", GROUP)], advance)
    return total.reduce("add")
