"""Sums of no terms, which crash IREE, and of so many that its running total stops growing."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.rules import Operation, workaround

LONGEST_SUM = 2**15
_CHUNKS = range(4096, 255, -1)


@workaround(
    "dot_general", "conv_general_dilated", when=lambda op: not all(x.size for x in op.operands)
)
def _empty_product(op: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.zeros(op.results[0].shape, op.results[0].dtype)


def _is_long(op: Operation) -> bool:
    shape = op.operands[0].shape
    terms = math.prod(shape[axis] for axis in op.params["axes"])
    return op.takes(jnp.floating) and terms > LONGEST_SUM and 0 not in shape


@workaround("reduce_sum", when=_is_long)
def _sum_in_stages(op: Operation, x: jax.Array) -> jax.Array:
    *outer, axis = sorted(op.params["axes"])
    if outer:
        return x.sum(axis).sum(outer)
    length = x.shape[axis]
    # A chunk that divides the axis needs no copy.
    chunk = next((size for size in _CHUNKS if length % size == 0), _CHUNKS[0])
    whole, rest = lax.split(x, [length - length % chunk, length % chunk], axis)
    chunks = whole.reshape(*x.shape[:axis], -1, chunk, *x.shape[axis + 1 :])
    total = chunks.sum(axis + 1).sum(axis)
    return total + rest.sum(axis) if rest.size else total
