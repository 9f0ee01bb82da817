"""The chunked matmul that plain jax.jit uses on the CPU where it runs no kernel."""

import itertools
import operator

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx.lowering.xla import decoding_loop
from tests.kernels.operands import (
    Operand,
    assert_exact,
    check_products,
    every_weight,
    from_codes,
    probing_rows,
)
from tests.reference import FORMATS, element_values


def unbatched(function):
    """Stands in for a jit of products of stacks of one matrix, but drops that batch axis."""

    def run(stored):
        first = [(a[0], b[0]) for a, b in stored]
        products = jax.jit(lambda pairs: [jaxmx.matmul(a, b.T) for a, b in pairs])(first)
        return [y[None] for y in products]

    return run


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setenv("JAXMX_XLA_KERNELS", "0")


@pytest.fixture(params=["f32", "bf16"])
def dots(request, monkeypatch):
    """Each kind of dot, whatever this CPU has, and the faster paths for weights of any size."""
    features = {"avx512bf16"} if request.param == "bf16" else set()
    monkeypatch.setattr(decoding_loop, "host_features", lambda: features)
    monkeypatch.setattr(decoding_loop, "host_is_intel", lambda: False)
    monkeypatch.setattr(decoding_loop, "LEAST_BYTES", 0)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_enters_the_sum_exactly(format, dots):
    """One scale byte a call, since a single extreme weight sends all of them the careful way."""
    weights, rows = every_weight(format), probing_rows(3, sizes=(1.0, 2.0**100, 2.0**-126))
    singles = [Operand(rows.stored[:, [row]], rows.values[:, [row]]) for row in range(3)]
    plain = probing_rows(2, sizes=(1.0, 2.0**-20))
    product = jax.jit(lambda x, w: jaxmx.matmul(x, w.T))
    leaves = jax.tree.map(lambda leaf: np.asarray(leaf[0]), weights.stored)
    codes = np.arange(len(leaves.codes) // 256)
    is_finite = np.isfinite(element_values(format))
    for scale, picks in itertools.product(range(256), (codes, np.where(is_finite, codes, 0))):
        picks = scale * len(codes) + picks
        stored = jax.tree.map(operator.itemgetter(picks), leaves)
        b = Operand(stored, weights.values[:, picks])
        for a in [rows, plain, *(singles if dots == "f32" else [])]:
            assert_exact(np.asarray(product(a.stored[0], stored))[None], a, b, (format, scale))


@pytest.mark.parametrize("m", [1, 2])
def test_a_lone_code_under_the_largest_scales(dots, m):
    """Nothing else overflows here and sends it the careful way."""
    x, product = probing_rows(m, sizes=(2.0**-100,)), jax.jit(lambda x, w: jaxmx.matmul(x, w.T))
    for scale, code in itertools.product(range(248, 256), range(16)):
        codes = np.zeros((1, 2, 32), np.uint8)
        codes[0, 0, 0] = code
        w = from_codes(codes, np.array([[[scale], [127]]], np.uint8), "mxfp4")
        assert_exact(np.asarray(product(x.stored[0], w.stored[0]))[None], x, w, (scale, code))


def test_chunks_that_do_not_divide_the_rows(monkeypatch, dots):
    monkeypatch.setattr(decoding_loop, "CHUNK_VALUES", 1000)
    rows = (1, 5) if dots == "f32" else (5,)
    cases = [("f32", format, 1, m, 37, 75) for format in FORMATS for m in rows]
    cases += [("mxfp4", "bf16", 1, 41, 70, 75), ("mxint8", "mxfp4", 1, 3, 41, 2000)]
    check_products(np.random.default_rng(0), [*cases, ("f32", "mxfp4", 1, 2, 1, 64)], jit=unbatched)


def test_scratch_memory_does_not_grow_with_the_weights():
    def scratch(n):
        w = jax.eval_shape(lambda: jaxmx.quantize(jax.numpy.ones((4096, n)), "mxfp4", axis=0))
        lowered = jax.jit(jaxmx.matmul).lower(np.ones((2, 4096), np.float32), w)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 1.1 * scratch(2048)
