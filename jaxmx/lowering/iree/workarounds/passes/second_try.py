"""Passes that make slower code, and so run only after IREE has failed on a module."""

from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.operations import create, end_of, find
from jaxmx.lowering.iree.workarounds.flags import UNTANGLE
from jaxmx.lowering.iree.workarounds.passes.common import SLICES, behind_barrier, find_all, signless
from jaxmx.lowering.iree.workarounds.registry import workaround_pass


@workaround_pass(second_try=True)
def separate_scatters(module: Any) -> None:
    """CUDA cannot compile a scatter into which some kinds of operation were fused."""
    for scatter in find(module, "stablehlo.scatter"):
        for place, operand in enumerate(scatter.operands):
            scatter.operands[place] = behind_barrier(operand, scatter)


def untangle(module: Any) -> None:
    """Around loops, IREE's scheduler can make two batches of work that each wait for the other,
    and its simplification of a loop's state can crash or never finish.

    Barriers on the state, barriers after slices and a flag against kernels with several results
    can each break such a cycle. Since they stand in for each other, they are one workaround.
    """
    if UNTANGLE.is_on:
        _keep_whole_state(module)
        _separate_slices(module)


def _separate_slices(module: Any) -> None:
    for operation in find_all(module, SLICES):
        for use in list(operation.result.uses):
            user = use.owner.operation
            user.operands[use.operand_number] = behind_barrier(operation.result, user)


def _keep_whole_state(module: Any) -> None:
    """IREE drops the parts of a loop's state that nothing reads, or that equal another part.
    Barriers make every part look different, and read."""
    for loop in find(module, "stablehlo.while"):
        for result in loop.results:
            _read_at_end(result, loop.block)
        end = end_of(loop.regions[1].blocks[0])
        state = list(end.operands)
        with ir.InsertionPoint(end), end.location:
            types = [value.type for value in state]
            barrier = ir.Operation.create("stablehlo.optimization_barrier", types, state)
        for place, value in enumerate(barrier.results):
            end.operands[place] = value


def _read_at_end(value: Any, block: Any) -> None:
    # StableHLO's own barrier would be removed as unused.
    with ir.InsertionPoint.at_block_terminator(block):
        value = signless(value)
        create("util.optimization_barrier", value.type, value)
