"""Moving bytes between files and arrays, with no copy on the way."""

import math
import os
from pathlib import Path

import numpy as np

from jaxmx.errors import JaxmxValueError

# XLA and IREE use host memory in place when it is aligned like this.
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order: a view, if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Source:
    """A file that is opened for each read, so that a thousand shards need one descriptor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.size = status.st_size
        self._identity = _identity(status)

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = aligned_empty(shape, dtype)
        with self.path.open("rb") as file:
            file.seek(offset)
            complete = file.readinto(as_bytes(array).data) == array.nbytes
            if not complete or _identity(os.fstat(file.fileno())) != self._identity:
                raise JaxmxValueError("it changed while it was being read; try again")
        return array


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
