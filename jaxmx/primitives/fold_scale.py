"""Multiplying an MXTensor by a scalar without touching its codes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxmx.errors import JaxmxTypeError
from jaxmx.formats import FORMATS, Format
from jaxmx.primitives.common import as_scalar, batch_in_front, check_mx, new_primitive, result_aval
from jaxmx.primitives.dequantize import values_aval
from jaxmx.tensor import MXTensor

# Operands: the three leaves, and alpha, which under vmap has the first axes of the rows.
fold_scale_p = new_primitive("fold_scale", multiple_results=True)


@fold_scale_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, format: Format) -> list[ShapedArray]:
    codes, scales, factor, _ = operands
    values_aval(codes, scales, factor, format=format, padding=0)
    return [result_aval(operands, x.shape, x.dtype, x.sharding.spec) for x in (scales, factor)]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, format: Format) -> tuple[Any, Any]:
    # One alpha for the whole batch stays a scalar, so that canonicalize still sees a constant.
    count = 3 if axes[3] is None and not np.ndim(operands[3]) else 4
    batched = batch_in_front(operands[:count], axes[:count])
    return fold_scale_p.bind(*batched, *operands[count:], format=format), [0, 0]


def _refuse_derivative(*args: Any, **params: Any) -> NoReturn:
    raise JaxmxTypeError(
        "fold_scale has no derivative in alpha; multiply the result instead, as in "
        "jaxmx.dequantize(t) * alpha or (x @ t) * alpha"
    )


batching.primitive_batchers[fold_scale_p] = _batch
ad.primitive_jvps[fold_scale_p] = _refuse_derivative


def fold_scale(t: MXTensor, alpha: Any) -> MXTensor:
    """Multiply `t` by any real scalar.

    The power of two goes into a row's scale bytes if they can all hold it, and the rest goes into
    its factor. No code changes, and no scale is rounded or wraps.
    """
    check_mx(t, "t")
    scales, factor_bits = fold_scale_p.bind(
        t.codes, t.scales, t.factor_bits, as_scalar(alpha, "alpha"), format=FORMATS[t.format]
    )
    return dataclasses.replace(t, scales=scales, factor_bits=factor_bits)
