"""The primitives as custom calls, each on the flat shapes of a kernel's problem."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxmx.formats import Format
from jaxmx.kernels import problems
from jaxmx.lowering import portable
from jaxmx.primitives.dequantize import dequantize_p
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands
from jaxmx.primitives.quantize import quantize_p

_DTYPES = {"i8": jnp.int8, "i32": jnp.int32, "bf16": jnp.bfloat16, "f32": jnp.float32}


def _call(problem: problems.Problem, operands: Sequence[jax.Array]) -> Any:
    target, configuration = problems.to_call(problem)
    # IREE's importer cannot give a dispatch unsigned operands. A bitcast costs no copy.
    arrays = [
        lax.bitcast_convert_type(array, _DTYPES[tensor.element]).reshape(tensor.shape)
        for array, tensor in zip(operands, problem.operands, strict=True)
    ]
    results = [jax.ShapeDtypeStruct(t.shape, _DTYPES[t.element]) for t in problem.results]
    return jax.ffi.ffi_call(target, results)(*arrays, problem=configuration)


def quantize(x: jax.Array, *others: jax.Array, format: Format, rule: str) -> list[jax.Array]:
    *rows, length = x.shape
    problem = problems.Quantize(math.prod(rows), length, format.name, rule, len(others) == 2)
    results = _call(problem, [x, *others])
    return [lax.bitcast_convert_type(part, jnp.uint8).reshape(*rows, -1) for part in results]


def dequantize(*leaves: jax.Array, format: Format, padding: int) -> jax.Array:
    *rows, blocks = leaves[1].shape
    problem = problems.Dequantize(math.prod(rows), blocks * format.block - padding, format.name)
    return _call(problem, leaves)[0].reshape(*rows, -1)


def dot_general(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    (a, a_kind, a_free), (b, b_kind, b_free) = map(
        _as_matrices, split_operands(operands, lhs), (lhs, rhs)
    )
    first = operands[0]
    batch = [first.shape[axis] for axis in lhs.batch]
    if lhs.format:
        k = operands[1].shape[-1] * lhs.format.block - lhs.padding
    else:
        k = math.prod(first.shape[axis] for axis in lhs.contracted)
    size, m, n = map(math.prod, (batch, a_free, b_free))
    if lhs.format and not rhs.format:
        (y,) = _call(problems.Matmul(size, n, m, k, b_kind, a_kind), [*b, *a])
        y = y.swapaxes(1, 2)
    else:
        (y,) = _call(problems.Matmul(size, m, n, k, a_kind, b_kind), [*a, *b])
    return y.reshape((*batch, *a_free, *b_free))


def _as_matrices(
    arrays: Sequence[jax.Array], side: Side
) -> tuple[list[jax.Array], problems.Operand, list[int]]:
    """Order an operand's axes so that it reshapes to a stack of matrices. Also its free sizes."""
    shape = arrays[0].shape
    free = side.free(len(shape))
    if side.format:
        rows = (*side.batch, *free)
        ordered = [leaf.transpose(*rows, *range(len(rows), leaf.ndim)) for leaf in arrays]
        operand = problems.Operand(side.format.name)
    else:
        # Of the two layouts, take the one that keeps the last axis last: it rarely needs a copy.
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        transposed = bool(long_axes) and long_axes[-1] in free
        matrix = (*side.contracted, *free) if transposed else (*free, *side.contracted)
        ordered = [arrays[0].transpose(*side.batch, *matrix)]
        kind = "bf16" if arrays[0].dtype == jnp.bfloat16 else "f32"
        operand = problems.Operand(kind, transposed)
    return ordered, operand, [shape[axis] for axis in free]


_RULES: dict[Primitive, Callable[..., Any]] = {
    quantize_p: quantize,
    dequantize_p: dequantize,
    dot_general_p: dot_general,
}


def choose_rule(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A custom call where there is a kernel and something for it to do; else plain StableHLO."""
    is_empty = any(0 in getattr(operand.aval, "shape", ()) for operand in equation.invars)
    if equation.primitive in _RULES and not is_empty:
        return _RULES[equation.primitive]
    return portable.RULES.get(equation.primitive)
