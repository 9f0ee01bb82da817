"""MXTensor to floats."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.formats import FORMATS, Format
from jaxmx.primitives.common import (
    batch_as_rows,
    check_mx,
    from_f32,
    new_primitive,
    result_aval,
    saturate,
)
from jaxmx.tensor import MXTensor

dequantize_p = new_primitive("dequantize")
batch_as_rows(dequantize_p)


@dequantize_p.def_abstract_eval
def values_aval(
    codes: ShapedArray, scales: ShapedArray, factor: ShapedArray, *, format: Format, padding: int
) -> ShapedArray:
    """The values that three leaves stand for. Kernels check no bounds, so this must."""
    leaves = (codes, scales, factor)
    rows, blocks = scales.shape[:-1], scales.shape[-1] if scales.ndim else 0
    expected = [
        ((*rows, blocks * format.block_bytes), jnp.uint8),
        ((*rows, blocks), jnp.uint8),
        (rows, jnp.uint32),
    ]
    if [(leaf.shape, leaf.dtype) for leaf in leaves] != expected:
        found = ", ".join(leaf.str_short() for leaf in leaves)
        raise JaxmxValueError(
            f"the leaves of this {format.name} tensor do not belong together ({found}); "
            "map, stack or slice an MXTensor's leaves along their leading axes only"
        )
    shape = (*rows, blocks * format.block - padding)
    return result_aval(leaves, shape, jnp.float32, codes.sharding.spec)


def dequantize(t: MXTensor, dtype: Any = jnp.float32) -> jax.Array:
    """The values of `t`, as an ordinary array."""
    check_mx(t, "t")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise JaxmxTypeError(f"dtype must be a float type, not {jnp.dtype(dtype)}")
    format = FORMATS[t.format]
    values = dequantize_p.bind(t.codes, t.scales, t.factor_bits, format=format, padding=t.padding)
    if format.scale != "e8m0" or t.dtype == dtype:
        # Where a scale or a fitted factor is no power of two, rounding up can pass the next one.
        values = saturate(values, dtype, octaves=1)
    return from_f32(values if t.axis == -1 else jnp.moveaxis(values, -1, t.axis), dtype)
