"""Evaluating series."""

from collections.abc import Sequence

import jax
from jax import lax


def polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """With the constant term first."""
    total = lax.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
