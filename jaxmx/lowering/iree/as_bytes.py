"""Rewriting a jaxpr so that each float of 8 bits or fewer is a uint8 code.

IREE lacks these types on CUDA and converts some values wrongly on the CPU, so it never sees one.
An operation that only moves elements moves the codes. Any other computes in f32 and rounds back.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.extend.core.primitives import closed_call_p

from jaxmx import jaxprs
from jaxmx.lowering.iree.workarounds.registry import workaround_pass
from jaxmx.small_floats import decode, encode, is_small

_MOVES = (
    "broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather name "
    "optimization_barrier reshape rev scatter select_n slice split squeeze stack "
    "stop_gradient tile transpose unstack"
)
_ARITHMETIC_SCATTERS = {
    f"scatter-{name}": getattr(lax, f"scatter_{name}")
    for name in ("add", "sub", "mul", "min", "max")
}


@workaround_pass(*_MOVES.split(), *_ARITHMETIC_SCATTERS, without=lambda closed: closed)
def with_floats_as_bytes(closed: ClosedJaxpr) -> ClosedJaxpr:
    return _Rewriter().visit(closed)


def _is_small(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and is_small(atom.aval.dtype)


def _as_bytes(aval: Any) -> Any:
    return aval.update(dtype=np.dtype(np.uint8), weak_type=False) if is_small(aval.dtype) else aval


def _codes(value: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(value).astype(dtype).view(np.uint8)


class _Rewriter:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # a function called twice stays one function
        self._variables: dict[Any, Any] = {}
        self._call_of = functools.cache(_call_of)

    def visit(self, value: Any) -> Any:
        """Rewrite a jaxpr, or those in a tuple. What has no small float stays the same object."""
        if isinstance(value, tuple):
            items = tuple(map(self.visit, value))
            same = all(a is b for a, b in zip(items, value, strict=True))
            return value if same else getattr(value, "_make", tuple)(items)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if id(value) not in self._seen:
            is_open = isinstance(value, Jaxpr)
            self._seen[id(value)] = self._open(value) if is_open else self._closed(value)
        return self._seen[id(value)]

    def _closed(self, closed: Any) -> Any:
        inner = self.visit(closed.jaxpr)
        return closed if inner is closed.jaxpr else closed.replace(jaxpr=inner, **_consts(closed))

    def _open(self, jaxpr: Any) -> Any:
        equations = list(map(self._equation, jaxpr.eqns))
        ends = {name: getattr(jaxpr, name) for name in ("constvars", "invars", "outvars")}
        if not any(_is_small(atom) for atoms in ends.values() for atom in atoms):
            return jaxprs.with_equations(jaxpr, equations)
        ends = {name: self._atoms(atoms) for name, atoms in ends.items()}
        return jaxpr.replace(eqns=equations, debug_info=jaxpr.debug_info, **ends, **_consts(jaxpr))

    def _atoms(self, atoms: Sequence[Any]) -> list[Any]:
        return [self._retyped(atom) if _is_small(atom) else atom for atom in atoms]

    def _retyped(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return Literal(_codes(atom.val, atom.aval.dtype), _as_bytes(atom.aval))  # type: ignore[attr-defined]
        if atom not in self._variables:
            self._variables[atom] = type(atom)(_as_bytes(atom.aval))
        return self._variables[atom]

    def _equation(self, equation: JaxprEqn) -> JaxprEqn:
        primitive, operands, results = equation.primitive, equation.invars, equation.outvars
        params = {name: self.visit(value) for name, value in equation.params.items()}
        if not any(map(_is_small, (*operands, *results))):
            same = all(params[name] is value for name, value in equation.params.items())
            return equation if same else equation.replace(params=params)
        has_body = any(jaxprs_in_params(params)) and primitive.name not in _ARITHMETIC_SCATTERS
        if not has_body and primitive.name not in _MOVES.split():
            avals = (tuple(atom.aval for atom in atoms) for atoms in (operands, results))
            with source_info_util.user_context(equation.source_info.traceback):
                body = self._call_of(primitive, tuple(equation.params.items()), *avals)
            primitive, params = closed_call_p, {"call_jaxpr": body}
        elif params.get("fill_value") is not None:
            params["fill_value"] = int(_codes(params["fill_value"], results[0].aval.dtype))  # type: ignore[attr-defined]
        return equation.replace(self._atoms(operands), self._atoms(results), primitive, params)


def _consts(jaxpr: Any) -> dict[str, Any]:
    """The change to a jaxpr's constants, if it has any."""
    consts = [
        _codes(const, const.dtype) if is_small(getattr(const, "dtype", None)) else const
        for const in getattr(jaxpr, "consts", ())
    ]
    return {"consts": consts} if consts else {}


