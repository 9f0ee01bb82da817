"""Workarounds that look at several operations, and so at MLIR. This loads IREE's compiler."""

import math
import re
from typing import Any

from iree.compiler import ir, passmanager

from jaxmx.lowering.iree.operations import create, end_of, find, maker
from jaxmx.lowering.iree.workarounds import fence


def _names(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


OWN_KERNELS = _names("case custom_call dynamic_update_slice if scatter while")
_PRODUCTS = _names("convolution dot_general")
_MATERIALIZED = OWN_KERNELS | _PRODUCTS | _names("concatenate optimization_barrier pad reduce")
_SLICES = _names("dynamic_slice slice")
_MOVES = _names("broadcast_in_dim convert reshape transpose")


def repair(module: Any) -> None:
    # IREE corrupts a module in which its own, later CSE leaves a reshape with a single use.
    passmanager.PassManager.parse("builtin.module(inline,cse)").run(module.operation)
    for barrier in find(module, "stablehlo.optimization_barrier"):
        if fence.MARK in barrier.attributes:
            _settle_fence(barrier)
    for convert in find(module, "stablehlo.convert"):
        if _widens_unsigned(convert) and _reaches(convert.result, _PRODUCTS):
            _hide_convert(convert)
    for product in [found for name in sorted(_PRODUCTS) for found in find(module, name)]:
        if _widens_unlike_types(product) or _widens_grouped_kernel(product):
            _hide_type(product)
    for negate in find(module, "stablehlo.negate"):
        is_float = isinstance(negate.result.type.element_type, ir.FloatType)
        if is_float and _reaches(negate.result, _names("reduce")):
            _multiply_instead(negate)
    _start_pools_apart(module)
    known: dict[Any, bool] = {}
    for gather in find(module, "stablehlo.gather") + find(module, "stablehlo.reverse"):
        # Fused with such a slice, a vectorized gather reads it as if it had no gaps.
        if _has_gaps(gather.operands[0], known):
            gather.operands[0] = behind_barrier(gather.operands[0], gather)


def separate(module: Any) -> None:
    """For a second try: IREE's scheduler can tie itself in a knot around a slice, CUDA cannot fuse
    every producer into a scatter, and a loop that loses part of its state can crash IREE."""
    for loop in find(module, "stablehlo.while"):
        _keep_whole_state(loop)
    for scatter in find(module, "stablehlo.scatter"):
        for place, operand in enumerate(scatter.operands):
            scatter.operands[place] = behind_barrier(operand, scatter)
    for name in sorted(_SLICES):
        for operation in find(module, name):
            for use in list(operation.result.uses):
                user = use.owner.operation
                user.operands[use.operand_number] = behind_barrier(operation.result, user)


def behind_barrier(value: Any, user: Any) -> Any:
    with ir.InsertionPoint(user), user.location:
        return create("stablehlo.optimization_barrier", value.type, value)


def _start_pools_apart(module: Any) -> None:
    """IREE gives pools of one size the same array of initial values, and each then updates it."""
    seen = set()
    for pool in find(module, "stablehlo.reduce_window"):
        for place, result in enumerate(pool.results, len(pool.results)):
            kind = (math.prod(result.type.shape), str(result.type.element_type).lstrip("u"))
            if kind in seen:
                pool.operands[place] = _hide_scalar(pool.operands[place], pool)
            seen.add(kind)


def _hide_scalar(value: Any, user: Any) -> Any:
    """A constant is hidden on the host where it can be, since a barrier waits for the device."""
    while maker(value) == "stablehlo.broadcast_in_dim":
        value = value.owner.operands[0]
    element = value.type.element_type
    if maker(value) != "stablehlo.constant" or not re.fullmatch(r"(b?f|i)\d+", str(element)):
        return behind_barrier(value, user)
    with ir.InsertionPoint.at_block_begin(user.block), user.location:
        number = value.owner.attributes["value"].get_splat_value()
        constant = create("arith.constant", element, value=number)
        hidden = create("util.optimization_barrier", element, constant)
        return create("tensor.from_elements", value.type, hidden)


def _keep_whole_state(loop: Any) -> None:
    """IREE drops a result that is unused, or that is the same value as another."""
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
    # StableHLO's own barrier would be removed as unused. IREE's takes no unsigned type.
    signless = ir.Type.parse(re.sub(r"ui(\d+>)", r"i\1", str(value.type)))
    with ir.InsertionPoint.at_block_terminator(block):
        if signless != value.type:
            value = create("stablehlo.bitcast_convert", signless, value)
        create("util.optimization_barrier", signless, value)


def _settle_fence(barrier: Any) -> None:
    """Reduce a fence to a barrier on its value, or to nothing."""
    value, target = barrier.operands
    if _may_fuse(target, value):
        value = behind_barrier(value, barrier)
    barrier.results[0].replace_all_uses_with(value)
    barrier.erase()


def _may_fuse(target: Any, value: Any) -> bool:
    """Whether one kernel could read `target` and compute `value`. None holds two products."""
    while maker(target) == "stablehlo.reshape":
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
            elif user.name not in OWN_KERNELS and not (is_product and has_product):
                pending += [(result, has_product or is_product) for result in user.results]
    return False


def _has_gaps(value: Any, known: dict[Any, bool]) -> bool:
    """Whether the kernel that reads `value` could be reading a slice that is not contiguous."""
    pending, visited = [value], set()
    while pending:
        if (found := pending.pop()) in visited or known.get(found) is False:
            continue
        visited.add(found)
        name = maker(found)
        if name in _SLICES:
            whole, part = found.owner.operands[0].type.shape, found.type.shape
            first = next((axis for axis, size in enumerate(part) if size > 1), len(part))
            if whole[first + 1 :] != part[first + 1 :]:
                return True
        if name and name not in _MATERIALIZED:
            pending += list(found.owner.operands)[: 1 if name in _SLICES else None]
    known |= dict.fromkeys(visited, False)
    return False


def _widens_unsigned(convert: Any) -> bool:
    source, result = convert.operands[0].type.element_type, convert.result.type.element_type
    is_signed = re.fullmatch(r"(b?f|i)\d+", str(result))
    return (
        bool(re.fullmatch(r"ui\d+|i1", str(source)) and is_signed) and result.width > source.width
    )


def _reaches(value: Any, names: frozenset[str]) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(x.name in names or (x.name in _MOVES and _reaches(x.result, names)) for x in users)


def _hide_convert(convert: Any) -> None:
    """IREE folds the cast into the product, and there extends the sign. `abs` keeps it out."""
    with ir.InsertionPoint(convert), convert.location:
        copy = convert.clone().result
        size = ir.Operation.create("stablehlo.abs", [copy.type], [copy])
    convert.result.replace_all_uses_with(size.result)
    convert.erase()


def _widens_unlike_types(product: Any) -> bool:
    """Whether its operands are floats that were cast from two narrower types of one width."""
    kind = product.operands[0].type.element_type
    width = kind.width if isinstance(kind, ir.FloatType) else 0
    a, b = map(_types_on_the_way, product.operands)
    return any(x != y and x.width == y.width < width for x in a for y in b)


def _widens_grouped_kernel(product: Any) -> bool:
    """IREE takes a depthwise convolution's kernel to be of its result's type."""
    if product.name != "stablehlo.convolution":
        return False
    groups = (product.attributes[f"{axis}_group_count"].value for axis in ("feature", "batch"))
    kernel = product.operands[1]
    return max(groups) > 1 and bool(_types_on_the_way(kernel) - {kernel.type.element_type})


def _types_on_the_way(value: Any) -> set[Any]:
    types = set()
    while maker(value) in _MOVES:
        value = value.owner.operands[0]
        types.add(value.type.element_type)
    return {kind for kind in types if isinstance(kind, ir.FloatType | ir.IntegerType)}


def _hide_type(product: Any) -> None:
    """IREE folds casts into the product. max(x, -|x|) is x, and keeps the second one out."""
    x = product.operands[1]
    with ir.InsertionPoint(product), product.location:
        lower = create("stablehlo.negate", x.type, create("stablehlo.abs", x.type, x))
        product.operands[1] = create("stablehlo.maximum", x.type, x, lower)


def _multiply_instead(negate: Any) -> None:
    """A sum of negated values would become a subtraction, which CUDA's reductions cannot tile."""
    kind = negate.result.type
    with ir.InsertionPoint(negate), negate.location:
        value = ir.DenseElementsAttr.get_splat(kind, ir.FloatAttr.get(kind.element_type, -1.0))
        factor = ir.Operation.create("stablehlo.constant", [kind], attributes={"value": value})
        product = ir.Operation.create(
            "stablehlo.multiply", [kind], [*negate.operands, factor.result]
        )
    negate.result.replace_all_uses_with(product.result)
    negate.erase()
