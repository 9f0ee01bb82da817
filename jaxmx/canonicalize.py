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
    equations = []

    def resolve(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else aliases.get(atom, atom) for atom in atoms]

    def producer(leaves: Sequence[Any]) -> JaxprEqn | None:
        """The fold that made this tensor, if one did."""
        codes, scales, factor = leaves[:3]
        fold = None if isinstance(scales, Literal) else folds.get(scales)
        return fold if fold and fold.invars[0] is codes and fold.outvars[1] is factor else None

    for equation in jaxpr.eqns:
        equation = equation.replace(invars=resolve(equation.invars))
        if equation.primitive is fold_scale_p:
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
    outputs = resolve(jaxpr.outvars)
    return jaxpr.replace(
        eqns=_without_dead_folds(equations, outputs), outvars=outputs, debug_info=jaxpr.debug_info
    )


def _constant_alpha(fold: JaxprEqn) -> float | None:
    alpha = fold.invars[3]
    return float(alpha.val) if isinstance(alpha, Literal) and not alpha.aval.shape else None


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


def _without_dead_folds(equations: list[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    used = set(map(id, outputs))
    kept = []
    for equation in reversed(equations):
        if equation.primitive is not fold_scale_p or used & set(map(id, equation.outvars)):
            kept.append(equation)
            used.update(map(id, equation.invars))
    return kept[::-1]
