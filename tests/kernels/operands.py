"""Matmul operands made from random bits, beside their float64 values as ml_dtypes decodes them."""

from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

import jaxmx
from tests import reference
from tests.reference import FORMATS, SPECS


class Operand(NamedTuple):
    stored: Any
    values: np.ndarray  # [batch, rows, k]
    contracted: int = 2


def from_codes(codes, scales, format, factor=1.0):
    stored = jaxmx.MXTensor.from_parts(codes, scales, format, factor)
    return Operand(stored, reference.decode(codes, scales, format, factor))


def random_operand(rng, kind, batch, rows, k):
    """`kind` is a format, or f32 or bf16, with a T if it is stored transposed."""
    if kind not in FORMATS:
        drawn = rng.standard_normal((batch, rows, k), np.float32)
        rounded = drawn.astype(ml_dtypes.bfloat16)
        stored = rounded if kind.startswith("bf16") else drawn
        if kind.endswith("T"):
            return Operand(stored.swapaxes(1, 2).copy(), rounded.astype(np.float64), 1)
        return Operand(stored, rounded.astype(np.float64))
    codes = rng.integers(0, 1 << SPECS[kind].bits, (batch, rows, k), np.uint8)
    codes[~np.isfinite(reference.element_values(kind)[codes])] = 0
    low, high = (0x30, 0x48) if kind == "nvfp4" else (125, 129)
    scales = rng.integers(low, high, (batch, rows, -(-k // SPECS[kind].block)), np.uint8)
    return from_codes(codes, scales, kind, rng.uniform(-2, 2, (batch, rows)).astype(np.float32))


def multiply_all(pairs, jit=jaxmx.jit):
    """Each pair's product, all from one compiled function."""
    numbers = [(((a.contracted,), (b.contracted,)), ((0,), (0,))) for a, b in pairs]

    def products(stored):
        return [jaxmx.dot_general(a, b, n) for (a, b), n in zip(stored, numbers, strict=True)]

    return list(map(np.asarray, jit(products)([(a.stored, b.stored) for a, b in pairs])))


def check_products(rng, cases, jit=jaxmx.jit):
    """Each case is a's kind, b's kind, batch, m, n and k."""
    pairs = [
        (random_operand(rng, a, batch, m, k), random_operand(rng, b, batch, n, k))
        for a, b, batch, m, n, k in cases
    ]
    check_pairs(pairs, jit)


def check_pairs(pairs, jit=jaxmx.jit):
    for (a, b), result in zip(pairs, multiply_all(pairs, jit), strict=True):
        assert_summed(result, a, b)


def assert_summed(result, a, b):
    """The product is right to f32 summation."""
    case = [(getattr(x.stored, "format", x.stored.dtype), x.stored.shape) for x in (a, b)]
    exact = a.values @ b.values.swapaxes(1, 2)
    magnitude = np.abs(a.values) @ np.abs(b.values).swapaxes(1, 2)
    assert result.shape == exact.shape, case
    assert (np.abs(result - exact) <= 2.0**-20 * magnitude).all(), case


def every_weight(format):
    """A row for each code under each scale byte. It has that one element, at a varying place."""
    count, block = 1 << SPECS[format].bits, SPECS[format].block
    scale, code = np.divmod(np.arange(256 * count), count)
    rows, place = np.arange(len(code)), (code + scale) % 32
    codes = np.zeros((1, len(code), 32), np.uint8)
    codes[0, rows, place] = code
    scales = np.full((1, len(code), 32 // block), 0x38, np.uint8)
    scales[0, rows, place // block] = scale
    return from_codes(codes, scales, format)


def assert_exact(result, a, b, label):
    """Each sum has one term, so it is exact, but for what may flush to zero or overflow."""
    with np.errstate(all="ignore"):
        exact = np.einsum("bmk,bnk->bmn", a.values, b.values)
        sizes = np.abs(b.values).max(axis=-1)[:, None, :]
        agrees = (result == exact.astype(np.float32)) | (np.isnan(result) & np.isnan(exact))
        may_flush = (np.abs(exact) < 2.0**-110) | (sizes < 2.0**-126)
        overflowed = (sizes >= 2.0**128) & (result == np.sign(exact) * np.inf)
    wrong = ~(agrees | (may_flush & (result == 0)) | overflowed)
    assert not wrong.any(), (label, np.argwhere(wrong)[:4], result[wrong][:4], exact[wrong][:4])


def probing_rows(m, sizes=(1.0, 2.0**100, 2.0**-100)):
    """Rows of each size in turn, with a different value at each place."""
    values = (np.resize(sizes, m)[:, None] * (1 + np.arange(32) / 32))[None]
    return Operand(values.astype(np.float32), values)


def pull_back(g, w):
    """The gradient in `x` of `[batch, m, k]` times packed `[batch, n, k]`, given the result's."""
    x = jax.ShapeDtypeStruct((*g.shape[:2], w.shape[2]), np.float32)
    numbers = (((2,), (2,)), ((0,), (0,)))
    return jax.linear_transpose(lambda x: jaxmx.dot_general(x, w, numbers), x)(g)[0]


def check_backward(rng, cases, jit=jaxmx.jit):
    """Each case is the weights' format, batch, m, n and k. They enter rounded to bf16."""
    pairs = [
        (random_operand(rng, "f32", batch, m, n), random_operand(rng, format, batch, n, k))
        for format, batch, m, n, k in cases
    ]
    found = jit(lambda pairs: [pull_back(*pair) for pair in pairs])
    for (g, w), result in zip(pairs, found([(g.stored, w.stored) for g, w in pairs]), strict=True):
        values = w.values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)
        error = np.abs(np.asarray(result) - g.values @ values)
        assert (error <= 2.0**-20 * (np.abs(g.values) @ np.abs(values))).all(), w.stored
