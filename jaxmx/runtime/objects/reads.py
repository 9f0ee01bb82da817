"""Tracing a function, and recording what it reads from its objects."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmx import jaxprs, plain_objects
from jaxmx.errors import JaxmxError, JaxmxTypeError
from jaxmx.runtime import arguments
from jaxmx.runtime.objects import checks, stand_ins
from jaxmx.runtime.objects.checks import MISSING, Check, Found

# Marks an input that was found only while tracing.
_held_p = core.Primitive("held_array")
_held_p.def_abstract_eval(lambda *, aval, number: aval)

# Which arrays become tracers. Code such as `x[self.mask]` or `int(self.size)` needs their values,
# so each attempt fixes more of them. If all fail, the function gets the real objects.
_ATTEMPTS: tuple[Callable[[Any], bool], ...] = (
    lambda array: True,
    lambda array: not isinstance(array, np.ndarray),
    lambda array: False,
)


class _Assignment(JaxmxTypeError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"the function stores a traced array in {place}, which would not outlast the call; "
            "return the array, and assign it outside jaxmx.jit"
        )


class Reads:
    """What one trace read from its objects."""

    def __init__(self) -> None:
        self.roots: list[Check] = []
        self.attributes: list[tuple[int, str, Check]] = []  # after the number of their object
        self.inputs: list[int] = []

    def arrays(self, objects: Sequence[Any]) -> list[Any] | None:
        """The arrays that the program takes after its arguments, or None if it does not fit."""
        found = self.repeat(objects)
        return None if found is None else [found[number] for number in self.inputs]

    def repeat(self, objects: Sequence[Any]) -> Found | None:
        found: Found = {}
        for check, value in zip(self.roots, objects, strict=True):
            if not check(value, found):
                return None
        for owner, name, check in self.attributes:
            if owner not in found or not check(checks.stored(found[owner], name), found):
                return None
        return found


Traced = tuple[core.ClosedJaxpr, Callable[[Sequence[Any]], Any], Reads]


def trace(
    call: Callable[..., Any], objects: Sequence[Any], receiver: Any, args: Any, kwargs: Any
) -> Traced:
    """Trace `call(stand-ins for objects, args, kwargs)`. `receiver` is a method's `self`."""
    for is_traced in _ATTEMPTS if objects else ():
        try:
            return _Recorder(objects, receiver, is_traced).trace(call, args, kwargs)
        except _Assignment:
            raise
        except Exception:  # one that the stand-ins did not cause comes again without them
            continue
    return _Recorder(objects, receiver, None).trace(call, args, kwargs)


