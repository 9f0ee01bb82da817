"""`jaxmx.jit`: trace a function for each signature, compile it with IREE, and call it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.jax_private import ConcreteArray, is_outside_transformations, trace_context
from jaxmx.lowering.program import Program
from jaxmx.lowering.targets import target_name
from jaxmx.runtime.sharded import refuse_sharded

MOST_SIGNATURES = 256  # for each function; the disk cache still has those that are dropped


def jit(
    f: Callable[..., Any] | None = None,
    target: str = "auto",
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    kernels: bool = True,
) -> Any:
    """As `jax.jit`, but compiled by IREE, with generated kernels for jaxmx's primitives.

    `target` is auto, cpu, sm_80, sm_86 or sm_89. With `kernels=False`, IREE compiles the portable
    StableHLO instead. Leaves that are neither arrays nor numbers are static.
    """
    target = target_name(target, also=("auto",))
    options = (target, static_argnums, static_argnames, donate_argnums, kernels)
    return (lambda f: Jitted(f, *options)) if f is None else Jitted(f, *options)


class _Static:
    """A leaf that stands for a static argument. 1, 1.0 and True are different ones."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: Any) -> bool:
        is_static = isinstance(other, _Static)
        return is_static and type(self.value) is type(other.value) and self.value == other.value


