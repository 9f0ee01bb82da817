"""The one list of workarounds, and the switch with which tests turn one off.

A workaround is a lowering rule (`rules.py`), a pass over a jaxpr or over MLIR, or a flag of the
compiler. Each has a program in tests/workarounds that fails without it.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

from jaxmx.errors import CompileError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Workaround:
    name: str
    primitives: tuple[str, ...] = ()  # those that it knows by name
    second_try: bool = False  # used only after IREE has failed once, since it makes slower code

    @property
    def is_on(self) -> bool:
        return _off.get() is not self


WORKAROUNDS: dict[str, Workaround] = {}
_off: contextvars.ContextVar[Workaround | None] = contextvars.ContextVar("off", default=None)


def register(name: str, *primitives: str, second_try: bool = False) -> Workaround:
    assert name not in WORKAROUNDS, f"two workarounds are named {name}"
    WORKAROUNDS[name] = Workaround(name, primitives, second_try)
    return WORKAROUNDS[name]


def name_of(function: Callable[..., Any]) -> str:
    """Its file and its own name, such as `indexing._gather`."""
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def workaround_pass(
    *primitives: str, second_try: bool = False, without: Callable[..., Any] = lambda *_: None
) -> Callable[[Function], Function]:
    """Register a function as a workaround. While it is off, `without` is called in its place."""

    def decorate(function: Function) -> Function:
        entry = register(name_of(function), *primitives, second_try=second_try)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            return (function if entry.is_on else without)(*arguments)

        return cast(Function, run)

    return decorate


def check_primitives(known: Collection[str]) -> None:
    """A workaround for a name that JAX lacks would never apply, and results would be wrong."""
    for entry in list(WORKAROUNDS.values()):
        if unknown := [name for name in entry.primitives if name not in known]:
            raise CompileError(
                f"this JAX has no primitive named {', '.join(unknown)}, which jaxmx's workaround "
                f"{entry.name} expects; upgrade jaxmx, or install an earlier JAX"
            )


@contextlib.contextmanager
def switched_off(name: str) -> Iterator[None]:
    """For tests: lower and compile without this workaround."""
    token = _off.set(WORKAROUNDS[name])
    try:
        yield
    finally:
        _off.reset(token)


def which_is_off() -> Workaround | None:
    return _off.get()
