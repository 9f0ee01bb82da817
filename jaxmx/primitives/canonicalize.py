"""Three rewrites of `fold_scale`: merge constant folds, drop α = 1, and move α past dequantize."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxmx import jaxprs
from jaxmx.primitives.dequantize import dequantize_p
from jaxmx.primitives.fold_scale import fold_scale_p

F32 = np.finfo(np.float32)
# What a constant such as `-1 / jnp.sqrt(64)` is traced into. Each is correctly rounded everywhere.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "convert_element_type": np.asarray,
    "optimization_barrier": np.asarray,
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
}


def canonicalize(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return `f` with its folds simplified. `jaxmx.jit` does this itself."""

    @functools.wraps(f, updated=())
    def canonical(*args: Any, **kwargs: Any) -> Any:
        closed, inputs, rebuild = jaxprs.trace(f, args, kwargs)
        closed = canonicalize_jaxpr(closed)
        return rebuild(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *inputs))

    return canonical


def canonicalize_jaxpr(closed: ClosedJaxpr) -> ClosedJaxpr:
    # New equations in a shard_map body would lack its varying-axis casts.
    return jaxprs.map_jaxprs(closed, _simplify, skip=frozenset({"shard_map"}))


def _simplify(jaxpr: Jaxpr) -> Jaxpr:
    if not any(equation.primitive is fold_scale_p for equation in jaxpr.eqns):
        return jaxpr
    folds: dict[Any, JaxprEqn] = {}  # by the scales that each one gives
    aliases: dict[Any, Any] = {}
    constants = _constants(jaxpr)
    equations = []

    def producer(leaves: Sequence[Any]) -> JaxprEqn | None:
        """The fold that made this tensor, if one did."""
        codes, scales, factor = leaves[:3]
        fold = None if isinstance(scales, Literal) else folds.get(scales)
        return fold if fold and fold.invars[0] is codes and fold.outvars[1] is factor else None

    for equation in jaxpr.eqns:
        equation = equation.replace(invars=_replaced(equation.invars, aliases))
        if equation.primitive is fold_scale_p:
            *leaves, alpha = equation.invars
            equation = equation.replace(invars=[*leaves, *_replaced([alpha], constants)])
            while merged := _merge(producer(equation.invars), equation):
                equation = merged
            if _constant_alpha(equation) == 1:
                aliases.update(zip(equation.outvars, equation.invars[1:3], strict=True))
                continue
            folds[equation.outvars[0]] = equation
        elif equation.primitive is dequantize_p and producer(equation.invars):
            leaves, alphas = equation.invars, list[Any]()
            while fold := producer(leaves):
                leaves, alphas = fold.invars[:3], [fold.invars[3], *alphas]
            relocated = functools.partial(_dequantize_then_scale, **equation.params)
            equations += jaxprs.inline(relocated, [*leaves, *alphas], like=equation)
            continue
        equations.append(equation)
    outputs = _replaced(jaxpr.outvars, aliases)
    equations = _without_dead_folds(equations, outputs, constants)
    return jaxpr.replace(eqns=equations, outvars=outputs, debug_info=jaxpr.debug_info)


def _replaced(atoms: Sequence[Any], table: dict[Any, Any]) -> list[Any]:
    return [atom if isinstance(atom, Literal) else table.get(atom, atom) for atom in atoms]


def _constants(jaxpr: Jaxpr) -> dict[Any, Literal]:
    """The float scalars that are computed from literals alone."""
    known: dict[Any, Literal] = {}
    for equation in jaxpr.eqns:
        operation = _ARITHMETIC.get(equation.primitive.name)
        if operation is None or len(equation.outvars) != 1:
            continue
        operands = _replaced(equation.invars, known)
        aval: Any = equation.outvars[0].aval
        if aval.shape or not jax.dtypes.issubdtype(aval.dtype, np.floating):
            continue
        if all(isinstance(x, Literal) and np.isrealobj(x.val) for x in operands):
            with np.errstate(all="ignore"):
                value = operation(*(np.asarray(x.val, x.aval.dtype) for x in operands))
                known[equation.outvars[0]] = Literal(value.astype(aval.dtype)[()], aval)
    return known


def _constant_alpha(fold: JaxprEqn) -> float | None:
    alpha = fold.invars[3]
    return float(alpha.val) if isinstance(alpha, Literal) and not np.ndim(alpha.val) else None


def _merge(first: JaxprEqn | None, second: JaxprEqn) -> JaxprEqn | None:
    if first is None:
        return None
    a, b = _constant_alpha(first), _constant_alpha(second)
    if a is None or b is None or not float(F32.tiny) <= abs(a * b) <= float(F32.max):
        return None
    product = Literal(np.float32(a * b), second.invars[3].aval)
    return second.replace(invars=[*first.invars[:3], product])


def _dequantize_then_scale(*operands: Any, **params: Any) -> jax.Array:
    values = dequantize_p.bind(*operands[:3], **params)
    for position, alpha in enumerate(operands[3:]):
        if position:
            # XLA would multiply the alphas first, and their product may be out of range.
            values = lax.optimization_barrier(values)
        if alpha.ndim:
            alpha = lax.expand_dims(alpha, range(alpha.ndim, values.ndim))
        values = lax.mul(values, alpha)
    return values


def _without_dead_folds(
    equations: list[JaxprEqn], outputs: Sequence[Any], constants: dict[Any, Literal]
) -> list[JaxprEqn]:
    """Drop the folds, and the arithmetic on constants, whose results nothing reads."""
    used = set(map(id, outputs))
    kept = []
    for equation in reversed(equations):
        results = equation.outvars
        removable = equation.primitive is fold_scale_p or any(x in constants for x in results)
        if not removable or used & set(map(id, results)):
            kept.append(equation)
            used.update(map(id, equation.invars))
    return kept[::-1]
