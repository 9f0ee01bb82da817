"""Dots that name an algorithm, of which IREE compiles only the plainest shapes.

An algorithm is a least precision. As under XLA on the CPU, the operands are cast to a type that it
can store, and then multiplied in full.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.rules import Operation, workaround


def _names_algorithm(op: Operation) -> bool:
    return isinstance(op.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)


@workaround("dot_general", when=_names_algorithm, x64=True)
def _plain_dot(op: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    algorithm, dtype = op.params["precision"], op.results[0].dtype
    if algorithm is lax.DotAlgorithmPreset.DEFAULT:
        return op.bind(a, b, precision=None)
    if isinstance(algorithm, lax.DotAlgorithm):
        a, b = a.astype(algorithm.lhs_precision_type), b.astype(algorithm.rhs_precision_type)
    else:
        a, b = _stored(a, algorithm.supported_lhs_types), _stored(b, algorithm.supported_rhs_types)
    accumulator = algorithm.accumulation_type or dtype
    wide = jnp.dtype(jnp.float64 if accumulator == jnp.float64 else jnp.float32)
    if a.dtype != b.dtype or a.dtype.itemsize == 1:
        a, b = a.astype(wide), b.astype(wide)
    sums = op.bind(a, b, precision=None, preferred_element_type=wide)
    return sums.astype(accumulator).astype(dtype)


def _stored(x: jax.Array, dtypes: tuple[Any, ...] | None) -> jax.Array:
    return x if dtypes is None or x.dtype in dtypes else x.astype(dtypes[0])
