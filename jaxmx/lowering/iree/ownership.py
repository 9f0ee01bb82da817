"""Keeping IREE from updating or freeing memory that is still in use. This loads its compiler."""

import math
from collections.abc import Collection
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.operations import create, end_of, find, maker
from jaxmx.lowering.iree.repairs import OWN_KERNELS

_UPDATES = ("stablehlo.scatter", "stablehlo.dynamic_update_slice")
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_NOTHING = """
util.func private @jaxmx.nothing() attributes {inlining_policy = #util.inline.never} {
  %zero = arith.constant 0 : i32
  %kept = util.optimization_barrier %zero : i32
  util.return
}
"""


def free_by_counting(module: Any) -> None:
    """Have functions with loops or branches free each buffer when its last reference goes.

    IREE plans frees as if their results were always new memory, but they can be what they were
    given. It makes no such plan for a function that holds a call.
    """
    callers = [
        function
        for function in module.body.operations
        if any(find(function, name) for name in _CONTROL_FLOW)
    ]
    if callers:
        parsed = ir.Module.parse(_NOTHING)  # named, since it must outlive the move
        module.body.append(parsed.body.operations[0])
    for function in callers:
        with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
            callee = ir.FlatSymbolRefAttr.get("jaxmx.nothing")
            ir.Operation.create("util.call", attributes={"callee": callee})


def copy_what_is_handed_on(module: Any) -> None:
    """Have each step of a loop, and each branch, end in arrays of its own.

    IREE loses track of one buffer under two names. State that stays in its place has only one.
    """
    for operation in [found for name in _CONTROL_FLOW for found in find(module, name)]:
        regions = list(operation.regions)
        for region in regions[1:] if operation.name == "stablehlo.while" else regions:
            block = region.blocks[0]
            end, state, seen = end_of(block), list(block.arguments), set()
            for place, value in enumerate(list(end.operands)):
                is_new = maker(value) and value.owner.operation.block == block
                if not ((is_new and value not in seen) or state[place : place + 1] == [value]):
                    with ir.InsertionPoint(end), end.location:
                        end.operands[place] = _copy(value)
                seen.add(value)


def protect_from_updates(module: Any, donated: Collection[Any]) -> None:
    """Have each update work on a copy, unless the array is its own or a `donated` argument.

    IREE updates in place when it sees no later reader. But the array may be the caller's, or what
    a loop of no steps was given, or be read again in a loop's next step.
    """
    updates = [update for name in _UPDATES for update in find(module, name)]
    for update in [update for update in updates if not _owns(update, donated)]:
        with ir.InsertionPoint(update), update.location:
            update.operands[0] = _copy(update.operands[0])


def _owns(update: Any, donated: Collection[Any]) -> bool:
    value = update.operands[0]
    while maker(value) == "stablehlo.reshape":
        value = value.owner.operands[0]
    if _meets_control_flow(value, update.block):
        return False
    # Most other operations can simplify to an operand, and IREE moves constants out of a loop.
    is_new = _is_partial_update(value) or (_is_filled(value) and update.parent.name == "func.func")
    return is_new or value in donated or _stacks_outputs(update)


def _stacks_outputs(update: Any) -> bool:
    """Whether it fills in a loop's state that began blank. IREE copies that in each step itself."""
    loop, state, target = update.parent, list(update.block.arguments), update.operands[0]
    if loop.name != "stablehlo.while" or target not in state or len(list(target.uses)) > 1:
        return False
    place, end = state.index(target), end_of(update.block)
    is_kept = list(end.operands)[place : place + 1] == [update.result]
    return is_kept and _is_filled(loop.operands[place])


def _meets_control_flow(value: Any, block: Any) -> bool:
    """Whether a loop or a branch has `value`, or what may simplify to it, and so can hand it on."""
    size, pending, seen = math.prod(value.type.shape), [value], set()
    while pending:
        if (value := pending.pop()) in seen or math.prod(value.type.shape) != size:
            continue
        seen.add(value)
        for user in (use.owner.operation for use in value.uses):
            if user.block != block or user.name in ("stablehlo.while", "stablehlo.return"):
                return True
            if user.name not in OWN_KERNELS:
                pending += user.results
    return False


def _is_partial_update(value: Any) -> bool:
    """A slice that is the whole array takes its place."""
    if maker(value) == "stablehlo.dynamic_update_slice":
        return bool(value.owner.operands[1].type != value.type)
    return maker(value) in _UPDATES


def _is_filled(value: Any) -> bool:
    is_broadcast = maker(value) == "stablehlo.broadcast_in_dim"
    return is_broadcast and maker(value.owner.operands[0]) == "stablehlo.constant"


def _copy(value: Any) -> Any:
    """A choice that IREE cannot foresee, and so neither removes nor moves out of a loop.

    It fuses with an elementwise operation that makes `value`, and then costs nothing.
    """
    bit, kind = ir.IntegerType.get_signless(1), value.type
    true = create("arith.constant", bit, value=ir.IntegerAttr.get(bit, 1))
    hidden = create("util.optimization_barrier", bit, true)
    condition = create("tensor.from_elements", ir.RankedTensorType.get([], bit), hidden)
    is_integer = isinstance(kind.element_type, ir.IntegerType)
    other = create("stablehlo.not" if is_integer else "stablehlo.negate", kind, value)
    return create("stablehlo.select", kind, condition, value, other)
