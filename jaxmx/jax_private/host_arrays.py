"""JAX's arrays, and the memory behind them."""

from typing import Any

import jax
from jax._src import array
from jax._src.lib import _jax, xla_client

from jaxmx.jax_private.versions import single_device_sharding

ConcreteArray = array.ArrayImpl

_SHARE = _jax.HostBufferSemantics.ZERO_COPY
_COPY_NOW = _jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL


class HostArrayWrapper:
    """Makes a jax.Array around aligned NumPy memory, ten times faster than the public ways."""

    def __init__(self) -> None:
        self._devices = jax.local_devices(backend="cpu")[:1]
        self.sharding = single_device_sharding(self._devices[0])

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
