"""The chunked matmul that plain jax.jit uses on the CPU."""

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx.lowering import xla_cpu
from tests.kernels.operands import (
    Operand,
    assert_exact,
    check_products,
    every_weight,
    probing_rows,
)
from tests.reference import FORMATS


def unbatched(function):
    """Stands in for a jit of products of stacks of one matrix, but drops that batch axis."""

    def run(stored):
        first = [(a[0], b[0]) for a, b in stored]
        products = jax.jit(lambda pairs: [jaxmx.matmul(a, b.T) for a, b in pairs])(first)
        return [y[None] for y in products]

    return run


@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_enters_the_sum_exactly(format):
    b, rows = every_weight(format), probing_rows(3)
    singles = [Operand(rows.stored[:, [row]], rows.values[:, [row]]) for row in range(3)]
    for a in [rows, *singles]:
        assert_exact(np.asarray(a.stored[0] @ b.stored[0].T)[None], a, b, format)


def test_chunks_that_do_not_divide_the_rows(monkeypatch):
    monkeypatch.setattr(xla_cpu, "CHUNK_ELEMENTS", 1000)
    cases = [("f32", format, 1, m, 37, 75) for format in FORMATS for m in (1, 5)]
    cases += [("mxfp4", "bf16", 1, 41, 70, 75), ("mxint8", "mxfp4", 1, 3, 41, 2000)]
    check_products(np.random.default_rng(0), cases, jit=unbatched)


def test_scratch_memory_does_not_grow_with_the_weights():
    def scratch(n):
        w = jax.eval_shape(lambda: jaxmx.quantize(jax.numpy.ones((4096, n)), "mxfp4", axis=0))
        lowered = jax.jit(jaxmx.matmul).lower(np.ones((2, 4096), np.float32), w)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 1.1 * scratch(2048)
