"""A call's signature: all that tracing depends on."""

import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmx import jaxprs, plain_objects, wide_integers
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
        is_static = type(other) is _Static
        return is_static and type(self.value) is type(other.value) and self.value == other.value


class _Object(_Static):
    """A static leaf that may hold arrays. `jaxmx.runtime.objects` tells two of one class apart."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Object and type(self.value) is type(other.value)


_STATIC_KINDS = frozenset({_Static, _Object})


def flatten(tree: Any) -> tuple[Any, list[Any], Sequence[Any]]:
    """Return the signature of some arguments, their dynamic leaves, and their objects."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    kinds = [leaf.aval if type(leaf) is ConcreteArray else kind_of(leaf) for leaf in leaves]
    signature = (trace_context(), structure, *kinds)
    if _STATIC_KINDS.isdisjoint(map(type, kinds)):
        return signature, leaves, ()
    leaves = [x for x, kind in zip(leaves, kinds, strict=True) if type(kind) not in _STATIC_KINDS]
    return signature, leaves, [kind.value for kind in kinds if type(kind) is _Object]


def with_objects(tree: Any, objects: Iterable[Any]) -> Any:
    """The same arguments, with others in place of the objects that `flatten` gives."""
    remaining = iter(objects)

    def replace(leaf: Any) -> Any:
        is_object = not jaxprs.is_dynamic(leaf) and type(kind_of(leaf)) is _Object
        return next(remaining) if is_object else leaf

    return jax.tree.map(replace, tree)


def is_simple(value: Any) -> bool:
    """Whether a static value needs no watching for arrays."""
    kind: type = type(value)
    if plain_objects.is_atom(kind):
        return True
    if kind is types.FunctionType:
        return value.__closure__ is None
    if kind is type:
        return plain_objects.is_machinery(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_simple, value))
    return callable(value) and plain_objects.is_machinery(kind) and not plain_objects.is_node(value)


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


def kind_of(leaf: Any) -> Any:
    """A dynamic leaf's abstract value, or the leaf itself as a static one."""
    if not jaxprs.is_dynamic(leaf):
        value = unwrap(leaf)
        return _Static(value) if is_simple(value) else _Object(value)
    if hasattr(leaf, "dtype"):
        wide_integers.check(leaf, "an argument")
    if isinstance(aval := getattr(leaf, "aval", None), jax.core.ShapedArray):
        return aval
    if not hasattr(leaf, "dtype"):
        try:
            return jax.typeof(leaf.__jax_array__() if hasattr(leaf, "__jax_array__") else leaf)
        except OverflowError:
            raise JaxmxValueError(
                f"an integer argument of {leaf.bit_length()} bits does not fit "
                f"{jax.typeof(0).dtype}; make it a float or static, or turn on jax_enable_x64"
            ) from None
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
    return jaxprs.bare(kind_of(leaf))


def check_hashable(signature: Any) -> None:
    for kind in signature[2:]:
        if type(kind) not in _STATIC_KINDS:
            continue
        # Only an object goes by what it holds. Data that was declared static must have a hash.
        is_data = plain_objects.is_array(kind.value) or type(kind.value) in (list, dict, set)
        try:
            hash(kind.value if is_data else kind)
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
            x if type(x) in _STATIC_KINDS else f"{x.dtype}{list(x.shape)}" for x in (found, wanted)
        )
        if found != wanted:
            found, wanted = (getattr(x, "value", x) for x in (found, wanted))
            raise JaxmxTypeError(f"compiled with {wanted} as leaf {number}, but given {found}")
