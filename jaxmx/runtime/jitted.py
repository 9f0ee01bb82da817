"""`jaxmx.jit`: trace a function for each signature, compile it with IREE, and call it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.jax_private.tracing import is_outside_transformations
from jaxmx.lowering.iree.program import Program
from jaxmx.runtime import arguments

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
        self._runs: dict[Any, Callable[[list[Any]], Any]] = {}
        self._compiling = threading.RLock()

    def __reduce__(self) -> Any:
        """Copies and pickles leave compiled modules behind. A decorated function goes by name."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Jitted, (self._function, *self._options))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_outside_transformations():
            return self._inline(args, kwargs)
        signature, leaves = self._flatten(args, kwargs)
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
        from jaxmx.runtime.choosing import choose_target
        from jaxmx.runtime.stages import Lowered

        expected, _ = self._flatten(args, kwargs)
        args, kwargs = self._static.wrap(args, kwargs)
        donated = self._donated.leaf_numbers(args, kwargs)
        args, kwargs = jax.tree.map(arguments.abstract, (args, kwargs))
        closed, _, rebuild = jaxprs.trace(self._call_unwrapped, args, kwargs)

        def flatten(args: Any, kwargs: Any) -> list[Any]:
            signature, leaves = self._flatten(args, kwargs)
            arguments.check_same(signature, expected)
            return leaves

        program = Program.from_jaxpr(closed, donated)
        return Lowered(program, choose_target(self._target), self._kernels, flatten, rebuild)

    def _flatten(self, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        static = self._static
        return arguments.flatten(static.wrap(args, kwargs) if static.any else (args, kwargs))

    def _compile(self, signature: Any, args: Any, kwargs: Any) -> Callable[[list[Any]], Any]:
        arguments.check_hashable(signature)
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
        unwrap = arguments.unwrap
        return self._function(*map(unwrap, args), **{k: unwrap(v) for k, v in kwargs.items()})


class _Method(functools.partial):
    """A jitted function bound to an instance."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]
