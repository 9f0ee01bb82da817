"""Ways for an object that is no pytree to hold an array, each with a way to read it back."""

import collections
import dataclasses
import functools
import types

import jax


@dataclasses.dataclass
class Plain:
    w: object

    def get(self):
        return self.w


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: object


class Slotted:
    __slots__ = ("__w", "unset")

    def __init__(self, w):
        self.__w = w

    def get(self):
        return self.__w


class Named:
    """Equal to any other, whatever its array."""

    def __init__(self, w):
        self.w, self.itself = w, self

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, Named)


class Attributes(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _first(x):
    return x


HOLDERS = {
    "dataclass": (Plain, lambda x: x.w),
    "frozen": (Frozen, lambda x: x.w),
    "slots": (Slotted, lambda x: x.get()),
    "own hash": (Named, lambda x: x.itself.w),
    "namespace": (lambda w: types.SimpleNamespace(w=w), lambda x: x.w),
    "nested": (lambda w: Plain({"a": [(Plain(w),)]}), lambda x: x.w["a"][0][0].w),
    "class attribute": (lambda w: type("Layer", (), {"w": w})(), lambda x: x.w),
    "class": (lambda w: type("Layer", (), {"w": w}), lambda x: x.w),
    "dict subclass": (lambda w: Attributes(w=w), lambda x: x.w),
    "user dict": (lambda w: collections.UserDict(w=w), lambda x: x["w"]),
    "mapping proxy": (lambda w: types.MappingProxyType({"w": w}), lambda x: x["w"]),
    "deque": (lambda w: collections.deque([w]), lambda x: x[0]),
    "bound method": (lambda w: Plain(w).get, lambda x: x()),
    "partial": (lambda w: functools.partial(_first, x=w), lambda x: x()),
    "closure": (lambda w: lambda: w, lambda x: x()),
    "jitted closure": (lambda w: jax.jit(lambda: w), lambda x: x()),
}
