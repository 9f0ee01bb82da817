"""Running each kind of kernel on a device, against float64."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxmx.formats import FORMATS, Format
from jaxmx.primitives.dequantize import dequantize
from jaxmx.primitives.matmul import matmul
from jaxmx.primitives.quantize import quantize
from jaxmx.runtime import jit, reference
from jaxmx.tensor import MXTensor

KINDS = ("bf16", *FORMATS)
# Each takes another kernel or tile on the GPU.
BATCHES = (1, 16, 70)
# Ragged, and long enough for a GPU to split a sum among blocks.
OUTPUTS, INPUTS = 70, 1100


class Check(NamedTuple):
    name: str
    error: float  # as a share of what is allowed

    @property
    def passed(self) -> bool:
        return self.error <= 1


def check_kernels(kind: str, target: str) -> Iterator[Check]:
    """Compile and run the kernels of one of KINDS."""
    random, format = np.random.default_rng(0), FORMATS.get(kind)
    dense = random.standard_normal((OUTPUTS, INPUTS), np.float32)
    xs = [random.standard_normal((batch, INPUTS), np.float32) for batch in BATCHES]
    weights: Any = dense
    exact = reference.as_bf16(dense)
    if format:
        parts = reference.quantize(dense, format)
        weights, exact = MXTensor.from_parts(*parts, kind), reference.values(*parts, format)
        yield from _check_codec(format, target, dense, weights, exact)

    results = jit(lambda xs, w: [matmul(x, w.T) for x in xs], target=target)(xs, weights)
    for x, result in zip(xs, results, strict=True):
        expected, limit = reference.matmul(reference.as_bf16(x), exact)
        error = np.nan_to_num(np.abs(np.asarray(result) - expected) / limit, nan=np.inf)
        yield Check(f"matmul {len(x)}", float(error.max()))


def _check_codec(
    format: Format, target: str, dense: np.ndarray, packed: MXTensor, exact: np.ndarray
) -> Iterator[Check]:
    tensor_scale = 1.0 if format.scale == "e4m3" else None

    def both_ways(dense: Any, packed: MXTensor) -> tuple[MXTensor, Any]:
        return quantize(dense, format.name, tensor_scale=tensor_scale), dequantize(packed)

    encoded, decoded = jit(both_ways, target=target)(dense, packed)
    same_codes = np.array_equal(encoded.codes, packed.codes)
    same_scales = np.array_equal(encoded.scales, packed.scales)
    yield Check("quantize", 0 if same_codes and same_scales else np.inf)
    yield Check("dequantize", 0 if np.array_equal(decoded, exact) else np.inf)
