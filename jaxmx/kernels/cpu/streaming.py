"""Few rows of `a`: stream `b` through once, decoding it in registers."""

from collections.abc import Callable, Sequence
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
    when,
)
from jaxmx.kernels.cpu import lifted, operands
from jaxmx.kernels.cpu.arithmetic import StreamingArithmetic
from jaxmx.kernels.cpu.decoders import GROUP, plain_decoder
from jaxmx.kernels.cpu.kernel import STACK_BYTES, Kernel, ceil_div, dispatch
from jaxmx.kernels.cpu.machine import Machine
from jaxmx.kernels.cpu.shuffles import lane_sums
from jaxmx.kernels.cpu.streams import Streams
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Matmul

MOST_ROWS = 4
# Each workgroup prepares `a` again, which this many rows of `b` make negligible.
LEAST_B_ROWS = 128
# Shorter streams than these end before memory is up to speed.
LEAST_B_ELEMENTS = 1 << 17
# Enough independent sums to hide a multiply-add's latency.
STREAMS = 4


def multiply(
    launcher: Launcher,
    problem: Matmul,
    machine: Machine,
    arithmetic: StreamingArithmetic,
    a: Sequence[Named],
    b: Sequence[Named],
) -> Named:
    m, k = problem.m, problem.k
    words = m * ceil_div(k, arithmetic.step) * arithmetic.record
    # Preparing `a` on the stack saves a dispatch, and so a barrier between the threads.
    on_stack = 4 * words <= STACK_BYTES
    prepared = [] if on_stack else [operands.prepare_rows(launcher, problem, arithmetic, a, m)]
    with dispatch(launcher, "stream", [*a, *b, *prepared], problem.results) as kernel:
        _Strips(kernel, problem, machine, arithmetic).emit(words, on_stack=on_stack)
    return kernel.results[0]


class _Strips:
    """Multiplies every row of `a` by a workgroup's rows of `b`, a strip of them at a time."""

    def __init__(
        self, kernel: Kernel, problem: Matmul, machine: Machine, arithmetic: StreamingArithmetic
    ) -> None:
        self.kernel, self.problem, self.machine = kernel, problem, machine
        self.arithmetic = arithmetic
        a_count, b_count = (3 if operand.format else 1 for operand in (problem.a, problem.b))
        self.a, self.b = kernel.inputs[:a_count], kernel.inputs[a_count : a_count + b_count]
        self.read = arithmetic.reader(kernel, self.b)
        most = min(STREAMS, machine.registers // 2 // problem.m, problem.n)
        self.height = 1 << most.bit_length() - 1
        least = max(LEAST_B_ROWS, LEAST_B_ELEMENTS // problem.k)
        self.streams = Streams(kernel, problem, self.b, self.height, arithmetic.step, least)
        self.first_a_row = self.streams.batch * problem.m

    def emit(self, words: int, *, on_stack: bool) -> None:
        records, origin = self.kernel.inputs[-1], self.streams.batch * words
        if on_stack:
            records, origin = self._prepare(words), index(0)
        for strip in self.streams.strips():
            sums = self._multiply(strip, records, origin)
            for row, vector in enumerate(sums):
                lowered = vector * 2.0**-self.arithmetic.lift
                for stream, b_row in enumerate(self.streams.rows(strip)):
                    self._store(lowered[stream], self.first_a_row + row, b_row)
            if self.arithmetic.lift:
                with lifted.when_overflowed(sums):
                    self._redo_overflowed(strip, concatenate(sums))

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
            self.streams.prefetch(strip, step)
            for stream, b_row in enumerate(self.streams.rows(strip)):
                weights = self.read(b_row, step, length)
                for row in range(m):
                    place = row * height + stream
                    position = origin + (step * m + row) * arithmetic.record
                    totals[place] = arithmetic.accumulate(totals[place], weights, records, position)
            return totals

        zeros = [constant(0, "f32", self.machine.lanes)] * (m * height)
        totals = operands.fold_steps(self.problem.k, arithmetic.step, zeros, advance)
        return [lane_sums(totals[row * height : (row + 1) * height]) for row in range(m)]

    def _redo_overflowed(self, strip: Value, sums: Value) -> None:
        """Only those, so that a sum does not depend on which others share its strip."""
        problem = self.problem
        read_a = plain_decoder(self.kernel, self.machine, problem.a, self.a, problem.k)
        read_b = plain_decoder(self.kernel, self.machine, problem.b, self.b, problem.k)
        for place in loop(0, problem.m * self.height):
            a_row = self.first_a_row + place // self.height
            b_row = self.streams.row(strip, place % self.height)
            with when(sums[place].view("i32") & codec.MAGNITUDE >= codec.INFINITY):
                total = _sum_of_products(partial(read_a, a_row), partial(read_b, b_row), problem.k)
                self._store(total, a_row, b_row)

    def _store(self, total: Value, a_row: Value, b_row: Value) -> None:
        for factor in (
            *operands.factors(self.problem.a, self.a, a_row),
            *operands.factors(self.problem.b, self.b, b_row),
        ):
            total *= factor
        self.kernel.outputs[0].store(total, (a_row - self.streams.batch) * self.problem.n + b_row)


def _sum_of_products(a: Callable[..., Value], b: Callable[..., Value], k: int) -> Value:
    def advance(group: Value, totals: list[Value], length: int) -> list[Value]:
        return [fma(a(group, length), b(group, length), totals[0])]

    (total,) = operands.fold_steps(k, GROUP, [constant(0, "f32", GROUP)], advance)
    return total.reduce("add")
