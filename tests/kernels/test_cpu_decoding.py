"""Every code under every scale byte, through each of the CPU's decoders."""

import numpy as np
import pytest

from tests.kernels.operands import (
    assert_exact,
    every_weight,
    from_codes,
    multiply_all,
    probing_rows,
)
from tests.reference import FORMATS, SPECS

STREAMED, PANELLED = 3, 5


def test_every_weight_enters_the_sum_exactly(cpu):
    pairs = [(probing_rows(STREAMED), every_weight(format)) for format in FORMATS]
    # The panel kernel shares the decoders, but carries their values as pairs of bf16.
    pairs += [(probing_rows(PANELLED), every_weight(name)) for name in ("mxfp4", "mxfp8_e5m2")]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        assert_exact(result, a, b, b.stored)


@pytest.mark.parametrize("cpu", ["host", "x86-64-v4", "x86-64-v3"], indirect=True)
def test_integer_kernels_take_every_code_and_scale(cpu):
    codes = np.resize(np.array([127, -128, 1, -1, 64, -77, 3], np.int8), (1, 6, 32)).view(np.uint8)
    scales = np.array([127, 254 - 1, 1, 255, 200, 30], np.uint8).reshape(1, 6, 1)
    codes[0, 2] = 64  # under the smallest scales, only the large codes are normal numbers
    pairs = [
        (from_codes(codes[:, :m], scales[:, :m], "mxint8"), every_weight(format))
        for format in ("mxfp4", "mxint8")
        for m in (4, 6)
    ]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        assert_exact(result, a, b, (a.stored, b.stored))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v4", "x86-64-v3"], indirect=True)
def test_a_block_of_integers_sums_exactly_even_at_the_extremes(cpu):
    rng = np.random.default_rng(0)

    def blocks(format, rows, extremes):
        codes = rng.integers(0, 1 << SPECS[format].bits, (1, rows, 32), np.uint8)
        codes[0, :2] = np.array(extremes)[:, None]
        return from_codes(codes, rng.integers(100, 150, (1, rows, 1), np.uint8), format)

    pairs = [
        (blocks("mxint8", m, (0x7F, 0x80)), blocks(format, 40, extremes))
        for format, extremes in (("mxfp4", (0x7, 0xF)), ("mxint8", (0x7F, 0x80)))
        for m in (2, 9)
    ]
    for (a, b), result in zip(pairs, multiply_all(pairs), strict=True):
        np.testing.assert_array_equal(result, a.values @ b.values.swapaxes(1, 2))
