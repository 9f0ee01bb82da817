"""Workarounds that look at several operations, and so at MLIR. This loads IREE's compiler."""

import re
from typing import Any

from iree.compiler import ir, passmanager

from jaxmx.lowering.workarounds import fence


def _names(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


_OWN_KERNELS = _names("case custom_call dynamic_update_slice if scatter while")
_PRODUCTS = _names("convolution dot_general")
_MOVES = _names("broadcast_in_dim convert reshape transpose")


def repair(module: Any) -> None:
    # IREE corrupts a module in which its own, later CSE leaves a reshape with a single use.
    passmanager.PassManager.parse("builtin.module(inline,cse)").run(module.operation)
    for barrier in find(module, "stablehlo.optimization_barrier"):
        if fence.MARK in barrier.attributes:
            _settle_fence(barrier)
    for convert in find(module, "stablehlo.convert"):
        if _widens_unsigned(convert) and _reaches_product(convert.result):
            _hide_convert(convert)


def find(module: Any, name: str) -> list[Any]:
    found = []

    def collect(operation: Any) -> Any:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    return found


def _settle_fence(barrier: Any) -> None:
    """Reduce a fence to a barrier on its value, or to nothing."""
    value, target = barrier.operands
    if _may_fuse(target, value):
        with ir.InsertionPoint(barrier), barrier.location:
            value = ir.Operation.create(barrier.name, [value.type], [value]).result
    barrier.results[0].replace_all_uses_with(value)
    barrier.erase()


def _may_fuse(target: Any, value: Any) -> bool:
    """Whether one kernel could read `target` and compute `value`. None holds two products."""
    while getattr(target.owner, "name", None) == "stablehlo.reshape":
        target = target.owner.operands[0]
    pending, seen = [(target, False)], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        found, has_product = item
        if found == value:
            return True
        for use in found.uses:
            user = use.owner.operation
            is_product = user.name in _PRODUCTS
            if fence.MARK in user.attributes:
                pending += [(user.results[use.operand_number], has_product)]
            elif user.name not in _OWN_KERNELS and not (is_product and has_product):
                pending += [(result, has_product or is_product) for result in user.results]
    return False


def _widens_unsigned(convert: Any) -> bool:
    source, result = convert.operands[0].type.element_type, convert.result.type.element_type
    is_signed = re.fullmatch(r"(b?f|i)\d+", str(result))
    return (
        bool(re.fullmatch(r"ui\d+|i1", str(source)) and is_signed) and result.width > source.width
    )


def _reaches_product(value: Any) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(
        user.name in _PRODUCTS or (user.name in _MOVES and _reaches_product(user.result))
        for user in users
    )


def _hide_convert(convert: Any) -> None:
    """IREE folds the cast into the product, and there extends the sign. `abs` keeps it out."""
    with ir.InsertionPoint(convert), convert.location:
        copy = convert.clone().result
        size = ir.Operation.create("stablehlo.abs", [copy.type], [copy])
    convert.result.replace_all_uses_with(size.result)
    convert.erase()
