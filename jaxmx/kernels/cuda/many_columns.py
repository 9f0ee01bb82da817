"""The matmul for many columns, whose cost is the tensor cores' work.

A block's warps share the columns, which cp.async brings through a ring of stages in shared memory.
They do not share weights, so those go straight to the registers that decode them.
"""

import math

from jaxmx.kernels.builder import Value, constant
from jaxmx.kernels.cuda import ptx
from jaxmx.kernels.cuda.kernel import launch
from jaxmx.kernels.cuda.plan import Plan
from jaxmx.kernels.cuda.ptx import VECTOR_BYTES
from jaxmx.kernels.cuda.rows import Matrix
from jaxmx.kernels.cuda.staging import PAIR_BYTES, stage_columns
from jaxmx.kernels.cuda.warp_tile import Fragments, Output, WarpTile
from jaxmx.kernels.launch import Array, Schedule

# A stage is at most 16 KiB, so two blocks fit in the 100 KiB of an sm_86 multiprocessor.
STAGES = 3


def multiply_many_columns(
    schedule: Schedule, plan: Plan, weights: Matrix, columns: Matrix, output: Output
) -> Array:
    staged = stage_columns(schedule, plan, columns, together=1)
    operands = [*weights.tensors, staged, *output.factors]
    stage_bytes = plan.column_tiles * plan.pairs * PAIR_BYTES
    blocks = math.prod(plan.grid)
    with launch(
        schedule, "many_columns", operands, [output.tensor], blocks, plan.threads
    ) as kernel:
        tile = WarpTile(kernel, plan, weights)
        ring = kernel.shared(STAGES * stage_bytes)
        own_bytes = kernel.thread * VECTOR_BYTES
        first_step = (tile.batch * plan.column_blocks + tile.column_block) * plan.steps

        def start_copying(iteration: Value) -> None:
            source = kernel.inputs[staged].at(first_step + tile.step(iteration), stage_bytes)
            source, target = (
                source.at(own_bytes),
                ring.at(iteration % STAGES, stage_bytes).at(own_bytes),
            )
            for start in range(0, stage_bytes, plan.threads * VECTOR_BYTES):
                wanted = iteration < plan.iterations
                if start + plan.threads * VECTOR_BYTES > stage_bytes:
                    wanted = wanted & (own_bytes < stage_bytes - start)
                ptx.start_copy(target + start, source + start, wanted)
            ptx.commit_copies()

        def begin_step(iteration: Value) -> Fragments:
            ptx.wait_for_copies(groups_left=STAGES - 2)
            # Now every thread's part of this stage is there, and the last stage has no readers.
            ptx.barrier()
            start_copying(iteration + (STAGES - 1))
            row = ring.at(iteration % STAGES, stage_bytes).at(kernel.lane, VECTOR_BYTES)
            return lambda column_tile, first: ptx.load_matrices(
                row + (column_tile * plan.pairs + first) * PAIR_BYTES
            )

        for iteration in range(STAGES - 1):
            start_copying(constant(iteration, "i32"))
        tile.store(tile.multiply(begin_step), output)
    return kernel.results[0]
