"""What several passes know about StableHLO's operations."""

import math
import re
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.operations import create, find, maker


def stablehlo(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


UPDATES = ("stablehlo.scatter", "stablehlo.dynamic_update_slice")
CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
# IREE does not fuse across these.
OWN_KERNELS = stablehlo("case custom_call dynamic_update_slice if scatter while")
PRODUCTS = stablehlo("convolution dot_general")
SLICES = stablehlo("dynamic_slice slice")


def find_all(module: Any, names: frozenset[str]) -> list[Any]:
    return [operation for name in sorted(names) for operation in find(module, name)]


def byte_count(value: Any) -> float:
    element = str(value.type.element_type)
    bits = int(re.findall(r"\d+", element)[0]) * (2 if element.startswith("complex") else 1)
    return math.prod(value.type.shape) * max(bits, 8) / 8


def before_reshapes(value: Any) -> Any:
    while maker(value) == "stablehlo.reshape":
        value = value.owner.operands[0]
    return value


def bitcast(value: Any, kind: Any) -> Any:
    return value if value.type == kind else create("stablehlo.bitcast_convert", kind, value)


def signless(value: Any) -> Any:
    """The same bits, for IREE's own barrier, which takes no unsigned type."""
    return bitcast(value, ir.Type.parse(re.sub(r"ui(\d+>)", r"i\1", str(value.type))))


def behind_barrier(value: Any, user: Any) -> Any:
    """`value`, written to memory before `user`, so that the two cannot fuse."""
    with ir.InsertionPoint(user), user.location:
        return create("stablehlo.optimization_barrier", value.type, value)


def is_partial_update(value: Any) -> bool:
    """Whether an update made it. One that covers the whole array simplifies to the new values."""
    if maker(value) == "stablehlo.dynamic_update_slice":
        return bool(value.owner.operands[1].type != value.type)
    return maker(value) in UPDATES


def copy(value: Any) -> Any:
    """A copy that IREE neither removes nor moves out of a loop: a select on a hidden `true`.

    It fuses with an elementwise operation that makes `value`, and then costs nothing.
    """
    bit, kind = ir.IntegerType.get_signless(1), value.type
    true = create("arith.constant", bit, value=ir.IntegerAttr.get(bit, 1))
    hidden = create("util.optimization_barrier", bit, true)
    condition = create("tensor.from_elements", ir.RankedTensorType.get([], bit), hidden)
    is_integer = isinstance(kind.element_type, ir.IntegerType)
    other = create("stablehlo.not" if is_integer else "stablehlo.negate", kind, value)
    return create("stablehlo.select", kind, condition, value, other)


def is_count(old: Any, new: Any) -> bool:
    """IREE keeps a loop's count on the host, if it sees a constant added to it."""
    if maker(new) != "stablehlo.add":
        return False
    return new.owner.operands[0] == old and maker(new.owner.operands[1]) == "stablehlo.constant"
