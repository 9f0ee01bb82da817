"""`jaxmx.jit`: trace a function for each signature, compile it with IREE, and call it."""

import functools
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmx import jaxprs, plain_objects, wide_integers
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.jax_private.tracing import is_outside_transformations
from jaxmx.lowering.iree.program import Program
from jaxmx.runtime import arguments
from jaxmx.runtime.objects import checks, reads, wrappers
from jaxmx.runtime.objects.variants import Run, Variants

MOST_SIGNATURES = 256  # for each function; the disk cache still has those that are dropped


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
        self._static = arguments.Selection(function, "static", static_argnums, static_argnames)
        self._donated = arguments.Selection(function, "donate", donate_argnums, ())
        if both := self._static.numbers & self._donated.numbers:
            raise JaxmxValueError(f"arguments {sorted(both)} cannot be both static and donated")
        self._options = (target, static_argnums, static_argnames, donate_argnums, kernels)
        self._has_object, self._is_method = _has_object(function), False
        self._runs: dict[Any, Run] = {}
        self._variants = Variants(MOST_SIGNATURES)  # for calls that have objects
        self._compiling = threading.RLock()

    def __reduce__(self) -> Any:
        """Copies and pickles leave compiled modules behind. A decorated function goes by name."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Jitted, (self._function, *self._options))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        self._is_method = True
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_outside_transformations():
            return self._inline(args, kwargs)
        signature, leaves, objects = self._flatten(args, kwargs)
        if objects:
            return self._call_with_objects(signature, leaves, objects, args, kwargs)
        try:
            run = self._runs[signature]
        except (KeyError, TypeError):
            run = None
        if run is None:
            # Outside the handler, so that an error in tracing has no KeyError for its context.
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return self._inline(args, kwargs)
            run = self._compile(signature, args, kwargs)
        return run(leaves)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trace and lower for these arrays or ShapeDtypeStructs. This needs no device."""
        return self._lower(args, kwargs)[0]

    def _lower(self, args: Any, kwargs: Any) -> tuple[Any, reads.Reads]:
        from jaxmx.runtime.choosing import choose_target
        from jaxmx.runtime.stages import Lowered

        expected, leaves, objects = self._flatten(args, kwargs)
        receiver = args[0] if self._is_method and args else _receiver(self._function)
        args, kwargs = self._static.wrap(args, kwargs)
        donated = self._donated.leaf_numbers(args, kwargs)
        args, kwargs = jax.tree.map(arguments.abstract, (args, kwargs))
        closed, rebuild, read = reads.trace(self._call_traced, objects, receiver, args, kwargs)
        wide_integers.check_closures(closed, (self._function, objects))

        def flatten(args: Any, kwargs: Any) -> list[Any]:
            signature, leaves, objects = self._flatten(args, kwargs)
            arguments.check_same(signature, expected)
            if (held := read.arrays(objects)) is None:
                raise JaxmxTypeError(
                    "compiled for an object that differed in more than its arrays' values"
                )
            return leaves + held

        target = choose_target(self._target)
        program = Program.from_jaxpr(closed, donated).for_target(target)
        # `flatten` takes a jax.Array by its type alone, so these are checked in each call.
        wide = [
            place
            for place, leaf in enumerate(leaves)
            if wide_integers.is_narrowed(arguments.kind_of(leaf).dtype)
        ]
        return Lowered(program, target, self._kernels, flatten, rebuild, wide), read

    def _flatten(self, args: Any, kwargs: Any) -> tuple[Any, list[Any], Sequence[Any]]:
        static = self._static
        flat = arguments.flatten(static.wrap(args, kwargs) if static.any else (args, kwargs))
        return (flat[0], flat[1], [self._function, *flat[2]]) if self._has_object else flat

    def _compile(self, signature: Any, args: Any, kwargs: Any) -> Run:
        arguments.check_hashable(signature)
        with self._compiling:
            if signature not in self._runs:
                run = self.lower(*args, **kwargs).compile()._run
                if len(self._runs) >= MOST_SIGNATURES:
                    del self._runs[next(iter(self._runs))]
                self._runs[signature] = run
            return self._runs[signature]

    def _call_with_objects(
        self, signature: Any, leaves: list[Any], objects: Sequence[Any], args: Any, kwargs: Any
    ) -> Any:
        if (found := self._variants.find(signature, objects)) is None:
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return self._inline(args, kwargs)
            arguments.check_hashable(signature)
            with self._compiling:
                if (found := self._variants.find(signature, objects)) is None:
                    lowered, read = self._lower(args, kwargs)
                    found = lowered.compile()._run, read.arrays(objects) or []
                    self._variants.add(signature, read, found[0])
        run, held = found
        return run(leaves + held)

    def _inline(self, args: Any, kwargs: Any) -> Any:
        leaves, rebuild = jaxprs.split_static(self._static.wrap(args, kwargs))
        for leaf in leaves:
            arguments.kind_of(leaf)  # refuses what a call would
        args, kwargs = rebuild([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves])
        return _call_unwrapped(self._function, args, kwargs)

    def _call_traced(self, objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        function, *others = objects if self._has_object else (self._function, *objects)
        if others:
            args, kwargs = arguments.with_objects((args, kwargs), others)
        return _call_unwrapped(function, args, kwargs)


def _call_unwrapped(function: Any, args: Any, kwargs: Any) -> Any:
    unwrap = arguments.unwrap
    return function(*map(unwrap, args), **{k: unwrap(v) for k, v in kwargs.items()})


def _receiver(function: Any) -> Any:
    """The `self` of a bound method or of a callable object."""
    function = wrappers.unwrapped(function)
    if isinstance(function, functools.partial):
        return _receiver(function.func)
    return function.__self__ if isinstance(function, types.MethodType) else function


def _has_object(function: Any) -> bool:
    """Whether a function comes with an object whose arrays can be replaced between calls."""
    function = wrappers.unwrapped(function)
    if isinstance(function, Jitted):
        return function._has_object
    if isinstance(function, functools.partial):
        bound = [*function.args, *function.keywords.values()]
        # A bound array or pytree is closed over, as under jax.jit.
        plain = [x for x in bound if not plain_objects.is_array(x) and not plain_objects.is_node(x)]
        return any(map(_has_object, [function.func, *plain]))
    owner = _receiver(function)
    if isinstance(owner, types.FunctionType) or arguments.is_simple(owner):
        return False
    # Modules of Equinox and of Flax's Linen never change.
    if plain_objects.is_node(owner):
        return not getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
    return not checks.is_hashed_by_fields(owner) or plain_objects.find(owner) is not None


class _Method(functools.partial):
    """A jitted function bound to an instance."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]
