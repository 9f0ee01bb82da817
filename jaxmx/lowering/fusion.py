"""What IREE could put in one kernel, once it has simplified. This loads IREE's compiler."""

import math
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.workarounds import fence


def stablehlo_names(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


OWN_KERNELS = stablehlo_names("case custom_call dynamic_update_slice if scatter while")
_BRANCHES = stablehlo_names("case if")
PRODUCTS = stablehlo_names("convolution dot_general")


def may_fuse(target: Any, value: Any) -> bool:
    """Whether one kernel could read `target` and compute `value`. None holds two products."""
    pending, seen = [(source, False) for source in _may_simplify_to(target)], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        found, has_product = item
        if found == value:
            return True
        for use in found.uses:
            user = use.owner.operation
            is_product = user.name in PRODUCTS
            if fence.MARK in user.attributes:
                pending += [(user.results[use.operand_number], has_product)]
            elif user.name in ("stablehlo.while", "stablehlo.return"):
                pending += [(x, has_product) for x in _handed_to(user, use.operand_number)]
            elif user.name not in OWN_KERNELS and not (is_product and has_product):
                pending += [(result, has_product or is_product) for result in user.results]
    return False


def _may_simplify_to(value: Any) -> set[Any]:
    """`value`, and the earlier ones that IREE could find to be the same, as `x` is to `x * 1`."""
    size, pending, found = math.prod(value.type.shape), [value], set()
    while pending:
        if (value := pending.pop()) not in found and math.prod(value.type.shape) == size:
            found.add(value)
            pending += _sources(value)
    return found


def _sources(value: Any) -> list[Any]:
    is_argument = isinstance(value.owner, ir.Block)
    maker = value.owner.owner if is_argument else value.owner
    name = maker.operation.name
    place = ir.BlockArgument(value).arg_number if is_argument else ir.OpResult(value).result_number
    if name == "stablehlo.while":
        return [maker.operands[place], end_of(maker.regions[1]).operands[place]]
    if name in _BRANCHES:
        return [end_of(region).operands[place] for region in maker.regions]
    if name == "stablehlo.dynamic_update_slice":
        return [maker.operands[1]]
    return [] if is_argument or name in OWN_KERNELS else list(maker.operands)


def _handed_to(user: Any, place: int) -> list[Any]:
    """What an operand of a loop, or of a region's end, goes on as."""
    owner = user.parent if user.name == "stablehlo.return" else user
    if owner.name == "stablehlo.while":
        return [owner.results[place], owner.regions[1].blocks[0].arguments[place]]
    return [owner.results[place]] if owner.name in _BRANCHES else []


def end_of(region: Any) -> Any:
    return list(region.blocks[0].operations)[-1]
