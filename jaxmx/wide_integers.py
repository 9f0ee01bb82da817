"""64-bit integers, which JAX cuts to 32 bits without a word unless its x64 mode is on."""

import collections
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxmx import jaxprs, plain_objects
from jaxmx.errors import JaxmxValueError

_NARROWED = {"i": np.dtype(np.int32), "u": np.dtype(np.uint32)}


def is_narrowed(dtype: Any) -> bool:
    is_wide = isinstance(dtype, np.dtype) and dtype.itemsize == 8 and dtype.kind in _NARROWED
    return is_wide and not jax.enable_x64.value


def check_fits(values: np.ndarray, dtype: np.dtype, what: str, advice: str = "") -> None:
    if dtype.kind in "iu" and values.size:
        limits = np.iinfo(dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not limits.min <= extreme <= limits.max:
                raise JaxmxValueError(f"{what} holds {extreme}, which does not fit {dtype}{advice}")


def check(array: Any, what: str) -> None:
    """Refuse an array that tracing would change. One without values passes."""
    if not is_narrowed(array.dtype) or isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
        return
    if not (isinstance(array, jax.Array) and array.is_deleted()):
        advice = "; cast it, keep it out of the function, or turn on jax_enable_x64"
        check_fits(np.asarray(array), _NARROWED[array.dtype.kind], what, advice)


def check_closures(closed: ClosedJaxpr, sources: Any) -> None:
    """Refuse a trace that has cut a NumPy value which `sources`, its functions, can reach.

    JAX keeps no note of the original, so it is recognised by what is left of it.
    """
    if jax.enable_x64.value:
        return
    constants = collections.defaultdict(list)
    for constant in map(np.asarray, _numpy_constants(closed)):
        if constant.dtype in _NARROWED.values():
            constants[constant.size].append(constant.ravel())
    for value in _reachable(sources) if constants else ():
        is_wide = isinstance(value, np.ndarray | np.generic) and is_narrowed(value.dtype)
        if is_wide and value.size in constants:
            cut = np.asarray(value).astype(_NARROWED[value.dtype.kind]).ravel()
            if any(np.array_equal(cut, constant) for constant in constants[value.size]):
                check(value, "a value that the function closes over")


def _numpy_constants(closed: ClosedJaxpr) -> Iterator[Any]:
    atoms: list[Any] = list(closed.jaxpr.outvars)
    constants = list(closed.consts)
    for equation in jaxprs.all_equations(closed):
        atoms += equation.invars
        constants += getattr(jaxprs.called_jaxpr(equation), "consts", ())
    yield from (x for x in constants if isinstance(x, np.ndarray))
    literals: list[Any] = [atom for atom in atoms if isinstance(atom, Literal)]
    for literal in literals:
        if literal.aval.dtype in _NARROWED.values():
            yield np.asarray(literal.val, literal.aval.dtype)


def _reachable(root: Any) -> Iterator[Any]:
    """All that `root` holds, and the globals that its functions name."""
    pending, seen = [root], set()
    while pending:
        values, pending = pending, []
        for value, _ in plain_objects.walk(values, _is_python_atom):
            yield value
            if type(value) is types.FunctionType and value not in seen:
                seen.add(value)
                if not plain_objects.is_machinery(value):
                    names = _names(value.__code__) & value.__globals__.keys()
                    pending += [value.__globals__[name] for name in names]


def _is_python_atom(kind: type) -> bool:
    return plain_objects.is_atom(kind) and not issubclass(kind, np.generic)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
