"""Looking inside objects that are no pytrees, where JAX sees one leaf and none of its arrays."""

import collections
import contextlib
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

import jax
import numpy as np

from jaxmx.errors import JaxmxTypeError

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)
# Their objects are machinery, which leads to caches and to much of the process.
_MACHINERY = frozenset(
    {"jax", "jaxlib", "jaxmx", "numpy", "asyncio", "concurrent", "logging", "threading", "typing"}
)
_JAX_ARRAYS = (jax.Array, jax.Ref, jax.ShapeDtypeStruct)
_per_class = functools.lru_cache(maxsize=1024)


@_per_class
def is_atom(kind: type) -> bool:
    """Whether the instances of a class are simple values, with nothing inside."""
    return issubclass(kind, _ATOMS) or kind is types.ModuleType


def is_machinery(class_or_function: Any) -> bool:
    return str(class_or_function.__module__).partition(".")[0] in _MACHINERY


@_per_class
def _is_array_class(kind: type) -> bool:
    protocols = ("__array__", "__jax_array__", "__dlpack__")
    return not is_atom(kind) and any(hasattr(kind, name) for name in protocols)


def is_array(value: Any) -> bool:
    """An array of any library. A NumPy scalar counts as a number."""
    kind: type = type(value)
    return _is_array_class(kind) or (is_machinery(kind) and isinstance(value, _JAX_ARRAYS))


def is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def is_node(value: Any) -> bool:
    return jax.tree_util.is_tree_node(type(value))


def walk(root: Any, skips: Callable[[Any], bool] = is_atom) -> Iterator[tuple[Any, Any]]:
    """All that `root` holds at any depth, itself first, each with the way to it.

    `skips` tells the classes whose instances are left out.
    """
    pending: list[tuple[Any, Any]] = [(root, None)]
    seen = {}  # keeps each value alive, and so its id its own
    while pending:
        value, trail = pending.pop()
        yield value, trail
        if id(value) not in seen and not _holds_only(value, skips):
            seen[id(value)] = value
            inside = [(x, (trail, step)) for step, x in parts(value) if not skips(type(x))]
            pending += reversed(inside)


def _holds_only(value: Any, is_plain: Callable[[Any], bool]) -> bool:
    """A quick way past long containers, such as a vocabulary or a list of tokens."""
    kind = type(value)
    if kind not in (list, tuple, set, dict):
        return False
    items = itertools.chain(value, value.values()) if kind is dict else value
    return all(map(is_plain, set(map(type, items))))


def _spell(trail: Any) -> str:
    steps = []
    while trail is not None:
        trail, step = trail
        steps.append(f".{step}" if isinstance(step, str) else repr(step))
    return "".join(reversed(steps))


def find(root: Any, wanted: Callable[[Any], bool] = is_array) -> str | None:
    """Where `root` holds a wanted value, such as `.layers[0].w`."""
    return next((_spell(trail) for value, trail in walk(root) if wanted(value)), None)


def refuse_arrays_in(leaf: Any, what: str, wanted: Callable[[Any], bool] = is_array) -> None:
    """Check a leaf that is about to be taken for a static value."""
    if (place := find(leaf, wanted)) is not None:
        raise JaxmxTypeError(
            f"{what} is a {type(leaf).__name__}, which is no pytree, but holds an array"
            f"{place and f' at {place[:200]}'}; keep its arrays in a dict, or register its class, "
            "as with jax.tree_util.register_dataclass"
        )


def class_data(kind: type) -> dict[str, Any]:
    """The attributes of a class and of its bases, without their methods and properties."""
    return {
        name: value
        for base in reversed(kind.__mro__[:-1])
        if not is_machinery(base)
        for name, value in vars(base).items()
        if not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__")
    }


def parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """What a value holds directly, each after an attribute's name or a list of one key."""
    kind: type = type(value)
    if is_atom(kind):
        return
    if issubclass(kind, type):
        yield from class_data(value).items()
    elif is_machinery(kind) and is_node(value):
        yield from (([place], leaf) for place, leaf in enumerate(jax.tree.leaves(value)))
    elif is_array(value):
        return
    elif is_machinery(kind) and not issubclass(kind, functools.partial):
        if callable(value) and hasattr(value, "__wrapped__"):
            yield "__wrapped__", value.__wrapped__
    else:
        yield from _built_in_parts(value)
        yield from _attributes(value)


def _built_in_parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | types.MappingProxyType):
        for key, item in list(value.items()):
            yield "keys()", key
            yield [key], item
    elif isinstance(value, list | tuple | set | frozenset | collections.deque | ValuesView):
        yield from (([place], item) for place, item in enumerate(list(value)))
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
        yield "__defaults__", value.__defaults__
        yield "__kwdefaults__", value.__kwdefaults__
    elif isinstance(value, types.MethodType):
        yield "__self__", value.__self__
        yield "__func__", value.__func__
    elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        yield "__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, weakref.ref):
        yield "__call__()", value()


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind: type = type(value)
    if kind in (list, tuple, dict):
        return
    found = class_data(kind)
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):  # it is empty
            found[slot.__name__] = slot.__get__(value)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    yield from found.items()


@_per_class
def _slots(kind: type) -> list[Any]:
    members = [x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values()]
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
