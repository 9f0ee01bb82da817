"""NumPy's .npz. `np.load` would allocate whatever a header claims, and cannot list shapes."""

import contextlib
import io
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxmx.checkpoints.buffers import aligned_copy, aligned_empty, as_bytes
from jaxmx.checkpoints.entries import Entry, by_name, check_tensor_count, or_refused, quoted
from jaxmx.errors import JaxmxError, JaxmxValueError

# Weights hardly compress, but zeros do, so a small archive may expand by any ratio.
FREE_EXPANSION = 1 << 30
MAX_EXPANSION_RATIO = 100

# How an archive of over 65,535 members ends: a record with their count, its locator, and the rest.
_ZIP64_END = struct.Struct("<4s28xQ16x4s38x")
_MAX_ARRAY_HEADER = 4096
_BYTES_AT_ONCE = 1 << 22
_DTYPES = {np.dtype(code) for code in "?bBhHiIqQefdFD"}


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (JaxmxError, MemoryError, PermissionError):
        raise
    # zipfile, zlib and NumPy's header parser raise a dozen unrelated types between them.
    except Exception as error:
        raise JaxmxValueError(f"{what} is truncated or damaged: {quoted(str(error))}") from error


def read(path: Path, resources: contextlib.ExitStack) -> dict[str, Entry]:
    check_tensor_count(_declared_count(path))
    with _blaming("it"):
        archive = resources.enter_context(zipfile.ZipFile(path))
    members = [member for member in archive.infolist() if member.filename[-1:] != "/"]
    check_tensor_count(len(members))
    # PyTorch's files are zip archives too, with a pickle and no arrays.
    suffixes = {member.filename.rpartition(".")[2] for member in members}
    if "pkl" in suffixes and "npy" not in suffixes:
        raise JaxmxValueError("it holds a pickle, which can run code; convert it to safetensors")
    expanded = sum(member.file_size for member in members)
    limit = max(FREE_EXPANSION, MAX_EXPANSION_RATIO * path.stat().st_size)
    if expanded > limit:
        raise JaxmxValueError(
            f"it would expand to {expanded:,} bytes, and the limit for its size is {limit:,}; "
            "if it is genuine, save it without compression"
        )
    return by_name(or_refused(m.filename.removesuffix(".npy"), _entry, archive, m) for m in members)


def _declared_count(path: Path) -> int:
    """How many members a large archive says that it has. zipfile takes seconds to list them."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _ZIP64_END.size, 0))
        tail = file.read().rjust(_ZIP64_END.size)
    record, count, locator = _ZIP64_END.unpack(tail)
    return count if (record, locator) == (b"PK\6\6", b"PK\6\7") else 0


def _entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    name = member.filename.removesuffix(".npy")
    what = f"tensor {quoted(name)}"
    if name == member.filename:
        raise JaxmxValueError(f"it is a zip archive, but {quoted(name)} in it is not a .npy array")
    # The other methods decompress without bound on each read.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise JaxmxValueError(f"{what} is compressed in a way that NumPy does not write")
    with _blaming(what), archive.open(member) as file:
        head = io.BytesIO(file.read(_MAX_ARRAY_HEADER))
        if np.lib.format.read_magic(head) == (1, 0):
            shape, is_fortran, stored_dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, is_fortran, stored_dtype = np.lib.format.read_array_header_2_0(head)
    if stored_dtype.hasobject:
        raise JaxmxValueError(f"{what} is pickled, and a pickle can run code; save plain arrays")
    dtype = stored_dtype.newbyteorder("=")
    if dtype not in _DTYPES:
        raise JaxmxValueError(
            f"{what} has the dtype {quoted(dtype.str)}, which JAX does not have; if it was "
            "bfloat16, which .npz cannot name, save it as safetensors"
        )
    start, nbytes = head.tell(), math.prod(shape) * dtype.itemsize
    if start + nbytes != member.file_size:
        raise JaxmxValueError(
            f"{what} is truncated or damaged: its header claims {nbytes:,} bytes of "
            f"{member.file_size - start:,}"
        )

    def read_array() -> np.ndarray:
        array = aligned_empty(shape[::-1] if is_fortran else shape, stored_dtype)
        data = as_bytes(array).data
        with _blaming(what), archive.open(member) as file:
            file.read(start)
            for at in range(0, nbytes, _BYTES_AT_ONCE):
                data[at : at + _BYTES_AT_ONCE] = file.read(_BYTES_AT_ONCE)
        if is_fortran or not stored_dtype.isnative:
            return aligned_copy(array.T if is_fortran else array, dtype)
        return array

    return Entry(name, tuple(map(int, shape)), dtype, nbytes, read_array)
