"""Few rows of `a`: stream `b` through once, decoding it in registers."""

from collections.abc import Sequence

from jaxmx.lowering.kernels.builder import Buffer, Value, constant, fold, index, loop, minimum
from jaxmx.lowering.kernels.cpu import operands
from jaxmx.lowering.kernels.cpu.arithmetic import StreamingArithmetic
from jaxmx.lowering.kernels.cpu.kernel import STACK_BYTES, ceil_div, dispatch, prefetch
from jaxmx.lowering.kernels.cpu.machine import Machine
from jaxmx.lowering.kernels.cpu.shuffles import lane_sums
from jaxmx.lowering.kernels.launch import Launcher, Named
from jaxmx.lowering.kernels.problems import Matmul

MOST_ROWS = 4
# Each workgroup prepares `a` again, which this many rows of `b` make negligible.
LEAST_B_ROWS = 128
PREFETCH_BYTES = 4096


def multiply(
    launcher: Launcher,
    problem: Matmul,
    machine: Machine,
    arithmetic: StreamingArithmetic,
    a: Sequence[Named],
    b: Sequence[Named],
) -> Named:
    m, n, k, record = problem.m, problem.n, problem.k, arithmetic.record
    count = ceil_div(k, arithmetic.step)
    # Preparing `a` on the stack saves a dispatch, and so a barrier between the threads.
    on_stack = 4 * m * count * record <= STACK_BYTES
    if not on_stack:
        a = [operands.prepare_rows(launcher, problem, arithmetic, a, m), *a[2:]]
    # Enough independent sums to hide a multiply-add's latency.
    height = 1 << min(machine.registers // 4 // min(m, 2), machine.lanes, n).bit_length() - 1

    with dispatch(launcher, "stream", [*a, *b], problem.results) as kernel:
        a_buffers, b_buffers = kernel.inputs[: len(a)], kernel.inputs[len(a) :]
        read = arithmetic.reader(kernel, b_buffers)
        batch = kernel.workgroup(1, problem.batch)
        if on_stack:
            records, origin = kernel.stack("i32", m * count * record), index(0)
            prepare = arithmetic.preparer(kernel, a_buffers)
            for a_row in loop(0, m):
                for step, length in operands.steps(k, arithmetic.step):
                    position = (step * m + a_row) * record
                    operands.store_record(
                        prepare, batch * m + a_row, step, length, records, position
                    )
        else:
            records, origin = a_buffers[0], batch * (m * count * record)

        least = max(LEAST_B_ROWS, 4 * operands.LEAST_ELEMENTS // k)
        for strip in loop(*kernel.spread(0, ceil_div(n, height), least // height)):
            # The last strip moves back to end at n. What it repeats, it writes the same.
            column = minimum(strip * height, n - height)
            first = batch * n + column

            def advance(
                step: Value,
                totals: list[Value],
                length: int = arithmetic.step,
                first: Value = first,
            ) -> list[Value]:
                _prefetch_strip(problem, b_buffers, first, height, step, count)
                for offset in range(height):
                    weights = read(first + offset, step, length)
                    for row in range(m):
                        place, position = row * height + offset, origin + (step * m + row) * record
                        totals[place] = arithmetic.accumulate(
                            totals[place], weights, records, position
                        )
                return totals

            whole, rest = divmod(k, arithmetic.step)
            totals = [constant(0, "f32", machine.lanes)] * (m * height)
            if whole:
                totals = fold(0, whole, 1, totals, advance)
            if rest:
                totals = advance(index(whole), totals, rest)
            for row in range(m):
                sums = lane_sums(totals[row * height : (row + 1) * height])
                for factor in (
                    *operands.factors(problem.a, a_buffers, batch * m + row),
                    *operands.factors(problem.b, b_buffers, first, height),
                ):
                    sums *= factor
                kernel.outputs[0].store(sums, (batch * m + row) * n + column)
    return kernel.results[0]


def _prefetch_strip(
    problem: Matmul, b: Sequence[Buffer], first: Value, height: int, step: Value, count: int
) -> None:
    """Ask for this step's share of a later strip. Strips adjoin, so memory sees one stream.

    It goes to L2: a strip of long rows would push the one in use out of L1.
    """
    sizes = operands.row_sizes(problem.b, problem.k)
    strip_lines = ceil_div(height * sizes[0], operands.line_elements(b[0]))
    ahead = ceil_div(PREFETCH_BYTES // 64, strip_lines) * height
    for buffer, size in zip(b, sizes, strict=False):
        portion = ceil_div(height * size, count)
        for start in range(0, portion, operands.line_elements(buffer)):
            prefetch(buffer, (first + ahead) * size + step * portion + start)