class Jitted:
    """A function under `jaxmx.jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str,
        static_argnums: Any,
        static_argnames: Any,
        donate_argnums: Any,
        kernels: bool,
    ) -> None:
        if not callable(function):
            raise JaxmxTypeError(f"jaxmx.jit needs a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._kernels = function, target, kernels
        self._static = _Selection(function, "static", static_argnums, static_argnames)
        self._donated = _Selection(function, "donate", donate_argnums, ())
        if both := self._static.numbers & self._donated.numbers:
            raise JaxmxValueError(f"arguments {sorted(both)} cannot be both static and donated")
        self._runs: dict[Any, Callable[[list[Any]], Any]] = {}
        self._compiling = threading.RLock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_outside_transformations():
            return self._inline(args, kwargs)
        signature, leaves = self._flatten(args, kwargs)
        try:
            run = self._runs[signature]
        except (KeyError, TypeError):
            run = self._compile(signature, args, kwargs)
        return run(leaves)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Trace and lower for these arrays or ShapeDtypeStructs. This needs no device."""
        from jaxmx.runtime.devices import choose_target
        from jaxmx.runtime.stages import Lowered

        expected, _ = self._flatten(args, kwargs)
        args, kwargs = self._static.wrap(args, kwargs)
        donated = self._donated.leaf_numbers(args, kwargs)
        args, kwargs = jax.tree.map(_abstract, (args, kwargs))
        closed, _, rebuild = jaxprs.trace(self._call_unwrapped, args, kwargs)

        def flatten(args: Any, kwargs: Any) -> list[Any]:
            signature, leaves = self._flatten(args, kwargs)
            _check_same(signature, expected)
            return leaves

        program = Program.from_jaxpr(closed, donated)
        return Lowered(program, choose_target(self._target), self._kernels, flatten, rebuild)

    def _flatten(self, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """All that tracing depends on, and the dynamic leaves."""
        tree = self._static.wrap(args, kwargs) if self._static.any else (args, kwargs)
        leaves, structure = jax.tree_util.tree_flatten(tree)
        kinds = [leaf.aval if type(leaf) is ConcreteArray else _kind(leaf) for leaf in leaves]
        if _Static in map(type, kinds):
            leaves = [x for x, kind in zip(leaves, kinds, strict=True) if type(kind) is not _Static]
        return (trace_context(), structure, *kinds), leaves

    def _compile(self, signature: Any, args: Any, kwargs: Any) -> Callable[[list[Any]], Any]:
        for kind in signature[2:]:
            _check_hashable(kind)
        with self._compiling:
            if signature not in self._runs:
                run = self.lower(*args, **kwargs).compile()._run
                if len(self._runs) >= MOST_SIGNATURES:
                    del self._runs[next(iter(self._runs))]
                self._runs[signature] = run
            return self._runs[signature]

    def _inline(self, args: Any, kwargs: Any) -> Any:
        leaves, rebuild = jaxprs.split_static(self._static.wrap(args, kwargs))
        args, kwargs = rebuild([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves])
        return self._call_unwrapped(*args, **kwargs)

    def _call_unwrapped(self, /, *args: Any, **kwargs: Any) -> Any:
        def unwrap(value: Any) -> Any:
            return value.value if type(value) is _Static else value

        return self._function(*map(unwrap, args), **{k: unwrap(v) for k, v in kwargs.items()})


class _Method(functools.partial):  # type: ignore[type-arg]
    """A jitted function bound to an instance."""

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


class _Selection:
    """Some of a function's arguments, whether they are given by position or by name."""

    def __init__(self, function: Any, option: str, numbers: Any, names: Any) -> None:
        self.numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self.names = {names} if isinstance(names, str) else set(names or ())
        self.any = bool(self.numbers or self.names)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some builtins have no signature
            return
        kinds = {parameter.kind for parameter in parameters}
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            for number in self.numbers - set(range(-len(positional), len(positional))):
                raise JaxmxValueError(
                    f"{option}_argnums has {number!r}, but the function takes {len(positional)} "
                    "positional arguments"
                )
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in self.names - {parameter.name for parameter in parameters}:
                raise JaxmxValueError(f"{option}_argnames has {name!r}, which is no parameter")
        for number, name in enumerate(positional):
            if number in self.numbers or name in self.names:
                self.numbers.add(number)
                self.names.add(name)

    def wrap(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Turn each selected argument into one static leaf."""
        numbers, count = self.numbers, len(args)
        return (
            tuple(
                _Static(x) if i in numbers or i - count in numbers else x
                for i, x in enumerate(args)
            ),
            {name: _Static(x) if name in self.names else x for name, x in kwargs.items()},
        )

    def leaf_numbers(self, args: Any, kwargs: dict[str, Any]) -> list[int]:
        """Which of a call's dynamic leaves belong to the selected arguments."""
        marked = jax.tree.leaves(self.wrap(args, kwargs), is_leaf=lambda x: type(x) is _Static)
        originals = {id(x) for x in (*args, *kwargs.values())}
        flags: list[bool] = []
        for leaf in marked:
            selected = type(leaf) is _Static and id(leaf) not in originals
            flags += [selected] * len(jaxprs.split_static(leaf.value if selected else leaf)[0])
        return [number for number, selected in enumerate(flags) if selected]


def _kind(leaf: Any) -> Any:
    """A dynamic leaf's abstract value, or the leaf itself as a static one."""
    if not jaxprs.is_dynamic(leaf):
        return leaf if type(leaf) is _Static else _Static(leaf)
    if not hasattr(leaf, "dtype") or isinstance(leaf, jax.Array):
        return jax.typeof(leaf)
    try:
        dtype = leaf.dtype.newbyteorder("=") if hasattr(leaf.dtype, "newbyteorder") else leaf.dtype
        weak_type = getattr(leaf, "weak_type", False)
        return jax.typeof(jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak_type))
    except TypeError as error:
        raise JaxmxTypeError(f"an argument of dtype {leaf.dtype} is no JAX array") from error


def _abstract(leaf: Any) -> Any:
    if not jaxprs.is_dynamic(leaf):
        return leaf
    if getattr(leaf, "sharding", None) is not None and not isinstance(leaf, jax.core.Tracer):
        refuse_sharded(leaf)
    return jaxprs.bare(_kind(leaf))


def _check_hashable(kind: Any) -> None:
    try:
        hash(kind)
    except TypeError:
        raise JaxmxTypeError(
            f"a static argument, or a leaf that is no array, must be hashable, but "
            f"{type(kind.value).__name__} is not"
        ) from None


def _check_same(signature: Any, expected: Any) -> None:
    if signature[1] != expected[1]:
        raise JaxmxTypeError(f"compiled for the arguments {expected[1]}, but given {signature[1]}")
    for number, (found, wanted) in enumerate(zip(signature[2:], expected[2:], strict=True)):
        found, wanted = (
            x if type(x) is _Static else f"{x.dtype}{list(x.shape)}" for x in (found, wanted)
        )
        if found != wanted:
            found, wanted = (getattr(x, "value", x) for x in (found, wanted))
            raise JaxmxTypeError(f"compiled with {wanted} as leaf {number}, but given {found}")
