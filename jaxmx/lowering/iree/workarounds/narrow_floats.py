"""IREE sums bf16 and f16 in their own precision, and CUDA has no bf16 dot result. XLA uses f32."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmx.lowering.iree.workarounds.rules import Operation, workaround

_SUMS = "reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp"
_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1 "
    "log log1p logistic pow rem round rsqrt sin sinh sqrt tan tanh"
)


def is_narrow(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


@workaround(*_SUMS.split(), *_FUNCTIONS.split(), when=lambda op: is_narrow(op.dtype))
def _in_f32(op: Operation, *operands: jax.Array) -> jax.Array:
    wide = [x.astype(jnp.float32) if is_narrow(x.dtype) else x for x in operands]
    return op.bind(*wide).astype(op.dtype)


def _widens_groups(op: Operation) -> bool:
    groups = op.params["feature_group_count"] * op.params["batch_group_count"]
    return groups > 1 and op.dtype != op.results[0].dtype


@workaround("conv_general_dilated", when=_widens_groups)
def _widen_first(op: Operation, x: jax.Array, w: jax.Array) -> jax.Array:
    """IREE's depthwise convolution takes its operands to be of its result's type."""
    return op.bind(x.astype(op.results[0].dtype), w.astype(op.results[0].dtype))


@workaround("dot_general", "conv_general_dilated", when=lambda op: is_narrow(op.results[0].dtype))
def _sum_in_f32(op: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    sums = op.bind(a, b, preferred_element_type=jnp.dtype(jnp.float32), precision=None)
    return sums.astype(op.results[0].dtype)
