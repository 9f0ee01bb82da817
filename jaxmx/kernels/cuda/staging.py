"""Rounding the columns to bf16 once, and laying them out as the fragments that mma takes.

The result is `[batch, column block, step, column tile, ...]`, padded with zeros along K. Last come
a warp's pairs: `together` of them from each lane in turn, then the next `together`. With four, a
lane loads its fragment as 16 bytes. With one, each 128 bytes are a matrix for ldmatrix, and touch
every bank of shared memory once.
"""

import math

from jaxmx.kernels import builder
from jaxmx.kernels.builder import constant, minimum
from jaxmx.kernels.cuda import ptx
from jaxmx.kernels.cuda.kernel import flat_launch, unravel
from jaxmx.kernels.cuda.plan import MMA_COLUMNS, Plan
from jaxmx.kernels.cuda.ptx import WARP
from jaxmx.kernels.cuda.rows import PIECES_IN_STEP, Matrix
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems import Tensor

PAIR_BYTES = 4 * WARP  # one pair from every lane


def stage_columns(schedule: Schedule, plan: Plan, columns: Matrix, together: int) -> Array:
    tiles = (plan.batch, plan.column_blocks, plan.steps, plan.column_tiles)
    staged = Tensor((*tiles, plan.pairs * WARP), "i32")
    count = math.prod(tiles) * WARP
    with (
        flat_launch(schedule, "stage", columns.tensors, [staged], count) as kernel,
        builder.when(kernel.thread_in_grid < count),
    ):
        batch, block, step, tile, group, in_group = unravel(
            kernel.thread_in_grid, (*tiles, MMA_COLUMNS, PIECES_IN_STEP)
        )
        column = minimum((block * plan.column_tiles + tile) * MMA_COLUMNS + group, plan.columns - 1)
        rows = columns.open(kernel, batch, plan.piece)
        (words,) = rows.load([column], step * PIECES_IN_STEP + in_group, constant(1, "i1"))
        pair = rows.pairs(words)
        target = kernel.outputs[0].at(kernel.thread_in_grid // WARP, plan.pairs * PAIR_BYTES)
        target = target.at(kernel.lane, 4 * together)
        for first in range(0, plan.pairs, together):
            ptx.store(target + first * PAIR_BYTES, [pair(first + i) for i in range(together)])
    return kernel.results[0]
