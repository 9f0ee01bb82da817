"""The backward matmul, which contracts packed weights along the axis that has no blocks."""

import jax
import numpy as np
import pytest

import jaxmx
from tests.kernels.operands import check_backward, every_weight, pull_back
from tests.reference import FORMATS
from tests.xla.programs import rounded


def test_both_strategies_at_each_vector_width(cpu):
    cases = [("nvfp4", 2, 3, 45, 75), ("mxfp6_e3m2", 2, 7, 150, 140), ("mxfp4", 1, 14, 64, 256)]
    check_backward(np.random.default_rng(0), cases)


@pytest.mark.parametrize("cpu", ["host", "x86-64"], indirect=True)
def test_every_weight_enters_as_its_dequantized_value(cpu):
    """Each is its own problem, and the factors take the extreme scales in and out of range."""
    factors = np.float32([1, 0.3, 2.0**-100, -1.7 * 2.0**100, 0])
    weights = []
    for format in FORMATS:
        stored = every_weight(format).stored[0]
        bits = np.resize(factors, len(stored.codes)).view(np.uint32)
        weights.append(jaxmx.MXTensor(stored.codes, stored.scales, bits, format, -1, 0)[:, None])
    found = jaxmx.jit(lambda ws: [pull_back(np.ones((len(w.codes), 1, 1), "f"), w) for w in ws])
    for w, gradient in zip(weights, found(weights), strict=True):
        with np.errstate(all="ignore"):
            expected = rounded(jax.jit(jaxmx.dequantize)(w))
        # One NaN among a block's codes makes NaN of the whole block.
        is_spoilt = np.isnan(expected).any(axis=-1, keepdims=True) & np.isnan(gradient)
        np.testing.assert_array_equal(gradient, np.where(is_spoilt, np.nan, expected), w.format)


def test_a_lora_step_holds_no_decoded_matrix():
    size = 1024
    w = jax.eval_shape(lambda: jaxmx.quantize(jax.numpy.ones((size, size)), "mxfp4", axis=0))

    def loss(adapter, frozen, x):
        for _ in range(3):
            x = jax.numpy.tanh(x @ frozen + x @ adapter @ adapter.T)
        return x.sum()

    step = jax.jit(jax.grad(jaxmx.autocast(loss)))
    compiled = step.lower(np.ones((size, 4), "f"), w, np.ones((8, size), "f")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size * size
