"""A GGUF file's header: its typed metadata and its table of tensors.

The gguf package is optional, trusts the counts that a header claims, and takes seconds over a
vocabulary, so the header is read and written here.

A metadata value is a plain Python one where its GGUF type is the one that `_type_of` would give
it. Otherwise it is NumPy's, so writing back what was read keeps every type.
"""

import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxmx.checkpoints.entries import MAX_RANK, check_header_size, check_tensor_count, quoted
from jaxmx.checkpoints.metadata import numpy_type, with_numpy_type
from jaxmx.errors import JaxmxTypeError, JaxmxValueError

MAGIC = b"GGUF"
MAX_METADATA_VALUES = 10_000_000
MAX_NESTING = 8
MAX_ALIGNMENT = 1 << 20

_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY, _UINT64, _INT64 = range(4, 12)
_NUMBERS = {
    type: np.dtype(code)
    for type, code in enumerate(
        ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8")
    )
    if code
}
_NUMBER_TYPES = {dtype: type for type, dtype in _NUMBERS.items()}


class TensorRecord(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order, the reverse of the file's
    type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorRecord]
    data_start: int


def alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get("general.alignment", 32)
    is_integer = isinstance(value, int | np.uint32) and not isinstance(value, bool)
    if not is_integer or not 0 < value <= MAX_ALIGNMENT or value & (value - 1):
        raise JaxmxValueError(
            f"general.alignment must be a uint32 power of two up to {MAX_ALIGNMENT:,}, "
            f"but is {quoted(value)}"
        )
    return int(value)


def read(file: BinaryIO) -> Header:
    reader = _Reader(file)
    if reader.take(4) != MAGIC:
        raise JaxmxValueError("it is not a GGUF file")
    version = reader.integer(4)
    if version and not version & 0xFFFF:
        raise JaxmxValueError("it is big-endian; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise JaxmxValueError(f"it has GGUF version {version}, and jaxmx reads versions 2 and 3")
    tensor_count, key_count = reader.integer(8), reader.count()
    check_tensor_count(tensor_count)

    metadata = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise JaxmxValueError(f"it is damaged: it has the key {quoted(key)} twice")
        metadata[key] = reader.value(reader.integer(4))
    tensors = [reader.tensor() for _ in range(tensor_count)]
    return Header(metadata, tensors, reader.position + -reader.position % alignment(metadata))


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self.position = 0
        self.values = 0

    def require(self, length: int) -> None:
        if self.position + length > self.size:
            raise JaxmxValueError(
                f"it is truncated or damaged: its header claims {self.position + length:,} "
                f"bytes of {self.size:,}"
            )
        check_header_size(self.position + length)

    def take(self, length: int) -> bytes:
        self.require(length)
        self.position += length
        return self.file.read(length)

    def integer(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def count(self) -> int:
        """A number of metadata values, each of which takes at least a byte."""
        count = self.integer(8)
        self.require(count)
        self.values += count
        if self.values > MAX_METADATA_VALUES:
            raise JaxmxValueError(
                f"its metadata passes the limit of {MAX_METADATA_VALUES:,} values"
            )
        return count

    def string(self) -> str:
        # Some vocabularies hold tokens that are not UTF-8.
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def numbers(self, type: int, count: int) -> np.ndarray:
        if type not in _NUMBERS:
            raise JaxmxValueError(f"it is damaged: its metadata has the unknown type {type}")
        return np.frombuffer(self.take(count * _NUMBERS[type].itemsize), _NUMBERS[type])

    def value(self, type: int, depth: int = 0) -> Any:
        if type == _STRING:
            return self.string()
        if type != _ARRAY:
            number = self.numbers(type, 1)[0]
            return number.item() if type in (_UINT32, _FLOAT32, _BOOL) else number
        if depth == MAX_NESTING:
            raise JaxmxValueError(f"its metadata nests arrays more than {MAX_NESTING} deep")
        item_type, count = self.integer(4), self.count()
        if item_type in (_STRING, _ARRAY):
            return [self.value(item_type, depth + 1) for _ in range(count)]
        numbers = self.numbers(item_type, count)
        is_plain = count and item_type in (_INT32, _FLOAT32, _BOOL)
        return numbers.tolist() if is_plain else with_numpy_type(numbers)

    def tensor(self) -> TensorRecord:
        name, rank = self.string(), self.integer(4)
        if rank > MAX_RANK:
            raise JaxmxValueError(
                f"tensor {quoted(name)} has {rank} axes, and the limit is {MAX_RANK}"
            )
        shape = [self.integer(8) for _ in range(rank)]
        return TensorRecord(name, tuple(reversed(shape)), self.integer(4), self.integer(8))


def encode(metadata: Mapping[str, Any], tensors: list[TensorRecord]) -> bytes:
    """A header of version 3, padded up to the data."""
    check_tensor_count(len(tensors))
    pieces = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            type = _type_of([value], _UINT32)
            pieces += _string(key), struct.pack("<I", type), _values([value], type)
        except RecursionError:
            raise JaxmxValueError(
                f"metadata {quoted(key)} nests lists more than {MAX_NESTING} deep"
            ) from None
        except (ArithmeticError, KeyError, TypeError, ValueError):
            raise JaxmxTypeError(
                f"metadata {quoted(key)} must be a string, a number in range, or a list of one "
                f"kind of them, but is {quoted(value)}"
            ) from None
    for name, shape, type, offset in tensors:
        numbers = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type, offset)
        pieces += _string(name), numbers
    header = b"".join(pieces)
    check_header_size(len(header))
    return header + bytes(-len(header) % alignment(metadata))


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _type_of(items: Any, usual_integer: int) -> int:
    """The one GGUF type of all `items`. For plain numbers it is what llama.cpp expects."""
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype in _NUMBER_TYPES:
        return _NUMBER_TYPES[items.dtype]
    if all(isinstance(item, str) for item in items):
        return _STRING
    if all(isinstance(item, list | tuple) or getattr(item, "ndim", 0) for item in items):
        return _ARRAY
    if (dtype := numpy_type(list(items))) is not None:
        return _NUMBER_TYPES[dtype]
    if all(isinstance(item, bool) for item in items):
        return _BOOL
    if all(isinstance(item, int | np.integer) for item in items):
        for type in (usual_integer, _INT32, _INT64, _UINT64):
            limits = np.iinfo(_NUMBERS[type])
            if limits.min <= min(items) and max(items) <= limits.max:
                return type
    elif all(isinstance(item, int | float | np.integer | np.floating) for item in items):
        return _FLOAT32
    raise TypeError


def _values(items: Any, type: int) -> bytes:
    if type == _STRING:
        return b"".join(map(_string, items))
    if type == _ARRAY:
        types = [_type_of(item, _INT32) for item in items]
        return b"".join(
            struct.pack("<IQ", item_type, len(item)) + _values(item, item_type)
            for item, item_type in zip(items, types, strict=True)
        )
    with np.errstate(over="raise"):
        return np.array(items, _NUMBERS[type]).tobytes()
