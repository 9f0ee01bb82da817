"""Attention in one pass over the keys, a block of them at a time.

Each query keeps its largest score so far, its weights' total and its weighted sum of values. When
a block raises the largest, the other two shrink to match. So no score outlives its block.
"""

from jaxmx.kernels.cpu.attention.parts import join_parts
from jaxmx.kernels.cpu.attention.plan import Plan
from jaxmx.kernels.cpu.attention.sweep import Sweep
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import launch
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems.attention import Attention


def solve(schedule: Schedule, problem: Attention, isa: InstructionSet) -> list[Array]:
    plan, arrays = Plan.choose(problem, isa), list(schedule.operands.values())
    with launch(schedule, "sweep") as kernel:
        Sweep(kernel, plan, arrays).emit()
    return kernel.results if plan.parts == 1 else [join_parts(schedule, plan, *kernel.results)]
