"""jaxmx's own layout: safetensors, with a versioned JSON record. See docs/checkpoints.md."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxmx.checkpoints import safetensors_file
from jaxmx.checkpoints.buffers import as_bytes
from jaxmx.checkpoints.entries import (
    F32,
    U8,
    Entry,
    Parts,
    by_name,
    key_shape,
    leaf_shapes,
    or_refused,
    quoted,
)
from jaxmx.checkpoints.metadata import numpy_type, to_json, with_numpy_type
from jaxmx.checkpoints.safetensors_file import DTYPE_NAMES, Slot
from jaxmx.errors import JaxmxError, JaxmxValueError
from jaxmx.formats import get_format

VERSION = 1
KEY = "jaxmx"

# JAX has these dtypes and safetensors does not, so they are stored as bytes.
_EXTRA_DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("int2", "uint2", "int4", "uint4", "complex128", "float4_e2m1fn"),
        *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
    )
}
# What a record of the wrong structure raises when it is used.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def _slots(entry: Entry) -> list[Slot]:
    if entry.format:
        shapes = leaf_shapes(entry.shape, entry.format, entry.axis)
        return [
            Slot(f"{entry.name}.{part}", shape, F32 if part == "factor" else U8)
            for part, shape in zip(Parts._fields, shapes, strict=True)
        ]
    if entry.dtype in DTYPE_NAMES:
        return [Slot(entry.name, entry.shape, entry.dtype)]
    if entry.dtype.name not in _EXTRA_DTYPES:
        raise entry.error(f"is {entry.dtype}, which JAX does not have")
    return [Slot(entry.name, (*entry.shape, entry.dtype.itemsize), U8)]


def _checksum(array: np.ndarray) -> str:
    return f"{zlib.crc32(as_bytes(array).data):08x}"


def write(path: Path, entries: list[Entry], metadata: Mapping[str, Any]) -> None:
    if KEY in metadata:
        raise JaxmxValueError(f"the metadata key {KEY!r} is reserved; choose another")
    slots = {entry.name: _slots(entry) for entry in entries}
    checksums = {slot.name: "0" * 8 for group in slots.values() for slot in group}
    texts, value_types = dict(metadata), {}
    for key, value in metadata.items():
        if not isinstance(value, str):
            dtype = numpy_type(value)
            texts[key] = to_json(key, value)
            value_types[key] = "json" if dtype is None else dtype.name
    record = {
        "version": VERSION,
        "tensors": {entry.name: fields for entry in entries if (fields := _describe(entry))},
        "crc32": checksums,
        "metadata": value_types,
    }

    def arrays(entry: Entry) -> Iterator[np.ndarray]:
        data = entry.read()
        for slot, array in zip(slots[entry.name], data if entry.format else [data], strict=True):
            checksums[slot.name] = _checksum(array)
            yield array

    groups: list = [(slots[entry.name], functools.partial(arrays, entry)) for entry in entries]
    safetensors_file.write(
        path, groups, lambda: {**texts, KEY: json.dumps(record, separators=(",", ":"))}
    )


def _describe(entry: Entry) -> dict[str, Any]:
    """What safetensors' own header cannot say about a tensor."""
    if entry.format:
        fields = {"format": entry.format.name, "shape": entry.shape, "axis": entry.axis}
        return fields if entry.dtype == F32 else {**fields, "dtype": entry.dtype.name}
    if entry.key_impl:
        return {"key": entry.key_impl}
    return {} if entry.dtype in DTYPE_NAMES else {"dtype": entry.dtype.name}


def read(file: safetensors_file.File) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The tensors and the user's metadata of a file whose metadata has `KEY`."""
    metadata: dict[str, Any] = dict(file.metadata)
    try:
        record = json.loads(metadata.pop(KEY))
        if record["version"] > VERSION:
            raise JaxmxValueError(
                f"it has format version {quoted(record['version'])}, and this jaxmx reads up to "
                f"version {VERSION}; upgrade jaxmx"
            )
        stored = dict(file.tensors)
        for name, checksum in record["crc32"].items():
            if name not in stored:
                raise JaxmxValueError(f"it is damaged: tensor {quoted(name)} is missing")
            stored[name] = _checked(stored[name], checksum)
        described = [
            or_refused(name, _restore, name, fields, stored)
            for name, fields in record["tensors"].items()
        ]
        for key, value_type in record["metadata"].items():
            metadata[key] = json.loads(metadata[key])
            if value_type != "json":
                metadata[key] = with_numpy_type(np.array(metadata[key], _number_type(value_type)))
    except JaxmxError:
        raise
    except _MALFORMED as error:
        raise JaxmxValueError(f"its {KEY!r} record is damaged: {quoted(error)}") from error
    return by_name([*stored.values(), *described]), metadata


def _number_type(name: str) -> np.dtype:
    return {dtype.name: dtype for dtype in DTYPE_NAMES}[name]


def _checked(entry: Entry, checksum: str) -> Entry:
    def read() -> np.ndarray:
        array = entry.read()
        if _checksum(array) != checksum:
            raise entry.error("is damaged: its checksum does not match")
        return array

    return dataclasses.replace(entry, read=read)


def _restore(name: str, fields: dict[str, Any], stored: dict[str, Entry]) -> Entry:
    """Take the arrays of a described tensor out of `stored`."""
    if "format" in fields:
        arrays = [stored.pop(f"{name}.{part}") for part in Parts._fields]
        shape, axis = tuple(fields["shape"]), fields["axis"]
        if any(type(number) is not int for number in (*shape, axis)) or axis >= 0:
            raise TypeError(f"the shape or the axis of {name} is invalid")
        dtype = _number_type(fields.get("dtype", "float32"))
        if not jax.dtypes.issubdtype(dtype, np.floating):
            raise TypeError(f"{name} is quantized, and cannot stand for {dtype}")
        entry = Entry(
            name,
            shape,
            dtype,
            sum(array.nbytes for array in arrays),
            lambda: Parts(*(array.read() for array in arrays)),
            get_format(fields["format"]),
            axis,
        )
    elif "key" in fields:
        arrays = [stored.pop(name)]
        keys = dataclasses.replace(arrays[0], key_impl=str(fields["key"]))
        shape = (*keys.logical_shape, *key_shape(keys.key_impl))
        entry = dataclasses.replace(keys, shape=shape, dtype=np.dtype(np.uint32))
    else:
        arrays = [stored.pop(name)]
        shape, dtype = arrays[0].shape[:-1], _EXTRA_DTYPES[fields["dtype"]]
        entry = Entry(
            name, shape, dtype, arrays[0].nbytes, lambda: arrays[0].read().view(dtype)[..., 0]
        )
    if [Slot(array.name, array.shape, array.dtype) for array in arrays] != _slots(entry):
        raise entry.error(f"is damaged: its arrays do not make a {entry.type} {entry.shape}")
    return entry
