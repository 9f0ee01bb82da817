"""A call's signature: all that tracing depends on."""

import inspect
from typing import Any

import jax
import numpy as np

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.jax_private.host_arrays import ConcreteArray
from jaxmx.jax_private.tracing import trace_context
from jaxmx.runtime.sharded import refuse_sharded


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


def flatten(tree: Any) -> tuple[Any, list[Any]]:
    """Return the signature of some arguments, and their dynamic leaves."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    kinds = [leaf.aval if type(leaf) is ConcreteArray else _kind(leaf) for leaf in leaves]
    if _Static in map(type, kinds):
        leaves = [x for x, kind in zip(leaves, kinds, strict=True) if type(kind) is not _Static]
    return (trace_context(), structure, *kinds), leaves


def unwrap(value: Any) -> Any:
    return value.value if type(value) is _Static else value


class Selection:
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
    if isinstance(aval := getattr(leaf, "aval", None), jax.core.ShapedArray):
        return aval
    if not hasattr(leaf, "dtype"):
        return jax.typeof(leaf.__jax_array__() if hasattr(leaf, "__jax_array__") else leaf)
    if isinstance(leaf, np.ma.MaskedArray):
        raise JaxmxTypeError("a masked array would lose its mask; pass array.filled()")
    dtype = leaf.dtype.newbyteorder("=") if hasattr(leaf.dtype, "newbyteorder") else leaf.dtype
    if isinstance(dtype, np.dtype) and (dtype.kind in "MmOSTU" or dtype.names):
        raise JaxmxTypeError(f"an argument of dtype {leaf.dtype} is no JAX array")
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    weak_type = getattr(leaf, "weak_type", False)
    return jax.typeof(jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak_type))


def abstract(leaf: Any) -> Any:
    if not jaxprs.is_dynamic(leaf):
        return leaf
    if getattr(leaf, "sharding", None) is not None and not isinstance(leaf, jax.core.Tracer):
        refuse_sharded(leaf)
    return jaxprs.bare(_kind(leaf))


def check_hashable(signature: Any) -> None:
    for kind in signature[2:]:
        try:
            hash(kind)
        except TypeError:
            raise JaxmxTypeError(
                "a static argument, or a leaf that is no array, must be hashable, but "
                f"{type(kind.value).__name__} is not"
            ) from None


def check_same(signature: Any, expected: Any) -> None:
    if signature[1] != expected[1]:
        raise JaxmxTypeError(f"compiled for the arguments {expected[1]}, but given {signature[1]}")
    for number, (found, wanted) in enumerate(zip(signature[2:], expected[2:], strict=True)):
        found, wanted = (
            x if type(x) is _Static else f"{x.dtype}{list(x.shape)}" for x in (found, wanted)
        )
        if found != wanted:
            found, wanted = (getattr(x, "value", x) for x in (found, wanted))
            raise JaxmxTypeError(f"compiled with {wanted} as leaf {number}, but given {found}")
