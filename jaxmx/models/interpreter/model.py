"""One traced call of a model, ready for the interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError
from jaxmx.models.interpreter import (  # noqa: F401 (they add rules)
    control_flow,
    custom_rules,
    dots,
    sources,
    windows,
)
from jaxmx.models.interpreter.evaluation import Interpreter, Use
from jaxmx.models.interpreter.packed import Packed, abstract
from jaxmx.models.paths import path_name
from jaxmx.primitives.carried_stacks import carry_updated_stacks
from jaxmx.tensor import MXTensor, is_mx


def is_array(leaf: Any) -> bool:
    """Python's numbers are left as they are, so that flags and sizes work as they did."""
    is_number = isinstance(leaf, bool | int | float | complex) and not isinstance(leaf, np.generic)
    return is_mx(leaf) or (jaxprs.is_dynamic(leaf) and not is_number)


def _is_array_like(leaf: Any) -> bool:
    return not isinstance(leaf, jax.Array) and hasattr(leaf, "__jax_array__")


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A tree's arrays and MXTensors, and a function that rebuilds the tree around others."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_mx)
    static = {place: leaf for place, leaf in enumerate(leaves) if not is_array(leaf)}
    places = range(len(leaves))

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        filled = [static[i] if i in static else next(remaining) for i in places]
        return jax.tree.unflatten(structure, filled)

    return [leaf for place, leaf in enumerate(leaves) if place not in static], rebuild


def check_callable(fn: Any) -> None:
    if not callable(fn):
        raise JaxmxTypeError(f"fn must be a function, not {type(fn).__name__}")


def as_packed(t: MXTensor, name: str = "") -> Packed:
    return Packed(t, name, (t.dtype,))


class Model:
    """`fn(*args, **kwargs)` as a jaxpr. `names` are those of the first argument's arrays."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> None:
        check_callable(fn)
        arrays, rebuild = split_arrays((tuple(args), dict(kwargs or {})))
        self.inputs = [x.__jax_array__() if _is_array_like(x) else x for x in arrays]
        first = jax.tree.leaves_with_path(args[0], is_leaf=is_mx) if args else []
        self.names = [path_name(path) for path, leaf in first if is_array(leaf)]
        self.leaves = dict(zip(self.names, self.inputs, strict=False))

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = rebuild(arrays)
            result = fn(*args, **kwargs)
            jaxprs.refuse_hidden_tracers(result, (args, kwargs))
            outputs, self._rebuild_outputs = split_arrays(result)
            outputs, self._output_structure = jax.tree.flatten(outputs)
            return outputs

        flat.__name__ = self.name = getattr(fn, "__name__", "function")
        traced = jax.make_jaxpr(flat)(*map(abstract, self.inputs))
        self.jaxpr = carry_updated_stacks(traced, through_remat=False)
        self.sources = sources.of_inputs(self.jaxpr, self.names)

    def run(self, interpreter: Interpreter, inputs: Sequence[Any]) -> Any:
        """The function's result, for inputs of the traced shapes that may be packed."""
        others = len(inputs) - len(self.names)
        named = zip(inputs, self.names + [""] * others, strict=True)
        values = [as_packed(x, name) if is_mx(x) else x for x, name in named]
        given = {id(value): x for value, x in zip(values, inputs, strict=True) if is_mx(x)}
        outputs = [
            given[id(y)] if id(y) in given else interpreter.decode(y, "the function returns it")
            for y in interpreter(self.jaxpr, values, self.sources)
        ]
        return self._rebuild_outputs(jax.tree.unflatten(self._output_structure, outputs))

    def uses(self, inputs: Sequence[Any]) -> set[Use]:
        """What the function would do with each leaf. Nothing is computed."""
        interpreter = Interpreter()

        def run(inputs: Sequence[Any]) -> None:
            self.run(interpreter, inputs)

        jax.eval_shape(run, list(inputs))
        return interpreter.uses
