"""Writing casts and negations so that IREE does not fold them into a product or a sum."""

import re
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.operations import create, find, maker
from jaxmx.lowering.iree.workarounds.passes.common import PRODUCTS, find_all, stablehlo
from jaxmx.lowering.iree.workarounds.registry import workaround_pass

# IREE's folds look through these.
_MOVES = stablehlo("broadcast_in_dim convert reshape transpose")


@workaround_pass()
def hide_unsigned_casts(module: Any) -> None:
    """IREE folds a widening cast into the product that reads it, and there treats an unsigned
    operand as signed. An `abs` in between changes no value, and prevents the fold."""
    for convert in find(module, "stablehlo.convert"):
        if _widens_unsigned(convert) and _reaches(convert.result, PRODUCTS):
            with ir.InsertionPoint(convert), convert.location:
                size = create("stablehlo.abs", convert.result.type, convert.clone().result)
            convert.result.replace_all_uses_with(size)
            convert.erase()


@workaround_pass()
def hide_unlike_casts(module: Any) -> None:
    """With both casts folded in, a product's operands could be bf16 and f16, which CUDA cannot
    compile."""
    for product in filter(_widens_unlike_types, find_all(module, PRODUCTS)):
        _hide_second_cast(product)


@workaround_pass()
def hide_depthwise_casts(module: Any) -> None:
    """IREE takes a depthwise convolution's kernel to be of its result's type, even after it has
    folded in the cast that made it so."""
    for product in filter(_widens_grouped_kernel, find(module, "stablehlo.convolution")):
        _hide_second_cast(product)


@workaround_pass()
def multiply_to_negate(module: Any) -> None:
    """IREE turns a sum of negated values into a subtraction, which CUDA's reductions cannot tile.
    It leaves a sum of x * -1 alone."""
    for negate in find(module, "stablehlo.negate"):
        kind = negate.result.type
        is_float = isinstance(kind.element_type, ir.FloatType)
        if is_float and _reaches(negate.result, stablehlo("reduce")):
            with ir.InsertionPoint(negate), negate.location:
                minus_one = ir.FloatAttr.get(kind.element_type, -1.0)
                splat = ir.DenseElementsAttr.get_splat(kind, minus_one)
                factor = create("stablehlo.constant", kind, value=splat)
                product = create("stablehlo.multiply", kind, negate.operands[0], factor)
            negate.result.replace_all_uses_with(product)
            negate.erase()


def _reaches(value: Any, names: frozenset[str]) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(x.name in names or (x.name in _MOVES and _reaches(x.result, names)) for x in users)


def _widens_unsigned(convert: Any) -> bool:
    source, result = convert.operands[0].type.element_type, convert.result.type.element_type
    is_signed = re.fullmatch(r"(b?f|i)\d+", str(result))
    return (
        bool(re.fullmatch(r"ui\d+|i1", str(source)) and is_signed) and result.width > source.width
    )


def _widens_unlike_types(product: Any) -> bool:
    """Whether its operands are floats that were cast from two narrower types of one width."""
    kind = product.operands[0].type.element_type
    width = kind.width if isinstance(kind, ir.FloatType) else 0
    a, b = map(_types_on_the_way, product.operands)
    return any(x != y and x.width == y.width < width for x in a for y in b)


def _widens_grouped_kernel(product: Any) -> bool:
    groups = (product.attributes[f"{axis}_group_count"].value for axis in ("feature", "batch"))
    kernel = product.operands[1]
    return max(groups) > 1 and bool(_types_on_the_way(kernel) - {kernel.type.element_type})


def _types_on_the_way(value: Any) -> set[Any]:
    types = set()
    while maker(value) in _MOVES:
        value = value.owner.operands[0]
        types.add(value.type.element_type)
    return {kind for kind in types if isinstance(kind, ir.FloatType | ir.IntegerType)}


def _hide_second_cast(product: Any) -> None:
    """max(x, -|x|) is x, and IREE cannot fold a cast through it."""
    x = product.operands[1]
    with ir.InsertionPoint(product), product.location:
        lower = create("stablehlo.negate", x.type, create("stablehlo.abs", x.type, x))
        product.operands[1] = create("stablehlo.maximum", x.type, x, lower)
