"""Every code under every scale byte, through each of the CPU's decoders."""

import numpy as np
import pytest

from tests.kernels.operands import (
    Operand,
    assert_exact,
    check_pairs,
    every_weight,
    from_codes,
    multiply_all,
    probing_rows,
    random_operand,
)
from tests.reference import FORMATS, SPECS

STREAMED, BROADCAST, PANELLED = 3, 5, 33


def test_every_weight_enters_the_sum_exactly(cpu):
    pairs = [(probing_rows(STREAMED), every_weight(format)) for format in FORMATS]
    # The other kernels share the decoders, but may carry their values as pairs of bf16.
    pairs += [(probing_rows(BROADCAST), every_weight(name)) for name in ("mxfp8_e4m3", "mxint8")]
    pairs += [(probing_rows(PANELLED), every_weight(name)) for name in ("mxfp4", "mxfp6_e3m2")]
    # With no huge row, no strip takes the slow path.
    small = probing_rows(STREAMED, sizes=(1.0, 2.0**-126, 2.0**-60))
    pairs += [(small, every_weight(format)) for format in FORMATS]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        assert_exact(result, a, b, b.stored)


@pytest.mark.parametrize("cpu", ["host", "x86-64-v4", "x86-64-v3"], indirect=True)
def test_integer_kernels_take_every_code_and_scale(cpu):
    codes = np.resize(np.array([127, -128, 1, -1, 64, -77, 3], np.int8), (1, 6, 32)).view(np.uint8)
    scales = np.array([127, 254 - 1, 1, 255, 200, 30], np.uint8).reshape(1, 6, 1)
    codes[0, 2] = 64  # under the smallest scales, only the large codes are normal numbers
    pairs = [
        (from_codes(codes[:, rows], scales[:, rows], "mxint8"), every_weight(format))
        for format in ("mxfp4", "mxint8")
        for rows in (np.arange(m) % 6 for m in (4, 6, 12))
    ]
    # Without the huge row and the NaN, the sums stay lifted.
    small = from_codes(codes[:, [0, 2, 5, 5]], scales[:, [0, 2, 5, 5]], "mxint8")
    pairs += [(small, every_weight(format)) for format in ("mxfp4", "mxint8")]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        assert_exact(result, a, b, (a.stored, b.stored))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3"], indirect=True)
def test_sums_that_overflow_only_while_lifted_are_right(cpu):
    rng = np.random.default_rng(0)
    a = random_operand(rng, "bf16", 2, 2, 200)
    huge = a.values * np.array([1.0, 2.0**100])[:, None]
    codes = rng.integers(0, 256, (2, 2, 200), np.uint8)
    scales = np.repeat(np.array([[[127], [230]]] * 2, np.uint8), 7, axis=2)
    lefts = [Operand(huge.astype(np.float32), huge)] * 2 + [from_codes(codes, scales, "mxint8", 3)]
    rights = [random_operand(rng, kind, 2, 13, 200) for kind in ("mxfp8_e4m3", "mxint8", "mxfp4")]
    check_pairs(list(zip(lefts, rights, strict=True)))


def test_a_nan_changes_no_bit_of_the_other_sums():
    rng = np.random.default_rng(0)
    a = random_operand(rng, "f32", 1, 2, 1024)
    codes = rng.integers(0, 256, (1, 301, 1024), np.uint8)
    scales = rng.integers(120, 130, (1, 301, 32), np.uint8)
    is_spoilt = np.arange(301) % 5 == 0
    spoilt = np.where(is_spoilt[:, None], np.uint8(255), scales)
    clean, found = multiply_all([(a, from_codes(codes, s, "mxint8")) for s in (scales, spoilt)])
    np.testing.assert_array_equal(found, np.where(is_spoilt, np.nan, clean))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v4", "x86-64-v3"], indirect=True)
def test_a_block_of_integers_sums_exactly_even_at_the_extremes(cpu):
    rng = np.random.default_rng(0)

    def blocks(format, rows, extremes, count=1):
        codes = rng.integers(0, 1 << SPECS[format].bits, (1, rows, 32 * count), np.uint8)
        codes[0, :2] = np.array(extremes)[:, None]
        scales = rng.integers(100, 150, (1, rows, 1), np.uint8).repeat(count, axis=2)
        return from_codes(codes, scales, format)

    pairs = [
        (blocks("mxint8", m, (0x7F, 0x80)), blocks(format, 70, extremes))
        for format, extremes in (("mxfp4", (0x7, 0xF)), ("mxint8", (0x7F, 0x80)))
        for m in (2, 9, 16)
    ]
    # A block in each lane. They share a scale, so that f32 holds their sum too.
    pairs += [(blocks("mxint8", 2, (0x7F, 0x80), 16), blocks("mxfp4", 2, (0x7, 0xF), 16))]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        np.testing.assert_array_equal(result, a.values @ b.values.swapaxes(1, 2))
