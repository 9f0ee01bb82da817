"""Tests that a value is still, for a traced program, what it was."""

import collections
import copy
import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxmx import plain_objects
from jaxmx.runtime.objects import wrappers

# A check also notes, under their numbers, the arrays and the objects that it meets.
Found = dict[int, Any]
Check = Callable[[Any, Found], bool]
MISSING = object()
_MOST_SETTINGS = 256  # a longer container is data, which would be slow to compare in each call


class Container(NamedTuple):
    layout: Any  # all that tells two of one class apart, other than their items
    items: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]


def open_container(value: Any) -> Container | None:
    """One level of anything that can be rebuilt around other items. Dicts keep their order."""
    kind = type(value)
    if kind is list or kind is tuple:
        return Container(len(value), value, kind)
    if kind in (dict, collections.OrderedDict, collections.defaultdict):
        return Container(list(value), list(value.values()), functools.partial(_refilled, value))
    if kind is collections.deque:
        return Container(len(value), value, lambda items: kind(items, value.maxlen))
    if kind is types.MethodType:
        return Container(value.__func__, [value.__self__], lambda x: kind(value.__func__, *x))
    if kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return Container(None, parts, lambda x: kind(x[0], *x[1], **x[2]))
    if kind is types.FunctionType and type(inner := wrappers.unwrapped(value)) is not kind:
        return Container(value, [inner], lambda items: wrappers.around(value, *items))
    if value is not None and plain_objects.is_node(value):
        structure: Any
        items, structure = jax.tree_util.tree_flatten(value, lambda x: x is not value)
        return Container(structure, items, structure.unflatten)
    return None


def _refilled(mapping: Any, items: Sequence[Any]) -> Any:
    result = copy.copy(mapping)
    result.update(zip(mapping, items, strict=True))
    return result


def stored(owner: Any, name: str) -> Any:
    """An attribute, without the help of its class's `__getattr__`."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def same_items(kind: type, layout: Any, checks: list[Check]) -> Check:
    def check(value: Any, found: Found) -> bool:
        opened = open_container(value) if type(value) is kind else None
        if opened is None or opened.layout != layout:
            return False
        return all(each(item, found) for each, item in zip(checks, opened.items, strict=True))

    return check


def is_hashed_by_fields(value: Any) -> bool:
    """The hash of such a dataclass tells of any change, and fails once it holds an array."""
    return dataclasses.is_dataclass(value) and type(value).__hash__ not in (None, object.__hash__)


def same_value(old: Any) -> Check:
    """For a value that holds no array. 1, 1.0 and True are different ones."""
    kind: type = type(old)
    if plain_objects.is_atom(kind) or isinstance(old, type) or kind is types.FunctionType:
        return lambda value, _: value is old or (type(value) is kind and bool(value == old))
    if (digest := _hash(old)) is None:
        return same_throughout(old)
    is_settled = is_hashed_by_fields(old) or plain_objects.is_machinery(kind)

    def check(value: Any, _: Found) -> bool:
        if type(value) is not kind or _hash(value) != digest:
            return False
        has_no_array = is_settled or plain_objects.find(value) is None
        return has_no_array and (value is old or bool(value == old))

    return check


def same_settings(old: Any) -> Check:
    """For a part of an object that holds no array, such as a dropout layer with its flag."""
    kind: type = type(old)
    is_code = isinstance(old, type | types.FunctionType) or plain_objects.is_machinery(kind)
    if is_code or kind.__hash__ is not object.__hash__:
        return same_value(old)
    is_same, expected = same_value(old), _settings(old)
    return lambda value, found: is_same(value, found) and _settings(value) == expected


def _settings(root: Any) -> list[Any]:
    return [
        (step, kind, part)
        for value, _ in plain_objects.walk(root)
        if not isinstance(value, list | tuple | set | dict) or len(value) <= _MOST_SETTINGS
        for step, part in plain_objects.parts(value)
        if plain_objects.is_atom(kind := cast(type, type(part)))
    ]


def same_throughout(old: Any) -> Check:
    """For a value whose arrays are constants of the program. It reads all that the value holds."""
    expected, alive = _snapshot(old)
    return lambda value, _: value is alive[0] and _snapshot(value)[0] == expected


def _snapshot(root: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(root, types.FunctionType):
        # What a function closes over is read once, so only the arrival of another array counts.
        arrays = [value for value, _ in plain_objects.walk(root) if plain_objects.is_array(value)]
        return list(map(id, arrays)), [root, *arrays]
    values = [value for value, _ in plain_objects.walk(root, skips=lambda _: False)]
    return list(map(_mark, values)), values


def _mark(value: Any) -> Any:
    kind: type = type(value)
    if isinstance(value, np.ndarray):  # which can change in place
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if plain_objects.is_atom(kind):
        return kind, value
    return id(value) if plain_objects.is_array(value) or callable(value) else kind


def _hash(value: Any) -> int | None:
    try:
        return hash(value)
    except TypeError:
        return None
