"""The CPU as a device: JAX and IREE share memory, so nothing is copied."""

import ctypes
import functools
import math
import os
import weakref
from pathlib import Path
from typing import Any

import iree.runtime as rt
import jax
import numpy as np

from jaxmx import jax_private
from jaxmx.errors import JaxmxValueError
from jaxmx.runtime.device import Slot, abandon, deleted_error
from jaxmx.runtime.sharded import refuse_sharded

ALIGNMENT = 64  # IREE assumes it of every argument
# Below this many element operations, waking a thread takes longer than the work.
LEAST_THREADED_WORK = 300_000
# How long an idle worker waits for the next dispatch before it sleeps.
SPIN_MICROSECONDS = 50

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
# IREE's own buffers lack this bit, which marks a result that is a view of memory that we lent.
_LENT = int(rt.BufferUsage.SHARING_REPLICATE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING) | _LENT


def thread_count() -> int:
    """JAXMX_NUM_THREADS, or else the cores that this process may use."""
    if text := os.environ.get("JAXMX_NUM_THREADS"):
        if not text.strip().isdecimal() or int(text) < 1:
            raise JaxmxValueError(f"JAXMX_NUM_THREADS must be a positive integer, not {text!r}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_cores() or 64, 64)


def _container_cores() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or no quota
        return None


def _start_threads() -> rt.HalDevice:
    rt.flags.parse_flags(
        f"--task_topology_group_count={thread_count()}",
        f"--task_worker_spin_us={SPIN_MICROSECONDS}",
    )
    # IREE's cache of drivers would hand a forked child its parent's threads.
    driver = rt._binding.create_hal_driver("local-task")
    device = driver.create_default_device()
    abandon((driver, device))
    return device


def aligned_copy(value: Any, slot: Slot) -> np.ndarray:
    raw = np.empty(slot.nbytes + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT  # type: ignore[arg-type]
    copy = np.ndarray(slot.shape, slot.dtype, raw, start)
    copy[...] = value
    return copy


class _Resident(weakref.ref):
    """IREE's view of one jax.Array, for as long as that lives."""

    __slots__ = ("dtype", "key", "owner", "ref", "storage")
    dtype: np.dtype
    key: int
    ref: rt.VmRef
    owner: Any
    storage: Any  # for memory that a donation may overwrite: it, and a weak view that XLA holds


class CpuDevice:
    def __init__(self) -> None:
        self._serial = rt.get_device("local-sync")
        self._allocator = self._serial.allocator
        self._residents: dict[int, _Resident] = {}
        self._wrap = jax_private.HostArrayWrapper()
        self._threaded: dict[int, rt.HalDevice] = {}  # by process: threads do not survive a fork

    def hal(self, work: float) -> rt.HalDevice:
        if work < LEAST_THREADED_WORK or thread_count() == 1:
            return self._serial
        if os.getpid() not in self._threaded:
            self._threaded.setdefault(os.getpid(), _start_threads())
        return self._threaded[os.getpid()]

    def push(self, inputs: rt.VmVariantList, values: list[Any], slots: list[Slot]) -> Any:
        push, find, temporaries = inputs.push_ref, self._residents.get, []
        for value, slot in zip(values, slots, strict=True):
            if (resident := find(id(value))) is not None and resident.dtype == slot.dtype:
                if value.is_deleted():
                    raise deleted_error(slot)
                push(resident.ref)
            # With x64 off, a 64-bit array is narrowed in each call.
            elif isinstance(value, jax.Array) and value.dtype == slot.dtype:
                push(self._admit(value, slot).ref)
            else:
                ref, owner = self._lend_numpy(value, slot)
                temporaries.append(owner)
                push(ref)
        return temporaries

    def _admit(self, array: jax.Array, slot: Slot) -> _Resident:
        if array.is_deleted():
            raise deleted_error(slot)
        refuse_sharded(array)
        resident = _Resident(array, self._forget)
        is_here = array.sharding is self._wrap.sharding or array.device.platform == "cpu"  # type: ignore[union-attr]
        # A NumPy view would keep the array alive, and so this entry too. A bare address does not.
        address = array.block_until_ready().unsafe_buffer_pointer() if is_here else 0
        if address and address % ALIGNMENT == 0:
            resident.ref, resident.owner = self._lend(address, slot), None
        else:
            resident.ref, resident.owner = self._lend_numpy(np.asarray(array), slot, copy=True)
        resident.key, resident.dtype, resident.storage = id(array), slot.dtype, None
        # Another thread may be running on the entry that it has just made.
        return self._residents.setdefault(resident.key, resident)

    def _forget(self, resident: _Resident) -> None:
        self._residents.pop(resident.key, None)

    def _lend(self, address: int, slot: Slot) -> rt.VmRef:
        memory = (ctypes.c_char * max(slot.nbytes, 1)).from_address(address)
        buffer = self._allocator.import_host_allocation(memory, _MEMORY, _USAGE)
        return rt.HalBufferView(buffer, slot.shape, slot.element_type).ref

    def _lend_numpy(self, value: Any, slot: Slot, *, copy: bool = False) -> tuple[rt.VmRef, Any]:
        fits = type(value) is np.ndarray and value.dtype == slot.dtype and value.flags.c_contiguous
        if copy or not fits or not slot.nbytes or (address := value.ctypes.data) % ALIGNMENT:
            value = aligned_copy(value, slot)
            address = value.ctypes.data
        return self._lend(address, slot), value

    def take(self, value: Any, slot: Slot) -> np.ndarray:
        if not isinstance(value, jax.Array):
            return aligned_copy(value, slot)
        if value.is_deleted():
            raise deleted_error(slot)
        refuse_sharded(value)
        resident = self._residents.get(id(value))
        if resident is None or resident.storage is None or resident.dtype != slot.dtype:
            # Any other array may be a view of the user's NumPy memory.
            storage = aligned_copy(value, slot)
            value.delete()
            return storage
        storage, held_by_xla = resident.storage
        resident.storage = None
        value.delete()
        jax_private.release_host_arrays()
        # If XLA still holds it, the user has a NumPy view of it, or a reader is running.
        return storage if held_by_xla() is None else aligned_copy(storage, slot)

    def result(self, view: rt.HalBufferView, slot: Slot, *, copy: bool) -> jax.Array:
        if not slot.nbytes:
            return self._wrap(slot.aval, np.empty(slot.shape, slot.dtype))
        values = view.map().asarray((slot.nbytes,), np.dtype(np.uint8))
        values = values.view(slot.dtype).reshape(slot.shape)
        if copy or view.get_buffer().allowed_usage() & _LENT:
            values = aligned_copy(values, slot)
        return self._wrap(slot.aval, values)

    def overwritten(self, storage: np.ndarray, slot: Slot) -> jax.Array:
        view = storage.view()
        array = self._wrap(slot.aval, view)
        self._admit(array, slot).storage = (storage, weakref.ref(view))
        return array


@functools.cache
def cpu_device() -> CpuDevice:
    return CpuDevice()
