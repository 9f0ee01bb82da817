"""The primitives as plain StableHLO, which any backend compiles."""

import functools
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
from jaxmx.primitives.dot_general import Side, as_dense, dot_general_p, split_operands, unstacked
from jaxmx.primitives.fold_scale import fold_scale_p
from jaxmx.primitives.fused import fused_p, run_body
from jaxmx.primitives.quantize import quantize_p
from jaxmx.primitives.round_bf16 import round_bf16_p


def round_bf16(x: jax.Array) -> jax.Array:
    # Compilers cancel a pair of converts, but never this.
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def dot_general(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    operands, lhs, rhs = simplified(operands, lhs, rhs)
    a, b = bf16_operands(operands, lhs, rhs)
    return apply_factors(bf16_dot(a, b, lhs, rhs), operands, lhs, rhs)


def simplified(operands: Sequence[Any], lhs: Side, rhs: Side) -> tuple[Any, Side, Side]:
    """The same dot, with no stack, and no MX operand but one that contracts its block axis."""
    (a, lhs), (b, rhs) = (
        as_dense(arrays, side) if side.across else unstacked(arrays, side)
        for arrays, side in zip(split_operands(operands, lhs), (lhs, rhs), strict=True)
    )
    return (*a, *b), lhs, rhs


def bf16_operands(operands: Sequence[jax.Array], lhs: Side, rhs: Side) -> list[jax.Array]:
    pairs = zip(split_operands(operands, lhs), (lhs, rhs), strict=True)
    return [unscaled_values(arrays, side).astype(jnp.bfloat16) for arrays, side in pairs]


def bf16_dot(a: jax.Array, b: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    return lax.dot_general(
        a,
        b,
        ((lhs.contracted, rhs.contracted), (lhs.batch, rhs.batch)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def unscaled_values(arrays: Sequence[jax.Array], side: Side) -> jax.Array:
    """What an operand puts into the sum, as f32 values that bf16 holds exactly."""
    if side.format is None:
        return round_bf16(arrays[0])
    codes, scales, _ = arrays
    return array_codec.dequantize(codes, scales, None, format=side.format, padding=side.padding)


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
    """Lower through `function`, which knows of no mesh: the partitioner follows the operands."""

    def rule(context: Any, *operands: Any, **params: Any) -> Any:
        body: Callable[..., Any] = functools.partial(function, **params)
        shardings = [aval.sharding for aval in context.avals_out]
        if shardings[0].mesh.explicit_axes:
            body = functools.partial(_on_auto_axes, body, shardings)
            bare = [ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in context.avals_in]
        else:
            bare = [ShapedArray(x.shape, x.dtype) for x in context.avals_in]
        return mlir.lower_fun(body, multiple_results)(context.replace(avals_in=bare), *operands)

    return rule


def _on_auto_axes(function: Callable[..., Any], shardings: list[Any], *operands: Any) -> Any:
    """On Explicit axes, each step would be typed as replicated, and gather its operands."""
    mesh = shardings[0].mesh
    results = tuple(shardings) if len(shardings) > 1 else shardings[0]
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=results)
        return automatic(*operands)


for _primitive, _function in RULES.items():
    mlir.register_lowering(_primitive, lowering_rule(_function, _primitive.multiple_results))
mlir.register_lowering(fused_p, mlir.lower_fun(run_body))
