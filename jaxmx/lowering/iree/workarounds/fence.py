"""Keeping a read of an array out of the kernel that updates that array in place.

IREE would fuse the two, and the read would see half-written values. A barrier prevents that, but
also splits the work into two submissions. So a fence only marks the place, and
`passes/fusion.py` makes it a barrier where such a read is possible.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

MARK = "jaxmx.fence"


def fence(value: jax.Array, target: jax.Array) -> jax.Array:
    """`value`, finished before `target` is updated with it."""
    return _fence_p.bind(value, target)


def _lower(context: Any, value: Any, target: Any) -> list[Any]:
    barrier = mlir.ir.Operation.create(
        "stablehlo.optimization_barrier",
        results=[value.type, target.type],
        operands=[value, target],
        attributes={MARK: mlir.ir.StringAttr.get("update")},
    )
    return [barrier.results[0]]


_fence_p = Primitive("fence")
_fence_p.def_abstract_eval(lambda value, target: value)
mlir.register_lowering(_fence_p, _lower)
