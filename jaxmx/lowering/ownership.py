"""Keeping IREE from updating or freeing memory that is still in use. This loads its compiler."""

from collections.abc import Collection
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.repairs import find, read_at_end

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


def protect_from_updates(module: Any, donated: Collection[Any]) -> None:
    """Have IREE update a copy of any array but its own and the `donated` arguments.

    It updates in place whenever the update is the only reader. But the array may be the caller's,
    or what a loop of no steps was given, or be read again in a loop's next step. A later reader
    that does nothing prevents that.
    """
    for name in _UPDATES:
        for update in find(module, name):
            if not _owns(update, donated):
                read_at_end(update.operands[0], update.block)


def _owns(update: Any, donated: Collection[Any]) -> bool:
    value, is_updated = update.operands[0], False
    while _maker(value) == "stablehlo.reshape" or _is_partial_update(value):
        is_updated |= _maker(value) in _UPDATES
        value = value.owner.operands[0]
    if update.parent.name != "func.func":
        # IREE moves whatever does not change out of a loop, so only the loop's state is new.
        return is_updated and value in list(update.block.arguments)
    # Most other operations can simplify to one of their operands.
    return is_updated or value in donated or _is_filled(value)


def _maker(value: Any) -> str | None:
    return getattr(value.owner, "name", None)


def _is_partial_update(value: Any) -> bool:
    """A slice that is the whole array takes its place."""
    if _maker(value) == "stablehlo.dynamic_update_slice":
        return bool(value.owner.operands[1].type != value.type)
    return _maker(value) in _UPDATES


def _is_filled(value: Any) -> bool:
    is_broadcast = _maker(value) == "stablehlo.broadcast_in_dim"
    return is_broadcast and _maker(value.owner.operands[0]) == "stablehlo.constant"
