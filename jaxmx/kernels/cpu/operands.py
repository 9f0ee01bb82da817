"""What the matmul kernels share: walking k, preparing `a`, and finding and prefetching `b`."""

from collections.abc import Callable, Iterator

from jaxmx.kernels.builder import WIDTHS, Buffer, Value, fold, index, loop, minimum, when
from jaxmx.kernels.cpu.arithmetic.interface import Arithmetic, Prepare
from jaxmx.kernels.cpu.kernel import CACHE_LINE, Kernel, ceil_div, launch
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Matmul, Operand, Tensor

# The least a workgroup of a memory-bound kernel handles.
LEAST_ELEMENTS = 1 << 14

# From a row, and maybe lanes and a mask, to what its sums are multiplied by: one factor, or none.
ReadFactors = Callable[..., list[Value]]


def steps(k: int, step: int) -> Iterator[tuple[Value, int]]:
    """Wrap a `for` body in a loop over whole steps, then repeat it for a partial one."""
    whole, rest = divmod(k, step)
    if whole:
        for number in loop(0, whole):
            yield number, step
    if rest:
        yield index(whole), rest


def steps_between(k: int, step: int, start: Value, stop: Value) -> Iterator[tuple[Value, int]]:
    """As `steps`, for those from `start` up to `stop`."""
    whole, rest = divmod(k, step)
    if whole:
        for number in loop(start, minimum(stop, whole) if rest else stop):
            yield number, step
    if rest:
        with when(stop > whole):
            yield index(whole), rest


def fold_steps(
    k: int, step: int, totals: list[Value], advance: Callable[..., list[Value]]
) -> list[Value]:
    """Carry totals through `advance(step, totals, length)`, for whole steps and a partial one."""
    whole, rest = divmod(k, step)
    if whole:
        totals = fold(0, whole, 1, totals, lambda number, totals: advance(number, totals, step))
    return advance(index(whole), totals, rest) if rest else totals


def own_rows(kernel: Kernel, rows: int, length: int) -> Iterator[Value]:
    """Wrap a `for` body in the loop over this workgroup's share of some rows."""
    kernel.ownership = rows, length
    return loop(*kernel.spread(0, rows, LEAST_ELEMENTS // length))


def store_record(
    prepare: Prepare, row: Value, step: Value, length: int, records: Buffer, position: Value
) -> None:
    for part in prepare(row, step, length):
        records.store(part, position)
        position = position + len(part)


def prepare_rows(
    schedule: Schedule, problem: Matmul, arithmetic: Arithmetic, a: Parts[Array], tile_rows: int
) -> Array:
    """Launch the preparation of `a`, as `[batch, tiles, steps, tile_rows, record]`."""
    tiles, count = ceil_div(problem.m, tile_rows), ceil_div(problem.k, arithmetic.step)
    shape = (problem.batch, tiles, count, tile_rows, arithmetic.record)
    with launch(schedule, "prepare") as kernel:
        prepare = arithmetic.preparer(kernel, kernel.read_matrix(a))
        records = kernel.output(Tensor(shape, "i32"))
        for row in own_rows(kernel, problem.batch * problem.m, problem.k):
            in_batch = row % problem.m
            tile = row // problem.m * tiles + in_batch // tile_rows
            for step, length in steps(problem.k, arithmetic.step):
                record = (tile * count + step) * tile_rows + in_batch % tile_rows
                store_record(prepare, row, step, length, records, record * shape[-1])
    return kernel.results[0]


def row_sizes(operand: Operand, k: int) -> list[int]:
    """How many elements a row takes in each buffer that is read along k."""
    if format := operand.format:
        return [format.blocks(k) * format.block_bytes, format.blocks(k)]
    return [k]


def line_elements(buffer: Buffer) -> int:
    return CACHE_LINE * 8 // WIDTHS[buffer.element]


def factor_reader(kernel: Kernel, operand: Operand, matrix: Parts[Array]) -> ReadFactors:
    if matrix.factors is None or operand.transposed:
        return lambda *place: []
    factors = kernel.read(matrix.factors)
    return lambda *place: [factors.load(*place).view("f32")]
