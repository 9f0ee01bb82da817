"""The static parts of an entry's arguments, as text that another process can compare."""

import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmx import plain_objects
from jaxmx.errors import JaxmxValueError
from jaxmx.tensor import is_mx

_MAX_DEPTH = 100


def describe(value: Any) -> str:
    """A name for people, and a digest of all that the value holds."""
    return f"{_name(value)} ({_digest(value, {}, 0)})"


def _digest(value: Any, known: dict[int, tuple[Any, str]], depth: int) -> str:
    if depth > _MAX_DEPTH:
        raise JaxmxValueError(f"a static argument is nested more than {_MAX_DEPTH} deep")
    if id(value) not in known:
        known[id(value)] = value, "itself"  # for a value that holds itself
        inside = plain_objects.parts(value) if _is_described_by_parts(value) else ()
        parts = [(step, _digest(x, known, depth + 1)) for step, x in inside]
        # The order of a dict's items, or of an object's attributes, means nothing.
        steps = sorted(
            (step if isinstance(step, str) else describe(step[0]), x) for step, x in parts
        )
        text = ascii((_text(value), steps))
        known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()[:16]
    return known[id(value)][1]


def is_unchanging(value: Any) -> bool:
    is_closed = isinstance(value, types.FunctionType) and not value.__closure__
    return is_closed or _is_library_function(value)


def containers(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """For each registered class in a pytree, its place and name, and its static fields."""
    if is_mx(tree) or not plain_objects.is_node(tree):
        return
    structure: Any
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    if tree is not None and not isinstance(tree, tuple | list | dict):
        yield f"{path}:{type(tree).__name__}", describe(structure.node_data()[1])
    for keys, child in pairs:
        yield from containers(
            child, f"{path}.{jax.tree_util.keystr(keys, simple=True)}".lstrip(".")
        )


def _is_described_by_parts(value: Any) -> bool:
    return not isinstance(value, set | frozenset | type) and not _is_library_function(value)


def _is_library_function(value: Any) -> bool:
    """Such as jax.nn.relu, which goes by name so that it stays the same over JAX's releases."""
    if not callable(value):
        return False
    module = sys.modules.get(str(getattr(value, "__module__", "")))
    return getattr(module, _name(value), None) is value and plain_objects.is_machinery(value)


def _name(value: Any) -> str:
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__name__


def _package(value: Any) -> str:
    """That of a library's function. A user's script can be imported under any name."""
    names = value.__module__.split(".") if _is_library_function(value) else []
    return ".".join([name for name in names if not name.startswith("_")][:2])


def _text(value: Any) -> str:
    """What tells a value from others, apart from what it holds."""
    kind: type = type(value)
    if isinstance(value, set | frozenset):  # whose order differs between processes
        return repr(sorted(map(describe, value)))
    if isinstance(value, types.ModuleType):
        return value.__name__
    if plain_objects.is_atom(kind):
        return f"{kind.__name__} {value}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, types.FunctionType) and not _is_library_function(value):
        return f"{value.__qualname__} {_code(value.__code__)}"
    if callable(value) and hasattr(value, "__name__"):
        return f"{_package(value)} {_name(value)}"
    # Such as a Decimal or a PartitionSpec, whose state no attribute shows.
    is_opaque = plain_objects.is_machinery(kind) or not any(plain_objects.parts(value))
    return repr(value) if is_opaque and " at 0x" not in repr(value) else kind.__qualname__


def _code(code: types.CodeType) -> str:
    constants = [_code(x) if isinstance(x, types.CodeType) else describe(x) for x in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
