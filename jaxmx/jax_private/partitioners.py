"""Telling XLA how to share a custom call among devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.interpreters.mlir import ShardingContext

as_typed = mlir.lower_with_sharding_in_types  # constrains a result on Explicit mesh axes


class Placed(NamedTuple):
    """An array as a whole, and the sharding that XLA has for it so far."""

    type: jax.ShapeDtypeStruct
    sharding: Any

    def parts(self) -> list[np.ndarray | None]:
        """For each axis, the number of each device's part, or None if the axis is not split."""
        if not self.sharding.is_tiled():
            return [None] * self.type.ndim
        counts = self.sharding.tile_assignment_dimensions()
        numbers = np.unravel_index(np.argsort(self.sharding.tile_assignment_devices()), counts)
        return [numbers[axis] if counts[axis] > 1 else None for axis in range(self.type.ndim)]


class Partitioned(NamedTuple):
    """One device's code, and each array's devices, by their part of each axis and then by copy."""

    code: bytes
    operands: list[np.ndarray]
    results: list[np.ndarray]


def register(name: str, partition: Callable[..., Partitioned]) -> None:
    """`partition` takes the call's configuration, its `Placed` operands and its results."""

    def ask(shapes: Any, shardings: Any, shape: Any, sharding: Any, text: bytes) -> Any:
        result_shapes = shape.tuple_shapes() if shape.is_tuple() else [shape]
        result_shardings = sharding.tuple_elements() or [sharding] * len(result_shapes)
        operands = tuple(map(_placed, shapes, shardings))
        answer = partition(text, operands, tuple(map(_placed, result_shapes, result_shardings)))
        results = list(map(_as_sharding, answer.results))
        joined = (
            xla_client.HloSharding.tuple_sharding(shape, results)
            if shape.is_tuple()
            else results[0]
        )
        return answer.code, list(map(_as_sharding, answer.operands)), joined

    # Only GSPMD, which Shardy has replaced as the default, asks for these two.
    def from_users(sharding: Any, shape: Any, text: bytes) -> Any:
        return sharding

    def from_operands(shapes: Any, shardings: Any, shape: Any, text: bytes) -> Any:
        return ask(shapes, shardings, shape, xla_client.HloSharding.replicate(), text)[2]

    xla_client.register_custom_call_partitioner(name, from_users, ask, from_operands)


def _placed(shape: Any, sharding: Any) -> Placed:
    known = sharding or xla_client.HloSharding.replicate()
    return Placed(jax.ShapeDtypeStruct(shape.dimensions(), shape.numpy_dtype()), known)


def _as_sharding(devices: np.ndarray) -> Any:
    if devices.size == devices.shape[-1]:
        return xla_client.HloSharding.replicate()
    copies = [xla_client.OpSharding.Type.REPLICATED]
    return xla_client.HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(devices), copies
    )


def lower_for_one_device(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        module = mlir.build_mlir_module_helper(
            jax.make_jaxpr(function)(*arguments),
            name="share",
            platforms=["cpu"],
            backend=None,
            axis_context=ShardingContext(1),
        )
    return mlir.module_to_bytecode(module)
