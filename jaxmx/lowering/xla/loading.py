"""Giving XLA each custom call's machine code, when it builds or deserializes an executable.

A program holds no address: only a kernel's name, which is a digest of its code, and the problem
that it solves. So an executable from another process finds its kernels again, or is refused.
"""

import ctypes
import functools
import threading
from concurrent import futures
from ctypes import CFUNCTYPE, POINTER, c_int64, c_uint32, c_void_p
from typing import Any

import jax

from jaxmx.compiler import libraries
from jaxmx.errors import CompileError
from jaxmx.lowering.xla import ffi, handler, native, schedules
from jaxmx.lowering.xla.handler import LoadedKernel, LoadedLaunch
from jaxmx.lowering.xla.schedules import Call
from jaxmx.targets import get_target, thread_count

_LIBRARY_VERSION = 6

_lock = threading.RLock()
_expected: dict[str, Call] = {}  # lowered, and not yet compiled
_loaded: dict[str, LoadedKernel] = {}
_type_id = ffi.TypeId()


class _IreeLibrary(ctypes.Structure):
    """The start of IREE's `iree_hal_executable_library_v0_t`."""

    _fields_ = (
        ("header", c_void_p),
        ("import_count", c_uint32),
        ("imports", c_void_p),
        ("export_count", c_uint32),
        ("exports", POINTER(c_void_p)),
    )


def expect(call: Call) -> None:
    """Note a kernel, so that it is compiled beside the program's others."""
    with _lock:
        register()
        if call.name not in _loaded:
            _expected[call.name] = call


def register() -> None:
    with _lock:
        _register_once()


@functools.cache
def _register_once() -> None:
    execute = handler.build(ctypes.addressof(_type_id), _address(_instantiate))
    # A loaded kernel serves every executable, so there is nothing to delete with one of them.
    type_info = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), None, handler.build_no_operation())
    kind = {"type_id": ctypes.addressof(_type_id), "type_info": ctypes.addressof(type_info)}
    stages = {"instantiate": _address(_instantiate), "execute": execute}
    jax.ffi.register_ffi_type(schedules.TARGET_NAME, _capsules(kind), platform="cpu")
    jax.ffi.register_ffi_target(schedules.TARGET_NAME, _capsules(stages), platform="cpu")
    # XLA points into these, and its threads may still be running as Python frees its modules.
    kept = (type_info, _type_id, _instantiate, _loaded, handler.STATIC_MEMORY)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _address(function: Any) -> Any:
    return ctypes.cast(function, c_void_p).value


def _capsules(addresses: dict[str, int]) -> Any:
    return {name: jax.ffi.pycapsule(CFUNCTYPE(None)(x)) for name, x in addresses.items()}


@CFUNCTYPE(c_void_p, POINTER(ffi.CallFrame))
def _instantiate(pointer: Any) -> Any:
    frame = pointer.contents
    extension = frame.extension_start
    if extension and extension.contents.extension_base.type == ffi.METADATA_EXTENSION:
        metadata = extension.contents.metadata.contents
        metadata.api_version = ffi.Api_Version(ctypes.sizeof(ffi.Api_Version), None, *ffi.VERSION)
        metadata.traits, metadata.state_type_id = 0, _type_id
        return None
    api = frame.api.contents
    try:
        kernel = _find(**_strings(frame.attrs))
    except BaseException as error:  # Even Ctrl-C cannot pass through XLA but as an error.
        message = f"{type(error).__name__}: {error}".encode(errors="replace")
        return _ask(
            api.XLA_FFI_Error_Create, ffi.Error_Create_Args, message, ffi.FAILED_PRECONDITION
        )
    state = ffi.INSTANTIATE_STAGE, ctypes.addressof(_type_id), ctypes.addressof(kernel)
    return _ask(api.XLA_FFI_State_Set, ffi.State_Set_Args, frame.ctx, *state)


def _ask(function: int, kind: Any, *fields: Any) -> Any:
    return CFUNCTYPE(c_void_p, POINTER(kind))(function)(kind(ctypes.sizeof(kind), None, *fields))


def _strings(attributes: ffi.Attrs) -> dict[str, str]:
    def text(span: Any) -> str:
        return ctypes.string_at(span.contents.ptr, span.contents.len).decode()

    return {
        text(attributes.names[place]): text(attributes.attrs[place])
        for place in range(attributes.size)
        if attributes.types[place] == ffi.STRING_ATTRIBUTE
    }


def _find(kernel: str, problem: str) -> LoadedKernel:
    with _lock:
        if kernel not in _loaded:
            if kernel not in _expected:
                _expected[kernel] = _generate_again(kernel, problem)
            calls = list(_expected.values())
            _expected.clear()
            for call, object_file in zip(calls, _compile(calls), strict=True):
                _loaded[call.name] = _load(call, object_file)
        return _loaded[kernel]


def _compile(calls: list[Call]) -> list[bytes]:
    """LLVM gives each library one thread, so a process for each uses every core."""
    wanted = [call.library for call in calls]
    try:
        with futures.ThreadPoolExecutor(thread_count()) as pool:
            object_files = pool.map(libraries.Library.object_file, wanted)
    except RuntimeError:  # Python starts no pool once its main thread has ended.
        object_files = map(libraries.Library.object_file, wanted)
    return list(object_files)


def _generate_again(kernel: str, problem: str) -> Call:
    for step in schedules.generate(problem, get_target("cpu"))[1]:
        if isinstance(step, Call) and step.name == kernel:
            return step
    raise CompileError(
        f"this executable needs the kernel {kernel}, which was made for another CPU or by another "
        "version of jaxmx; compile the function again"
    )


def _load(call: Call, object_file: bytes) -> LoadedKernel:
    query = CFUNCTYPE(POINTER(_IreeLibrary), c_uint32, c_void_p)
    library = query(native.load(object_file, libraries.QUERY))(_LIBRARY_VERSION, None).contents
    arrays = [*call.arguments, *call.results]
    launches, places, stop = list[LoadedLaunch](), list[int](), 0
    for number, launch in enumerate(call.launches):
        width, height = launch.grid
        start, stop = stop, stop + width * height
        launches.append(LoadedLaunch(library.exports[number], start, stop, width, len(places)))
        places += [arrays.index(binding.array) for binding in (*launch.inputs, *launch.outputs)]
    return LoadedKernel(
        launches=(LoadedLaunch * len(launches))(*launches),
        workgroups=stop,
        helpers=min(max(launch.stop - launch.start for launch in launches), thread_count()) - 1,
        arguments=len(call.arguments),
        results=len(call.results),
        binding_count=len(places),
        bindings=(c_int64 * len(places))(*places),
    )
