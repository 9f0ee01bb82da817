"""Moving the channels of an image or of dense weights last, and back."""

import math

from jaxmx.kernels.builder import first_lanes, loop, minimum, when
from jaxmx.kernels.cpu.indices import coordinates
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import ceil_div, launch
from jaxmx.kernels.cpu.operands import LEAST_ELEMENTS
from jaxmx.kernels.cpu.shuffles import transposed
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems import Tensor


def transpose(
    schedule: Schedule,
    role: str,
    isa: InstructionSet,
    matrices: Array,
    rows: int,
    columns: int,
    result: Tensor,
) -> Array:
    """Launch the transposition of each `[rows, columns]` matrix, in squares of a register's width.

    Either compiler's own moves one element at a time.
    """
    lanes = isa.lanes
    grid = (result.size // (rows * columns), ceil_div(rows, lanes), ceil_div(columns, lanes))
    with launch(schedule, role) as kernel:
        x, y = kernel.read(matrices), kernel.output(result)
        for square in loop(*kernel.spread(0, math.prod(grid), LEAST_ELEMENTS // lanes**2)):
            matrix, top, left = coordinates(square, grid)
            origin, top, left = matrix * (rows * columns), top * lanes, left * lanes
            in_row = first_lanes(columns - left, lanes) if columns % lanes else None
            in_column = first_lanes(rows - top, lanes) if rows % lanes else None
            numbers = (
                minimum(top + i, rows - 1) if rows % lanes else top + i for i in range(lanes)
            )
            loaded = [x.load(origin + row * columns + left, lanes, in_row) for row in numbers]
            for i, column in enumerate(transposed(loaded)[:columns]):
                with when(left + i < columns):
                    y.store(column, origin + (left + i) * rows + top, in_column)
    return kernel.results[0]
