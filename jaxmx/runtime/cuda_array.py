"""A result that stays on the GPU until it is read."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmx.jax_private import array_types, host_arrays
from jaxmx.runtime.interface import Slot, deleted_error

_BINARY = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_REFLECTED = " ".join(f"r{name}" for name in _BINARY.split())
_OTHERS = "neg pos abs invert lt le gt ge eq ne getitem iter"
_CONVERSIONS = "bool int float complex index round format str"


class CudaArray:
    """A function under `jaxmx.jit` takes it as it is. Any other use copies it to the host, once,
    and then it acts as that jax.Array."""

    # NumPy's operators defer to ours, as they do to a jax.Array's.
    __array_priority__ = 100

    def __init__(self, view: Any, slot: Slot, read: Callable[[Any, Slot], jax.Array]) -> None:
        self._view, self._slot, self._read = view, slot, read
        self._on_host: jax.Array | None = None
        self.aval, self.shape, self.dtype, self.nbytes = (
            slot.aval,
            slot.shape,
            slot.dtype,
            slot.nbytes,
        )
        self.ndim, self.size, self.weak_type = len(slot.shape), slot.aval.size, slot.aval.weak_type

    def _buffer_view(self) -> Any:
        if self._view is None:
            raise deleted_error(self._slot)
        return self._view

    def __jax_array__(self) -> jax.Array:
        view = self._buffer_view()
        if self._on_host is None:
            self._on_host = self._read(view, self._slot)
        return self._on_host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        # Code that only asks where an array is must not cause a copy.
        if name.startswith(("_", "sharding", "copy_to_host")) or not hasattr(
            host_arrays.ConcreteArray, name
        ):
            raise AttributeError(f"a CudaArray has no attribute {name!r}")
        return getattr(self.__jax_array__(), name)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __reduce__(self) -> Any:
        return self.__jax_array__().__reduce__()

    def __repr__(self) -> str:
        return f"CudaArray({self.aval.str_short()}{', deleted' * self.is_deleted()})"

    def block_until_ready(self) -> "CudaArray":
        """A call returns only once the GPU has finished."""
        return self

    def delete(self) -> None:
        self._view = self._on_host = None

    def is_deleted(self) -> bool:
        return self._view is None


def _on_host(name: str) -> Callable[..., Any]:
    def method(self: CudaArray, *others: Any) -> Any:
        arrays = [x.__jax_array__() if isinstance(x, CudaArray) else x for x in others]
        return getattr(self.__jax_array__(), name)(*arrays)

    return method


for _name in f"{_BINARY} {_REFLECTED} {_OTHERS} {_CONVERSIONS}".split():
    setattr(CudaArray, f"__{_name}__", _on_host(f"__{_name}__"))
array_types.accept_as_array(CudaArray)
