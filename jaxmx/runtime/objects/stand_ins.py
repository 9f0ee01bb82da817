"""An object that runs another's methods, and reports each attribute that they read or set."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from jaxmx import plain_objects
from jaxmx.runtime.objects.checks import MISSING


class NeedsRealObject(Exception):
    """The function does something that would not work the same on a stand-in."""


class StandIn:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keeps the real class's own hook, such as a registry of layers, from running."""

    def __del__(self) -> None:
        """The real object's resources are not this one's to close."""


def make(real: Any, read: Callable[[str], Any], write: Callable[[str, Any], None]) -> Any:
    """A stand-in for `real`, or None if its class keeps state that attributes do not show.

    `read` gives an attribute's value. For `read` and `write`, MISSING means that it has none.
    """
    kind: Any = type(real)
    base: Any = types.SimpleNamespace if isinstance(real, types.SimpleNamespace) else object
    if plain_objects.is_machinery(kind) or kind.__getattribute__ is not base.__getattribute__:
        return None

    def get(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        if name == "__reduce_ex__":  # a copy would have no attributes
            raise NeedsRealObject
        if name != "__dict__" and (code := _code_behind(real, name)) is not None:
            # A cached property is computed afresh, or it would keep a tracer.
            is_cached = isinstance(code, functools.cached_property)
            return code.func(self) if is_cached else code.__get__(self, kind)
        if (value := read(name)) is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return value

    members = {
        "__module__": kind.__module__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__getattribute__": get,
        "__setattr__": lambda _, name, value: write(name, value),
        "__delattr__": lambda _, name: write(name, MISSING),
    }
    try:
        # `type.__new__` does not run a metaclass's hooks.
        return base.__new__(type.__new__(type(kind), kind.__name__, (StandIn, kind), members))
    except TypeError:  # it is, or derives from, a class that is written in C
        return None


def is_stand_in(value: Any) -> bool:
    return StandIn in type(value).__mro__


def _code_behind(real: Any, name: str) -> Any:
    """The method or property that `real.name` goes through, if any."""
    found = inspect.getattr_static(real, name, None)
    is_of_class = any(vars(base).get(name, MISSING) is found for base in type(real).__mro__)
    is_slot = isinstance(found, types.MemberDescriptorType)
    return found if is_of_class and hasattr(type(found), "__get__") and not is_slot else None
