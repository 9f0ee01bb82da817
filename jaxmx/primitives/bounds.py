"""How far a linear layer can be from the exact result."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmx.primitives.dequantize import dequantize
from jaxmx.primitives.matmul import check_linear
from jaxmx.tensor import is_mx

F32_ROUNDOFF = 2.0**-24
BF16_ROUNDOFF = 2.0**-8


def linear_error_bound(x: Any, w: Any, b: Any = None) -> jax.Array:
    """For each element of `linear(x, w, b)`, the most it can differ from the exact x·w + b.

    An MX operand counts as its decoded values. The bound holds barring underflow.
    """
    x, w, b = check_linear(x, w, b)
    x, w = (abs(dequantize(v) if is_mx(v) else v.astype(jnp.float32)) for v in (x, w))
    magnitude = jnp.matmul(x, w, precision=jax.lax.Precision.HIGHEST)
    u, ell = F32_ROUNDOFF, BF16_ROUNDOFF
    summation = math.expm1((w.shape[0] + 1) * math.log1p(u))
    bound = (u + (1 + u) * (summation * (1 + ell) ** 2 + 2 * ell + ell**2)) * magnitude
    return bound if b is None else bound + u * jnp.broadcast_to(abs(b), bound.shape)
