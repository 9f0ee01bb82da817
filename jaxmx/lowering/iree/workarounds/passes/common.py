"""What several passes know about StableHLO's operations."""

from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.operations import create, find


def stablehlo(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


# IREE does not fuse across these.
OWN_KERNELS = stablehlo("case custom_call dynamic_update_slice if scatter while")
PRODUCTS = stablehlo("convolution dot_general")
SLICES = stablehlo("dynamic_slice slice")


def find_all(module: Any, names: frozenset[str]) -> list[Any]:
    return [operation for name in sorted(names) for operation in find(module, name)]


def behind_barrier(value: Any, user: Any) -> Any:
    """`value`, written to memory before `user`, so that the two cannot fuse."""
    with ir.InsertionPoint(user), user.location:
        return create("stablehlo.optimization_barrier", value.type, value)
