"""The structures of XLA's C interface for custom calls, under their names in `c_api.h`."""

import functools
import re
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import jax

VERSION = (0, 3)
# Later versions add to what is here, and rename some of it. Up to this one, nothing has moved.
NEWEST_VERSION = (0, 6)
METADATA_EXTENSION = 1
INSTANTIATE_STAGE = 0
STRING_ATTRIBUTE = 4
INVALID_ARGUMENT, RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 3, 8, 9

_START: list[Any] = [("struct_size", c_size_t), ("extension_start", c_void_p)]
_FUNCTIONS = (
    "Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register "
    "ExecutionContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free "
    "ThreadPool_Schedule ThreadPool_NumThreads"
)


@functools.cache
def installed_version() -> tuple[int, ...] | None:
    """The version of the interface that jaxlib's own header states, if it has that header."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    except OSError:
        return None
    return tuple(map(int, re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def is_supported() -> bool:
    return VERSION <= (installed_version() or ()) <= NEWEST_VERSION


class Api_Version(Structure):
    _fields_ = (*_START, ("major_version", c_int), ("minor_version", c_int))


class Api(Structure):
    _fields_ = (
        *_START,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        *((f"XLA_FFI_{name}", c_void_p) for name in _FUNCTIONS.split()),
    )


class TypeId(Structure):
    _fields_ = (("type_id", c_int64),)


class TypeInfo(Structure):
    _fields_ = (*_START, ("deleter", c_void_p))


class Metadata(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("api_version", Api_Version),
        ("traits", c_uint32),
        ("state_type_id", TypeId),
    )


class Extension_Base(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata_Extension(Structure):
    _fields_ = (("extension_base", Extension_Base), ("metadata", POINTER(Metadata)))


class Buffer(Structure):
    _fields_ = (*_START, ("dtype", c_int), ("data", c_void_p))


class Args(Structure):
    _fields_ = (*_START, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(Structure):
    _fields_ = (*_START, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class ByteSpan(Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Attrs(Structure):
    _fields_ = (
        *_START,
        ("size", c_int64),
        ("types", POINTER(c_int)),
        ("names", POINTER(POINTER(ByteSpan))),
        ("attrs", POINTER(POINTER(ByteSpan))),  # where the type is STRING_ATTRIBUTE
    )


class CallFrame(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("extension_start", POINTER(Metadata_Extension)),
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


class Error_Create_Args(Structure):
    _fields_ = (*_START, ("message", c_char_p), ("errc", c_int))


class Error_Destroy_Args(Structure):
    _fields_ = (*_START, ("error", c_void_p))


class State_Set_Args(Structure):
    _fields_ = (
        *_START,
        ("ctx", c_void_p),
        ("stage", c_int),
        ("type_id", c_void_p),
        ("state", c_void_p),
    )


class State_Get_Args(Structure):
    _fields_ = State_Set_Args._fields_


class ThreadPool_Schedule_Args(Structure):
    _fields_ = (*_START, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


class ThreadPool_NumThreads_Args(Structure):
    _fields_ = (*_START, ("ctx", c_void_p), ("num_threads", c_void_p))
