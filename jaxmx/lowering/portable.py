"""The primitives as plain StableHLO, which any backend compiles."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxmx import array_codec
from jaxmx.primitives.dequantize import dequantize_p
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands
from jaxmx.primitives.fold_scale import fold_scale_p
from jaxmx.primitives.quantize import quantize_p
from jaxmx.primitives.round_bf16 import round_bf16_p


def round_bf16(x: jax.Array) -> jax.Array:
    # Compilers cancel a pair of converts, but never this.
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def dot_general(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    a, b = split_operands(operands, lhs)
    sums = lax.dot_general(
        unscaled_values(a, lhs).astype(jnp.bfloat16),
        unscaled_values(b, rhs).astype(jnp.bfloat16),
        ((lhs.contracted, rhs.contracted), (lhs.batch, rhs.batch)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
    return apply_factors(sums, operands, lhs, rhs)


def unscaled_values(arrays: Sequence[jax.Array], side: Side) -> jax.Array:
    """What an operand puts into the sum, as f32 values that bf16 holds exactly."""
    if side.format is None:
        return round_bf16(arrays[0])
    return array_codec.dequantize(*arrays[:2], None, format=side.format, padding=side.padding)


def apply_factors(sums: jax.Array, operands: Sequence[Any], lhs: Side, rhs: Side) -> jax.Array:
    first_free = len(lhs.batch)
    for arrays, side in zip(split_operands(operands, lhs), (lhs, rhs), strict=True):
        free = side.free(arrays[0].ndim)
        if side.format:
            factor = lax.bitcast_convert_type(arrays[2], jnp.float32).transpose(*side.batch, *free)
            axes = (*range(len(side.batch)), *range(first_free, first_free + len(free)))
            sums = sums * lax.broadcast_in_dim(factor, sums.shape, axes)
        first_free += len(free)
    return sums


RULES: dict[Primitive, Callable[..., Any]] = {
    quantize_p: array_codec.quantize,
    dequantize_p: array_codec.dequantize,
    fold_scale_p: array_codec.fold_scale,
    dot_general_p: dot_general,
    round_bf16_p: round_bf16,
}


def lowering_rule(function: Callable[..., Any], multiple_results: bool) -> Any:
    """Lower through `function`, on bare shapes: the partitioner then follows the operands."""
    lower = mlir.lower_fun(function, multiple_results)

    def rule(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        bare = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]  # type: ignore[attr-defined]
        return lower(context.replace(avals_in=bare), *operands, **params)

    return rule


for _primitive, _function in RULES.items():
    mlir.register_lowering(_primitive, lowering_rule(_function, _primitive.multiple_results))
