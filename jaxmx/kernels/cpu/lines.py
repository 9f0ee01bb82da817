"""Dense operands that are stored transposed, as k lines that each hold one element of every row."""

from collections.abc import Callable, Sequence

from jaxmx.kernels.builder import (
    Buffer,
    Value,
    constant,
    fma,
    index,
    loop,
    minimum,
    when,
)
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.decoders import GROUP, as_bf16_values
from jaxmx.kernels.cpu.floats import PanelFloats
from jaxmx.kernels.cpu.kernel import STACK_BYTES, ceil_div, dispatch, prefetch
from jaxmx.kernels.cpu.machine import Machine
from jaxmx.kernels.cpu.shuffles import zero_padded
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Matmul, Tensor

LINES_AT_ONCE = 8
# Shorter runs of a line than this defeat the hardware's prefetching.
LEAST_RUN = 2048


def line_reader(
    buffer: Buffer, start: Value, rows: int, length: int, present: int, lanes: int
) -> Callable[[int], Value]:
    """Read `present` rows from the lines at `start`, of which `length` exist, padded with zeros."""

    def line(number: int) -> Value:
        if number >= length:
            return constant(0, "f32", lanes)
        return as_bf16_values(zero_padded(buffer.load(start + number * rows, present), lanes))

    return line


def with_edge(first: Value, rows: int, width: int, emit: Callable[[int], None]) -> None:
    """Emit `emit(present)` for a whole run of `width` rows from `first`, and for the last run."""
    if rows % width == 0 or rows < width:
        emit(min(rows, width))
        return
    with when(first <= rows - width):
        emit(width)
    with when(first > rows - width):
        emit(rows % width)


def prepare_lines(
    launcher: Launcher, problem: Matmul, arithmetic: PanelFloats, a: Named, tile_rows: int
) -> Named:
    """Dispatch the preparation of a transposed `a`, as `[batch, tiles, steps, record, rows]`."""
    m, k = problem.m, problem.k
    tiles, count = ceil_div(m, tile_rows), ceil_div(k, GROUP)
    shape = (problem.batch, tiles, count, arithmetic.record, tile_rows)
    lanes = 1 << (tile_rows - 1).bit_length()
    with dispatch(launcher, "prepare", [a], [Tensor(shape, "i32")]) as kernel:
        batch = kernel.workgroup(1, problem.batch)
        first_tile, stop = kernel.spread(
            0, tiles, max(8, operands.LEAST_ELEMENTS // k // tile_rows)
        )
        for step, length in operands.steps(k, GROUP):
            for tile in loop(first_tile, stop):
                start = (batch * k + step * GROUP) * m + tile * tile_rows
                position = ((batch * tiles + tile) * count + step) * (shape[-2] * tile_rows)

                def copy(
                    present: int, start: Value = start, to: Value = position, length: int = length
                ) -> None:
                    line = line_reader(kernel.inputs[0], start, m, length, present, lanes)
                    for place, words in enumerate(arithmetic.from_lines(line)):
                        kernel.outputs[0].store(words[:tile_rows], to + place * tile_rows)

                with_edge(tile * tile_rows, m, tile_rows, copy)
    return kernel.results[0]


def multiply(
    launcher: Launcher, problem: Matmul, machine: Machine, a: Sequence[Named], b: Sequence[Named]
) -> Named:
    """Few rows of `a`: add each line of `b`, times an element of `a`, to sums on the stack."""
    m, n, k = problem.m, problem.n, problem.k
    width = 2 * machine.lanes
    runs = ceil_div(n, width)
    most = STACK_BYTES // (4 * m * width)
    least = max(LEAST_RUN, 4 * operands.LEAST_ELEMENTS // k) // width
    each = ceil_div(runs, max(ceil_div(runs, most), runs // least))
    with dispatch(launcher, "stream", [*a, *b], problem.results) as kernel:
        (x, weights), (y,) = kernel.inputs, kernel.outputs
        sums = kernel.stack("f32", each * m * width)
        batch = kernel.workgroup(1, problem.batch)
        first_run = kernel.workgroup(0, ceil_div(runs, each)) * each
        count = minimum(runs - first_run, each)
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
            for run in loop(0, count):
                column = (first_run + run) * width
                start = (batch * k + first_line) * n + column

                def add(present: int, run: Value = run, start: Value = start) -> None:
                    line = line_reader(weights, start, n, lines, present, width)
                    totals = [sums.load((run * m + row) * width, width) for row in range(m)]
                    for number in range(lines):
                        for offset in range(0, width, operands.line_elements(weights)):
                            prefetch(weights, start + ((lines + number) * n + offset))
                        vector = line(number)
                        totals = [fma(vector, values[row, number], totals[row]) for row in range(m)]
                    for row, total in enumerate(totals):
                        sums.store(total, (run * m + row) * width)

                with_edge(column, n, width, add)

        for step, lines in operands.steps(k, LINES_AT_ONCE):
            add_lines(step * LINES_AT_ONCE, lines)
        for run in loop(0, count):
            column = (first_run + run) * width

            def finish(present: int, run: Value = run, column: Value = column) -> None:
                for row in map(index, range(m)):
                    y.store(
                        sums.load((run * m + row) * width, present), (batch * m + row) * n + column
                    )

            with_edge(column, n, width, finish)
    return kernel.results[0]
