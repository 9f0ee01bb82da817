"""On one device, where an array lives means nothing, and IREE cannot parse JAX's word for it."""

from typing import Any

from jaxmx.lowering.workarounds.rules import Operation, workaround


@workaround("sharding_constraint", "reshard", "layout_constraint", "device_put")
def _identity(op: Operation, *operands: Any) -> Any:
    return operands if op.primitive.multiple_results else operands[0]
