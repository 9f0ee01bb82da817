"""The matmul for a few columns, whose cost is reading the weights.

A block's warps take steps along K in turn, so that together they read long runs of each row. The
tensor cores sum across a warp, and shared memory across the block.
"""

import math

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Value
from jaxmx.kernels.cuda import ptx
from jaxmx.kernels.cuda.kernel import Kernel, launch
from jaxmx.kernels.cuda.plan import Plan
from jaxmx.kernels.cuda.ptx import VECTOR_BYTES, WARP
from jaxmx.kernels.cuda.rows import Matrix
from jaxmx.kernels.cuda.staging import PAIR_BYTES, stage_columns
from jaxmx.kernels.cuda.warp_tile import FRAGMENT_PAIRS, Fragments, Output, WarpTile
from jaxmx.kernels.launch import Array, Schedule

# Each column read in place costs L1 a lookup for every 16 bytes. Beyond this many, the launch that
# stages them is cheaper.
MOST_COLUMNS_IN_PLACE = 4


def multiply_few_columns(
    schedule: Schedule, plan: Plan, weights: Matrix, columns: Matrix, output: Output
) -> Array:
    in_place = plan.columns <= MOST_COLUMNS_IN_PLACE
    sources = (
        columns.tensors if in_place else [stage_columns(schedule, plan, columns, FRAGMENT_PAIRS)]
    )
    operands = [*weights.tensors, *sources, *output.factors]
    blocks = math.prod(plan.grid)
    with launch(schedule, "few_columns", operands, [output.tensor], blocks, plan.threads) as kernel:
        tile = WarpTile(kernel, plan, weights)

        def read_in_place(iteration: Value) -> Fragments:
            rows = columns.open(kernel, tile.batch, plan.piece)
            (words,) = rows.load([tile.group], tile.piece(iteration), tile.group < plan.columns)
            pair = rows.pairs(words)
            return lambda _, first: [pair(first + i) for i in range(FRAGMENT_PAIRS)]

        def read_staged(iteration: Value) -> Fragments:
            step_bytes = plan.column_tiles * plan.pairs * PAIR_BYTES
            start = kernel.inputs[sources[0]].at(kernel.lane, VECTOR_BYTES)
            start = start.at(tile.batch * plan.steps + tile.step(iteration), step_bytes)
            loaded = {
                (column_tile, first): ptx.load(
                    start + (column_tile * plan.pairs + first) * PAIR_BYTES, VECTOR_BYTES
                )
                for first in range(0, plan.pairs, FRAGMENT_PAIRS)
                for column_tile in range(plan.column_tiles)
            }
            return lambda column_tile, first: loaded[column_tile, first]

        sums = tile.multiply(read_in_place if in_place else read_staged)
        if plan.step_warps == 1:
            tile.store(sums, output)
        else:
            _store_sum_of_warps(kernel, tile, sums, output)
    return kernel.results[0]


def _store_sum_of_warps(kernel: Kernel, tile: WarpTile, sums: list[Value], output: Output) -> None:
    plan = tile.plan
    own = kernel.shared(plan.threads * len(sums) * 4).at(kernel.thread, VECTOR_BYTES)
    slots = {first: own + first * 4 * plan.threads for first in range(0, len(sums), 4)}
    for first, slot in slots.items():
        ptx.store(slot, sums[first : first + 4])
    ptx.barrier()
    with builder.when(tile.step_warp == 0):
        for warp in range(1, plan.step_warps):
            parts = [
                word.view("f32")
                for slot in slots.values()
                for word in ptx.load(slot + warp * WARP * VECTOR_BYTES, VECTOR_BYTES)
            ]
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        tile.store(sums, output)
