"""The GPU as a device: a jax.Array goes up once, and results stay there until they are read."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import iree.runtime as rt
import jax
import numpy as np

from jaxmx.errors import DeviceError, DeviceMemoryError
from jaxmx.jax_private import host_arrays
from jaxmx.runtime.cpu import aligned_copy
from jaxmx.runtime.cuda_array import CudaArray
from jaxmx.runtime.cuda_cards import Card, Context, NoGpuError, choose_card
from jaxmx.runtime.interface import Slot, deleted_error
from jaxmx.runtime.sharded import refuse_sharded

# Pinning host memory is slow, so reads up to this size share one buffer.
STAGING_BYTES = 1 << 20

_ON_DEVICE = int(rt.MemoryType.DEVICE_LOCAL)
_PINNED = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE | rt.MemoryType.HOST_CACHED)
# IREE's own buffers lack this bit. It marks one that holds a single array, and so may be donated.
_OURS = int(rt.BufferUsage.SHARING_REPLICATE)
_USAGE = int(rt.BufferUsage.DEFAULT) | _OURS


class CudaDevice:
    def __init__(self, card: Card) -> None:
        self.card = card
        self._context = Context(card)
        with self._using("open the GPU"):
            self._hal = rt.get_device(f"cuda://{card.index}")
            self._staging = self._pinned(STAGING_BYTES)
        self._staging_lock = threading.Lock()
        # By id: each jax.Array that has a copy here, for as long as it lives.
        self._residents: dict[int, tuple[weakref.ref[Any], rt.HalBufferView]] = {}
        self._wrap = host_arrays.HostArrayWrapper()

    def hal(self, work: float) -> rt.HalDevice:
        self._context.make_current()
        return self._hal

    def push(self, inputs: rt.VmVariantList, values: list[Any], slots: list[Slot]) -> Any:
        self._context.make_current()
        for value, slot in zip(values, slots, strict=True):
            inputs.push_ref(self._view_of(value, slot).ref)

    def take(self, value: Any, slot: Slot) -> CudaArray:
        # A jax.Array that was read from a result shares that result's buffer.
        may_be_shared = id(value) in self._residents
        view = self._view_of(value, slot)
        if may_be_shared or not view.get_buffer().allowed_usage() & _OURS:
            view = self._duplicate(view, slot)
        self._residents.pop(id(value._on_host if isinstance(value, CudaArray) else value), None)
        if isinstance(value, CudaArray | jax.Array):
            value.delete()
        return CudaArray(view, slot, self._download)

    def result(self, view: rt.HalBufferView, slot: Slot, *, copy: bool) -> CudaArray:
        # A result in a buffer of ours is a view of an argument, which may be donated later.
        if copy or view.get_buffer().allowed_usage() & _OURS:
            view = self._duplicate(view, slot)
        return CudaArray(view, slot, self._download)

    def overwritten(self, storage: CudaArray, slot: Slot) -> CudaArray:
        return CudaArray(storage._buffer_view(), slot, self._download)

    def _view_of(self, value: Any, slot: Slot) -> rt.HalBufferView:
        if isinstance(value, CudaArray):
            return value._buffer_view()
        if not isinstance(value, jax.Array):
            return self._upload(value, slot)  # NumPy memory can change, so it goes up each time
        if value.is_deleted():
            self._residents.pop(id(value), None)
            raise deleted_error(slot)
        if id(value) not in self._residents:
            refuse_sharded(value)
            self._admit(value, self._upload(value, slot))
        return self._residents[id(value)][1]

    def _admit(self, array: jax.Array, view: rt.HalBufferView) -> None:
        key, residents = id(array), self._residents
        residents[key] = (weakref.ref(array, lambda _: residents.pop(key, None)), view)

    def _upload(self, value: Any, slot: Slot) -> rt.HalBufferView:
        data = np.ascontiguousarray(value, slot.dtype).reshape(-1).view(np.uint8)
        with self._using(f"hold an argument of {slot.nbytes:,} bytes"):
            buffer = self._hal.allocator.allocate_buffer_copy(
                _ON_DEVICE, _USAGE, self._hal, data if slot.nbytes else bytes(1)
            )
        return rt.HalBufferView(buffer, slot.shape, slot.element_type)

    def _duplicate(self, view: rt.HalBufferView, slot: Slot) -> rt.HalBufferView:
        source = view.get_buffer()
        with self._using(f"hold an array of {slot.nbytes:,} bytes"):
            buffer = self._hal.allocator.allocate_buffer(_ON_DEVICE, _USAGE, source.byte_length())
            self._copy(source, buffer)
        return rt.HalBufferView(buffer, slot.shape, slot.element_type)

    def _download(self, view: rt.HalBufferView, slot: Slot) -> jax.Array:
        source = view.get_buffer()
        with self._using("read a result"), self._staging_lock:
            size = source.byte_length()
            staging = self._staging if size <= STAGING_BYTES else self._pinned(size)
            self._copy(source, staging)
            data = staging.map().asarray((slot.nbytes,), np.dtype(np.uint8))
            values = aligned_copy(data.view(slot.dtype).reshape(slot.shape), slot)
        array = self._wrap(slot.aval, values)
        self._admit(array, view)
        return array

    def _pinned(self, size: int) -> rt.HalBuffer:
        usage = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)
        return self._hal.allocator.allocate_buffer(_PINNED, usage, size)

    def _copy(self, source: rt.HalBuffer, target: rt.HalBuffer) -> None:
        if source.byte_length():
            done = self._hal.create_semaphore(0)
            self._hal.queue_copy(source, target, [], [(done, 1)])
            done.wait(1)

    @contextlib.contextmanager
    def _using(self, purpose: str) -> Iterator[None]:
        self._context.make_current()
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if "OUT_OF_MEMORY" in str(error):
                raise DeviceMemoryError(
                    f"{self.card} has too little free memory to {purpose}; "
                    "use a smaller format or batch, or delete other arrays"
                ) from error
            reason = str(error).strip().splitlines()[0]
            raise DeviceError(f"IREE could not {purpose}: {reason[:400]}") from error


@functools.cache
def get_device() -> CudaDevice | DeviceError:
    """The GPU in use, or why there is none. The driver is asked only once."""
    try:
        return CudaDevice(choose_card())
    except DeviceMemoryError:
        raise
    except DeviceError as error:
        return error


def best_target() -> str | None:
    """What `auto` means on the GPU, if there is one that jaxmx can use."""
    device = get_device()
    if isinstance(device, CudaDevice):
        return device.card.targets[-1]
    if not isinstance(device, NoGpuError):
        warnings.warn(f"jaxmx runs on the CPU: {device}", RuntimeWarning, stacklevel=1)
    return None


def cuda_device(target: str) -> CudaDevice:
    """The GPU, which must be able to run modules for `target`."""
    device = get_device()
    if isinstance(device, DeviceError):
        raise DeviceError(f"cannot run a module for {target}: {device}; target='cpu' runs here")
    if target not in device.card.targets:
        raise DeviceError(
            f"cannot run a module for {target} on {device.card}; "
            f"compile it for {device.card.targets[-1]}"
        )
    return device
