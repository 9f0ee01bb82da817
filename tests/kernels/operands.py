"""Matmul operands made from random bits, beside their float64 values as ml_dtypes decodes them."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import jaxmx

ELEMENTS = {
    "mxfp8_e4m3": (ml_dtypes.float8_e4m3fn, 256),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 256),
    "mxfp6_e2m3": (ml_dtypes.float6_e2m3fn, 64),
    "mxfp6_e3m2": (ml_dtypes.float6_e3m2fn, 64),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 16),
    "mxint8": (np.int8, 256),
    "nvfp4": (ml_dtypes.float4_e2m1fn, 16),
}


class Operand(NamedTuple):
    stored: Any
    values: np.ndarray  # [batch, rows, k]
    contracted: int = 2


def block_size(format):
    return 16 if format == "nvfp4" else 32


def element_values(codes, format):
    with np.errstate(invalid="ignore"):
        values = codes.view(ELEMENTS[format][0]).astype(np.float64)
    return values / 64 if format == "mxint8" else values


def from_codes(codes, scales, format, factor=1.0):
    scale_type = ml_dtypes.float8_e4m3fn if format == "nvfp4" else ml_dtypes.float8_e8m0fnu
    spread = np.repeat(scales.view(scale_type).astype(np.float64), block_size(format), axis=-1)
    with np.errstate(invalid="ignore"):
        values = element_values(codes, format) * spread[..., : codes.shape[-1]]
    stored = jaxmx.MXTensor.from_parts(codes, scales, format, factor)
    return Operand(stored, values * np.asarray(factor, np.float64)[..., None])


def random_operand(rng, kind, batch, rows, k):
    """`kind` is a format, or f32 or bf16, with a T if it is stored transposed."""
    if kind not in ELEMENTS:
        drawn = rng.standard_normal((batch, rows, k), np.float32)
        rounded = drawn.astype(ml_dtypes.bfloat16)
        stored = rounded if kind.startswith("bf16") else drawn
        if kind.endswith("T"):
            return Operand(stored.swapaxes(1, 2).copy(), rounded.astype(np.float64), 1)
        return Operand(stored, rounded.astype(np.float64))
    codes = rng.integers(0, ELEMENTS[kind][1], (batch, rows, k), np.uint8)
    codes[~np.isfinite(element_values(codes, kind))] = 0
    low, high = (0x30, 0x48) if kind == "nvfp4" else (125, 129)
    scales = rng.integers(low, high, (batch, rows, -(-k // block_size(kind))), np.uint8)
    return from_codes(codes, scales, kind, rng.uniform(-2, 2, (batch, rows)).astype(np.float32))


def multiply_all(pairs, jit=jaxmx.jit):
    """Each pair's product, all from one compiled function."""
    numbers = [(((a.contracted,), (b.contracted,)), ((0,), (0,))) for a, b in pairs]

    def products(stored):
        return [jaxmx.dot_general(a, b, n) for (a, b), n in zip(stored, numbers, strict=True)]

    return list(map(np.asarray, jit(products)([(a.stored, b.stored) for a, b in pairs])))


def check_products(rng, cases, jit=jaxmx.jit):
    """Each case is a's kind, b's kind, batch, m, n and k. Results are right to f32 summation."""
    pairs = [
        (random_operand(rng, a, batch, m, k), random_operand(rng, b, batch, n, k))
        for a, b, batch, m, n, k in cases
    ]
    for case, (a, b), result in zip(cases, pairs, multiply_all(pairs, jit), strict=True):
        exact = a.values @ b.values.swapaxes(1, 2)
        magnitude = np.abs(a.values) @ np.abs(b.values).swapaxes(1, 2)
        assert result.shape == exact.shape, case
        assert (np.abs(result - exact) <= 2.0**-20 * magnitude).all(), case


def every_weight(format):
    """A row for each code under each scale byte. It has that one element, at a varying place."""
    count, block = ELEMENTS[format][1], block_size(format)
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
        exact = (a.values[:, :, None, :] * b.values[:, None, :, :]).sum(axis=-1)
        sizes = np.abs(b.values).max(axis=-1)[:, None, :]
        agrees = (result == exact.astype(np.float32)) | (np.isnan(result) & np.isnan(exact))
        may_flush = (np.abs(exact) < 2.0**-110) | (sizes < 2.0**-126)
        overflowed = (sizes >= 2.0**128) & (result == np.sign(exact) * np.inf)
    wrong = ~(agrees | (may_flush & (result == 0)) | overflowed)
    assert not wrong.any(), (label, np.argwhere(wrong)[:4], result[wrong][:4], exact[wrong][:4])


def probing_rows(m):
    """Rows that are ordinary, huge and tiny, with a different value at each place."""
    sizes = np.resize([1.0, 2.0**100, 2.0**-100], m)
    values = (sizes[:, None] * (1 + np.arange(32) / 32))[None]
    return Operand(values.astype(np.float32), values)
