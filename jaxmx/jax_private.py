"""Every use of JAX's private API."""

from typing import Any

import jax
from jax._src import array, config, core
from jax._src.lib import _jax, xla_client


def vary_alike(*values: Any) -> list[Any]:
    """Under `shard_map`, mark all values as varying over the same mesh axes."""
    return list(core.auto_insert_reshard(*values))


ConcreteArray = array.ArrayImpl
is_outside_transformations = core.trace_state_clean
# The settings that tracing depends on, such as jax_enable_x64.
trace_context = config.trace_context

_SHARE = _jax.HostBufferSemantics.ZERO_COPY
_COPY_NOW = _jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL


class HostArrayWrapper:
    """Makes a jax.Array around aligned NumPy memory, ten times faster than the public ways."""

    def __init__(self) -> None:
        self._devices = jax.local_devices(backend="cpu")[:1]
        make = getattr(jax.sharding, "make_single_device_sharding", None)  # newer JAX
        self.sharding = (make or jax.sharding.SingleDeviceSharding)(self._devices[0])

    def __call__(self, aval: Any, values: Any) -> jax.Array:
        # After the devices: committed, force_copy, host_buffer_semantics and enable_x64.
        return xla_client.batched_device_put(
            aval, self.sharding, [values], self._devices, False, False, _SHARE, True
        )

    def copy(self, aval: Any, values: Any) -> jax.Array:
        """The same for any NumPy memory, which is free again on return."""
        return xla_client.batched_device_put(
            aval, self.sharding, [values], self._devices, False, True, _COPY_NOW, True
        )


def is_row_major(array: Any) -> bool:
    """Whether an array has the usual layout in memory. `array.format` is several times slower."""
    if len(array.aval.shape) < 2:
        return True
    order = array._pjrt_layout._xla_layout().minor_to_major()
    return order == tuple(range(len(order) - 1, -1, -1))


def release_host_arrays() -> None:
    """Drop the references to NumPy memory that deleted arrays held. XLA defers this."""
    _jax.collect_garbage()


def accept_as_array(kind: type) -> None:
    """Let JAX take a type with `aval` and `__jax_array__` wherever it takes an array."""
    from jax._src import dtypes
    from jax._src.interpreters import pxla

    def place(values: Any, *placement: Any) -> Any:
        arrays = [value.__jax_array__() for value in values]
        return pxla.shard_arg_handlers[ConcreteArray](arrays, *placement)

    core.pytype_aval_mappings[kind] = lambda value: value.aval
    dtypes.register_canonicalize_value_handler(kind, lambda value: value.__jax_array__())
    pxla.shard_arg_handlers[kind] = place


def lowered_primitives() -> dict[Any, bool]:
    """Every primitive that lowers for the CPU, and whether the CPU has its own rule for it."""
    from jax._src.interpreters import mlir

    special = mlir._platform_specific_lowerings["cpu"]
    return {primitive: primitive in special for primitive in (*mlir._lowerings, *special)}


def generic_lowering(primitive: Any) -> Any:
    """JAX's rule for platforms that have none of their own, or else the CPU's."""
    from jax._src.interpreters import mlir

    special = mlir._platform_specific_lowerings["cpu"]
    return (mlir._lowerings.get(primitive) or special[primitive]).rule


def lower_with_rules(traced: Any, rules: dict[Any, Any]) -> Any:
    """Lower for the CPU, with these rules in place of the registered ones."""
    from jax._src.interpreters import mlir

    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules.items()))  # type: ignore[arg-type]
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)


def bind_cpu_collectives(address: str) -> None:
    """Have `jax.distributed`'s CPU collectives listen on `address`, and not on the host's name."""
    from jax._src import distributed, xla_bridge

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
