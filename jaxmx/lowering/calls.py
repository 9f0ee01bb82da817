"""The primitives as problems: each reshapes its operands to the flat shapes that a kernel takes.

`solve` is where the two compilers differ. It makes the call, in its own compiler's way.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxmx.formats import Format
from jaxmx.kernels import problems
from jaxmx.primitives.dequantize import dequantize_p
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands, unstacked
from jaxmx.primitives.fused import Fusion, fused_p
from jaxmx.primitives.quantize import quantize_p

DTYPES = {
    "i8": jnp.int8,
    "i32": jnp.int32,
    "f16": jnp.float16,
    "bf16": jnp.bfloat16,
    "f32": jnp.float32,
}

# Takes a problem's operands by name, in any shape of the right size, and gives its results.
Solve = Callable[[problems.Problem, Mapping[str, jax.Array]], Sequence[jax.Array]]


def quantize(
    solve: Solve, x: jax.Array, tensor_scales: jax.Array, *noise: Any, format: Format, rule: str
) -> list[jax.Array]:
    *rows, length = x.shape
    problem = problems.Quantize(math.prod(rows), length, format.name, rule, bool(noise))
    operands = {"x": x, "tensor_scales": tensor_scales} | ({"noise": noise[0]} if noise else {})
    results = solve(problem, operands)
    return [lax.bitcast_convert_type(part, jnp.uint8).reshape(*rows, -1) for part in results]


def dequantize(solve: Solve, *leaves: jax.Array, format: Format, padding: int) -> jax.Array:
    codes, scales, factors = leaves
    *rows, blocks = scales.shape
    problem = problems.Dequantize(math.prod(rows), blocks * format.block - padding, format.name)
    (values,) = solve(problem, {"x_values": codes, "x_scales": scales, "x_factors": factors})
    return values.reshape(*rows, -1)


def fused(solve: Solve, *operands: jax.Array, fusion: Fusion) -> list[jax.Array]:
    names = zip(fusion.problem.operands, fusion.places, strict=True)
    results = solve(fusion.problem, {name: operands[place] for name, place in names})
    return [y.reshape(aval.shape) for y, aval in zip(results, fusion.results, strict=True)]


class _Matrices(NamedTuple):
    """An operand, whose arrays now reshape to `[batch, rows, k]` or to its transpose."""

    operand: problems.Operand
    parts: dict[str, jax.Array]
    batch: list[int]
    free: list[int]
    k: int


def dot_general(solve: Solve, *operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    left, right = (
        _as_matrices(solve, arrays, side)
        for arrays, side in zip(split_operands(operands, lhs), (lhs, rhs), strict=True)
    )
    is_swapped = bool(left.operand.format) and not right.operand.format
    a, b = (right, left) if is_swapped else (left, right)
    batch, m, n = map(math.prod, (a.batch, a.free, b.free))
    named = {
        f"{name}_{part}": x for name, side in (("a", a), ("b", b)) for part, x in side.parts.items()
    }
    (y,) = solve(problems.Matmul(batch, m, n, a.k, a.operand, b.operand), named)
    return (y.swapaxes(1, 2) if is_swapped else y).reshape((*a.batch, *left.free, *right.free))


def _as_matrices(solve: Solve, arrays: Sequence[jax.Array], side: Side) -> _Matrices:
    shape = side.shape(arrays)
    free = side.free(len(shape))
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if side.format is None:
        kind = "bf16" if arrays[0].dtype == jnp.bfloat16 else "f32"
        # Of the two layouts, take the one that keeps the last axis last: it rarely needs a copy.
        transposed = bool(long_axes) and long_axes[-1] in free
    else:
        kind, transposed = side.format.name, side.across
    order = (
        (*side.batch, *side.contracted, *free)
        if transposed
        else (*side.batch, *free, *side.contracted)
    )
    moved = [axis for axis in order if axis in long_axes] != long_axes
    if side.stacked and moved:
        # Reordering a whole stack in every step would cost far more than copying one layer.
        return _as_matrices(solve, *unstacked(arrays, side))
    if side.needs_decoding(shape):
        leaves, side = unstacked(arrays, side)
        values = dequantize(solve, *leaves, format=side.format, padding=side.padding)  # type: ignore[arg-type]
        return _as_matrices(solve, [values], Side(side.contracted, side.batch))
    if moved:
        arrays = [leaf.transpose(order[: leaf.ndim]) for leaf in arrays]
    if side.stacked:
        arrays = arrays[side.leaves :]
    operand = problems.Operand(kind, transposed, len(arrays[0]) if side.stacked else None)
    parts = dict(zip(operand.tensors(1, 1, 1), arrays, strict=True))
    batch, rows, contracted = (
        [shape[i] for i in axes] for axes in (side.batch, free, side.contracted)
    )
    return _Matrices(operand, parts, batch, rows, math.prod(contracted))


RULES: dict[Primitive, Callable[..., Any]] = {
    quantize_p: quantize,
    dequantize_p: dequantize,
    dot_general_p: dot_general,
    fused_p: fused,
}
