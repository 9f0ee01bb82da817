"""Rounding to bf16's precision, which no optimizer removes."""

from typing import Any

import jax
from jax.interpreters import ad, batching

from jaxmx.primitives.common import as_f32, new_primitive

round_bf16_p = new_primitive("round_bf16")
round_bf16_p.def_abstract_eval(lambda x: x.update(weak_type=False))
batching.defvectorized(round_bf16_p)
ad.defjvp(round_bf16_p, lambda tangent, x: tangent)
ad.primitive_transposes[round_bf16_p] = lambda cotangent, x: [cotangent]


def round_bf16(x: Any) -> jax.Array:
    """Round to the nearest bf16, ties to even, and return f32. Gradients pass straight through."""
    return round_bf16_p.bind(as_f32(x, "x"))