def _with_held_inputs(closed: Any, reads: Reads) -> core.ClosedJaxpr:
    jaxpr = closed.jaxpr
    if not (held := [e for e in jaxpr.eqns if e.primitive is _held_p]):
        return closed
    reads.inputs = [e.params["number"] for e in held]
    jaxpr = jaxpr.replace(
        invars=[*jaxpr.invars, *(e.outvars[0] for e in held)],
        eqns=[e for e in jaxpr.eqns if e.primitive is not _held_p],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return closed.replace(jaxpr=jaxpr)


class _Recorder:
    def __init__(self, objects: Sequence[Any], receiver: Any, is_traced: Any) -> None:
        self._objects, self._receiver, self._is_traced = objects, receiver, is_traced
        self.reads, self._is_tracing = Reads(), True
        self._real: Found = {}  # by number, each array and object that was replaced
        self._replacements: dict[int, tuple[Any, Check]] = {}  # by the id of such a value
        # What the function has read, by the number of its object and its name.
        self._given: dict[tuple[int, str], Any] = {}
        self._copies: list[tuple[str, Any, Any, list[Any]]] = []  # with their layouts and items
        self._opening: set[int] = set()

    def trace(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            with core.take_current_trace() as self._trace:
                pass
            if self._is_traced is None:
                result = call(self._objects, args, kwargs)
                self._refuse_leaks()
                self.reads.roots = list(map(checks.same_throughout, self._objects))
                return result
            watched = [self._watch(value, type(value).__name__) for value in self._objects]
            self.reads.roots = [check for _, check in watched]
            result = call([given for given, _ in watched], args, kwargs)
            self._review(result)
            return result

        try:
            closed, _, rebuild = jaxprs.trace(recorded, args, kwargs)
        finally:
            self._is_tracing = False
        return _with_held_inputs(closed, self.reads), rebuild, self.reads

    def _watch(self, value: Any, place: str) -> tuple[Any, Check]:
        """What the function gets in place of `value`, and the check that later calls make."""
        kind: type = type(value)
        if id(value) in self._replacements:
            return self._replacements[id(value)]
        if plain_objects.is_atom(kind) or value is MISSING:
            return value, checks.same_value(value)
        if id(value) not in self._opening and (opened := checks.open_container(value)):
            return self._watch_items(value, opened, place)
        if plain_objects.is_array(value):
            return self._watch_array(value)
        has_arrays = plain_objects.find(value) is not None
        # Others stay themselves, since a function may tell them apart by identity.
        is_receiver = value is self._receiver and not checks.is_hashed_by_fields(value)
        is_watched = has_arrays or is_receiver or kind.__hash__ is None
        if is_watched and (replacement := self._stand_in(value, place)):
            return replacement
        if has_arrays:
            return value, checks.same_throughout(value)
        is_argument = any(value is each for each in self._objects)  # as under jax.jit, by its hash
        return value, (checks.same_value if is_argument else checks.same_settings)(value)

    def _watch_items(self, value: Any, opened: checks.Container, place: str) -> tuple[Any, Check]:
        self._opening.add(id(value))
        watched = [self._watch(item, place) for item in opened.items]
        self._opening.remove(id(value))
        items = [given for given, _ in watched]
        check = checks.same_items(type(value), opened.layout, [check for _, check in watched])
        if not _are_same(items, opened.items):
            value = opened.rebuild(items)
            if made := checks.open_container(value):
                self._copies.append((place, value, made.layout, list(made.items)))
        return value, check

    def _watch_array(self, array: Any) -> tuple[Any, Check]:
        aval = _aval(array)
        if aval is None or not self._is_traced(array):
            return array, checks.same_throughout(array)
        number = len(self._real)
        # The read may be inside a loop's body, but the input is the whole function's.
        with core.set_current_trace(self._trace):
            tracer = _held_p.bind(aval=jax.typeof(arguments.abstract(array)), number=number)

        def check(value: Any, found: Found) -> bool:
            found[number] = value
            return bool(_aval(value) == aval)

        self._real[number] = array
        return tracer, check

    def _stand_in(self, real: Any, place: str) -> tuple[Any, Check] | None:
        number, kind = len(self._real), type(real)

        def read(name: str) -> Any:
            value = checks.stored(real, name)
            if not self._is_tracing:  # a cache has kept the stand-in
                return value
            if (number, name) not in self._given:
                self._given[number, name], check = self._watch(value, f"{place}.{name}")
                self.reads.attributes.append((number, name, check))
            return self._given[number, name]

        def write(name: str, value: Any) -> None:
            if plain_objects.find(value, plain_objects.is_tracer) is not None:
                raise _Assignment(f"{place}.{name}")
            if plain_objects.find(value, stand_ins.is_stand_in) is not None:
                raise stand_ins.NeedsRealObject
            self._given.pop((number, name), None)
            delattr(real, name) if value is MISSING else setattr(real, name, value)

        if (stand_in := stand_ins.make(real, read, write)) is None:
            return None
        # `type(self).w` does not pass through the stand-in.
        shared = {
            name: checks.same_throughout(value)
            for name, value in plain_objects.class_data(kind).items()
            if plain_objects.find(value) is not None
        }

        def check(value: Any, found: Found) -> bool:
            if type(value) is not kind or found.setdefault(number, value) is not value:
                return False
            return not shared or all(x(getattr(kind, name), found) for name, x in shared.items())

        self._real[number] = real
        self._replacements[id(real)] = stand_in, check
        return stand_in, check

    def _review(self, result: Any) -> None:
        """Deal with what the function did to its objects."""
        self._refuse_leaks()
        for place, container, layout, items in self._copies:
            now: Any = checks.open_container(container)
            if now.layout != layout or not _are_same(now.items, items):
                new = [item for item in now.items if all(item is not old for old in items)]
                if plain_objects.find(new, plain_objects.is_tracer) is not None:
                    raise _Assignment(place)
                raise stand_ins.NeedsRealObject
        # `object.__setattr__` writes to the stand-in itself.
        is_bypassed = any(checks.stored(x, "__dict__") for x, _ in self._replacements.values())
        if is_bypassed or plain_objects.find(result, stand_ins.is_stand_in) is not None:
            raise stand_ins.NeedsRealObject
        # As under jax.jit, an effect such as `self.traces += 1` happens only when tracing.
        self.reads.attributes = [
            (owner, name, check)
            for owner, name, check in self.reads.attributes
            if check(checks.stored(self._real[owner], name), {})
        ]
        found = self.reads.repeat(self._objects)
        if found is None or found.keys() != self._real.keys():
            raise stand_ins.NeedsRealObject

    def _refuse_leaks(self) -> None:
        for value in self._objects:
            if (place := plain_objects.find(value, plain_objects.is_tracer)) is not None:
                raise _Assignment(type(value).__name__ + place)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _aval(value: Any) -> Any:
    """The abstract value of an array that a program can take, or else None."""
    if not plain_objects.is_array(value) or not jaxprs.is_dynamic(value):
        return None
    try:
        return arguments.kind_of(value)
    except JaxmxError:
        return None
