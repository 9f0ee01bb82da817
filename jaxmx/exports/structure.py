"""The containers around an entry's results, as JSON. Loading imports no class that a file names."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxmx.errors import JaxmxValueError
from jaxmx.exports.tensors import is_tensor

MAX_DEPTH = 64
Builder = Callable[[Iterator[Any]], Any]


def describe(node: Any) -> Any:
    """Tuples, named tuples, lists, dicts and text stay so. Any other container becomes a dict."""
    if is_tensor(node):
        return "tensor"
    if isinstance(node, str):
        return {"text": node}
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    if node is None or (pairs and not pairs[0][0]):
        return None
    children = [describe(child) for _, child in pairs]
    if type(node) in (tuple, list):
        return {type(node).__name__: children}
    is_named = isinstance(node, tuple) and hasattr(node, "_fields")
    keys = [_key(path) for path, _ in pairs]
    return {"namedtuple" if is_named else "dict": list(map(list, zip(keys, children, strict=True)))}


def _key(path: Any) -> str | int:
    if isinstance(path[0], jax.tree_util.DictKey) and type(path[0].key) is int:
        return path[0].key
    return jax.tree_util.keystr(path, simple=True)


def builder(description: Any, tensors: int) -> Builder:
    """Check a description. The result puts that many values in its containers."""
    found = itertools.count()

    def visit(node: Any, depth: int) -> Builder:
        if depth > MAX_DEPTH:
            raise JaxmxValueError(f"a result is nested more than {MAX_DEPTH} deep")
        match node:
            case "tensor":
                next(found)
                return next
            case None:
                return lambda _: None
            case {"text": str(text)}:
                return lambda _: text
            case {"tuple": list(children)}:
                make: Any = tuple
            case {"list": list(children)}:
                make = list
            case {"dict": list(pairs)} | {"namedtuple": list(pairs)} if all(map(_is_pair, pairs)):
                keys, children = [key for key, _ in pairs], [child for _, child in pairs]
                make = _dict_of(keys) if "dict" in node else _named_tuple_of(keys)
            case _:
                raise JaxmxValueError("the structure of a result is damaged")
        parts = [visit(child, depth + 1) for child in children]
        return lambda values: make([part(values) for part in parts])

    build = visit(description, 0)
    if next(found) != tensors:
        raise JaxmxValueError("the structure of a result does not match its outputs")
    return build


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


def _dict_of(keys: list[Any]) -> Any:
    return lambda values: dict(zip(keys, values, strict=True))


def _named_tuple_of(fields: list[Any]) -> Any:
    kind: Any = collections.namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    return kind._make
