"""Metadata as JSON, for layouts that store only text."""

import json
from typing import Any

import numpy as np

from jaxmx.checkpoints.entries import quoted
from jaxmx.errors import JaxmxTypeError


def to_json(key: str, value: Any) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (RecursionError, TypeError, ValueError) as error:
        raise JaxmxTypeError(
            f"metadata {quoted(key)} must be made of strings, numbers, lists and dicts: {error}"
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def numpy_type(value: Any) -> np.dtype | None:
    """The dtype of a NumPy number, or of an array or list of them: GGUF's way to say a type."""
    items = value if isinstance(value, list | tuple) else [value]
    dtypes = {item.dtype if isinstance(item, np.ndarray | np.generic) else "" for item in items}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None


def with_numpy_type(array: np.ndarray) -> Any:
    """A NumPy scalar or a list of them. An empty array stays one, to keep its type."""
    if array.ndim == 0:
        return array[()]
    return list(array) if array.size else array