def _call_of(primitive: Primitive, params: Any, operands: Any, results: Any) -> ClosedJaxpr:
    """A jaxpr that does on codes what `primitive` does on operands with these abstract values."""

    def on_codes(*inputs: jax.Array) -> list[jax.Array]:
        if primitive is lax.bitcast_convert_type_p:
            return [_bitcast(inputs[0], operands[0].dtype, results[0])]
        if primitive is lax.pad_p:
            # A padding value that is computed, as a cast's is, would be read back from the GPU.
            x, filler = inputs
            return [primitive.bind(x ^ filler, np.uint8(0), **dict(params)) ^ filler]
        values = [
            decode(x, aval.dtype) if is_small(aval.dtype) else x
            for x, aval in zip(inputs, operands, strict=True)
        ]
        if primitive is lax.nextafter_p:
            return [_next_after(inputs[0], results[0].dtype, *values)]
        outputs = _in_f32(primitive, dict(params), values)
        outputs = outputs if primitive.multiple_results else [outputs]
        return [_cast(y, aval.dtype) for y, aval in zip(outputs, results, strict=True)]

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(on_codes)(*(jaxprs.bare(_as_bytes(aval)) for aval in operands))


def _in_f32(primitive: Primitive, params: dict[str, Any], values: list[jax.Array]) -> Any:
    if primitive is lax.convert_element_type_p:
        return values[0]
    if primitive.name in _ARITHMETIC_SCATTERS:
        options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
        return _ARITHMETIC_SCATTERS[primitive.name](*values, params["dimension_numbers"], **options)
    if "preferred_element_type" in params:
        # Products of small floats are exact in f32, so no algorithm can ask for more.
        values[:2] = [x.astype(jnp.result_type(*values[:2], jnp.float32)) for x in values[:2]]
        params |= {"preferred_element_type": values[0].dtype, "precision": None}
    wide = {name: np.dtype(np.float32) for name, value in params.items() if is_small(value)}
    return primitive.bind(*values, **params | wide)


def _cast(x: jax.Array, dtype: Any) -> jax.Array:
    if is_small(dtype):
        return encode(x.real, dtype)
    return x if x.dtype == dtype else x.astype(dtype)


def _bitcast(x: jax.Array, source: np.dtype, result: Any) -> jax.Array:
    """Two 4-bit floats share a byte, with the first in its low half."""
    if source == result.dtype:
        return x
    if is_small(source) and jax.dtypes.itemsize_bits(source) == 4:
        if jax.dtypes.itemsize_bits(result.dtype) == 4:
            return x.astype(result.dtype)
        x = x[..., 0::2] | (x[..., 1::2] << 4)
        x = x[..., 0] if result.dtype.itemsize == 1 else x
    x = lax.bitcast_convert_type(x, _as_bytes(result).dtype)
    if is_small(result.dtype) and jax.dtypes.itemsize_bits(result.dtype) == 4:
        return jnp.stack([x & 15, x >> 4], axis=-1).reshape(result.shape)
    return x


def _next_after(codes: jax.Array, dtype: np.dtype, x: jax.Array, towards: jax.Array) -> jax.Array:
    """Codes count up from zero in order of magnitude."""
    smallest = np.float32(jnp.finfo(dtype).smallest_subnormal)
    is_outwards = (towards > x) == (x > 0)
    moved = decode(jnp.where(is_outwards, codes + 1, codes - 1), dtype)
    moved = jnp.where((abs(x) == smallest) & ~is_outwards, x * 0, moved)
    moved = jnp.where(x == 0, jnp.copysign(smallest, towards), moved)
    return encode(jnp.where((x < towards) | (x > towards), moved, jnp.maximum(x, towards)), dtype)
