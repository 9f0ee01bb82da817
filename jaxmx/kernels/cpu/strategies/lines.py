"""Few rows of `a`, and a transposed `b`: add each line of `b`, times an element of `a`, to sums.

A workgroup has a range of the result's columns, in pieces, and keeps their sums on the stack.
"""

from jaxmx.kernels.builder import Value, constant, fma, loop, minimum
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.decoders import GROUP, as_bf16_values
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import STACK_BYTES, ceil_div, launch
from jaxmx.kernels.cpu.results import Finish, Result
from jaxmx.kernels.cpu.transposed import LEAST_PIECE, Lines, with_edge
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Matmul

MOST_ROWS = 4
LINES_AT_ONCE = 8
# Decoding a line is far more work than loading and storing the sums.
PACKED_LINES_AT_ONCE = 2


def applies(problem: Matmul, isa: InstructionSet) -> bool:
    return problem.m <= MOST_ROWS and problem.b.transposed


def cost(problem: Matmul, isa: InstructionSet) -> float:
    """The decode alone."""
    return 3


def multiply(
    schedule: Schedule,
    problem: Matmul,
    isa: InstructionSet,
    a: Parts[Array],
    b: Parts[Array],
    finish: Finish | None = None,
) -> Array:
    m, n, k = problem.m, problem.n, problem.k
    width = GROUP if problem.b.format else 2 * isa.lanes
    together = PACKED_LINES_AT_ONCE if problem.b.format else LINES_AT_ONCE
    pieces = ceil_div(n, width)
    most = STACK_BYTES // (4 * m * width)
    least = max(LEAST_PIECE, 4 * operands.LEAST_ELEMENTS // k) // width
    each = ceil_div(pieces, max(ceil_div(pieces, most), pieces // least))
    with launch(schedule, "lines") as kernel:
        x, result = kernel.read(a.values), Result(kernel, isa, problem, finish)
        weights = Lines(kernel, isa, problem.b, kernel.read_matrix(b), n)
        sums = kernel.stack("f32", each * m * width)
        batch = kernel.workgroup(1, problem.batch)
        first_piece = kernel.workgroup(0, ceil_div(pieces, each)) * each
        count = minimum(pieces - first_piece, each)
        for place in loop(0, count * m):
            sums.store(constant(0, "f32", width), place * width)

        def add_lines(first_line: Value, lines: int) -> None:
            strides = (1, m) if problem.a.transposed else (k, 1)
            places = [(row, line) for row in range(m) for line in range(lines)]
            origin = batch * (m * k) + first_line * strides[1]
            values = {
                (row, line): as_bf16_values(x.load(origin + (row * strides[0] + line * strides[1])))
                for row, line in places
            }
            for piece in loop(0, count):
                column = (first_piece + piece) * width

                def add(present: int, piece: Value = piece, column: Value = column) -> None:
                    totals = [sums.load((piece * m + row) * width, width) for row in range(m)]
                    for number in range(lines):
                        line = batch * k + first_line + number
                        weights.prefetch(line + LINES_AT_ONCE, column, width)
                        vector = weights.read(line, column, present, width)
                        totals = [fma(vector, values[row, number], totals[row]) for row in range(m)]
                    for row, total in enumerate(totals):
                        sums.store(total, (piece * m + row) * width)

                with_edge(column, n, width, add)

        for step, lines in operands.steps(k, together):
            add_lines(step * together, lines)
        for piece in loop(0, count):
            column = (first_piece + piece) * width

            def store(present: int, piece: Value = piece, column: Value = column) -> None:
                for row in loop(0, m):
                    total = sums.load((piece * m + row) * width, present)
                    result.store(total, batch * m + row, column)

            with_edge(column, n, width, store)
    return kernel.results[0]
