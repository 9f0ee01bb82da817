"""IREE's parameter archive, written as a stream.

IREE's own writer maps its output, which doubles the memory in use and makes a full disk a SIGBUS.
The layout is that of iree/schemas/parameter_archive.h, version 0.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmx.checkpoints.buffers import as_bytes

# Magic, two versions, its own size, the next header, flags, the count, and three segments' ranges.
_HEADER = struct.Struct("<4sHHQQQQ6Q")
# Its own size, type, flags, the name's and the metadata's ranges, alignment, and the data's range.
_ENTRY = struct.Struct("<QIQQQQQQQQ")
_DATA_ENTRY = 2
_ENTRY_ALIGNMENT, _DATA_ALIGNMENT, _FILE_ALIGNMENT = 16, 64, 4096
_BYTES_AT_ONCE = 1 << 24


class Parameter(NamedTuple):
    key: str
    nbytes: int
    read: Callable[[], np.ndarray]


def archive_chunks(
    parameters: Sequence[Parameter], track: Callable[[Any], Iterable[Parameter]] = iter
) -> Iterator[Any]:
    """The file's bytes, reading one parameter at a time as `track` goes through them."""
    table, names, size = bytearray(), bytearray(), 0
    for parameter in parameters:
        name = parameter.key.encode()
        table += _padding(len(table), _ENTRY_ALIGNMENT)
        ranges = (len(names), len(name), 0, 0, _DATA_ALIGNMENT, size, parameter.nbytes)
        table += _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, *ranges)
        names += name
        size += _aligned(parameter.nbytes, _DATA_ALIGNMENT)
    table_at = _aligned(_HEADER.size, _ENTRY_ALIGNMENT)
    names_at = table_at + len(table)
    data_at = _aligned(names_at + len(names), _DATA_ALIGNMENT)
    segments = (table_at, len(table), names_at, len(names), data_at, size)
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(parameters), *segments)
    yield (header.ljust(table_at, b"\0") + table + names).ljust(data_at, b"\0")
    for parameter in track(parameters):
        data = as_bytes(parameter.read())
        for start in range(0, parameter.nbytes, _BYTES_AT_ONCE):
            yield data[start : start + _BYTES_AT_ONCE].data
        yield _padding(parameter.nbytes, _DATA_ALIGNMENT)
    yield _padding(data_at + size, _FILE_ALIGNMENT)


def _aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def _padding(size: int, alignment: int) -> bytes:
    return bytes(-size % alignment)
