import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmx
from jaxmx import MXTensor, dequantize, fold_scale
from tests import reference
from tests.reference import FORMATS, MX_FORMATS


def fold_each(tensors, alpha):
    """Folds that are returned, so that none is moved past a dequantize."""
    return [fold_scale(t, alpha) for t in tensors]


def dequantize_each(tensors):
    return [dequantize(t) for t in tensors]


def dequantize_folds(tensors, alpha):
    return dequantize_each(fold_each(tensors, alpha))


@pytest.fixture
def tensors(normal):
    # Large enough that nvfp4's factor, amax / 2688, is still a normal number after 2**-120.
    x = normal(4, 70) * np.float32([[32], [1], [2**-6], [2**-12]])
    return [MXTensor.from_parts(*reference.quantize(x, format)) for format in FORMATS]


def test_a_power_of_two_changes_scale_bytes_alone(run, tensors):
    for power in (0, 1, -3, 40, -90):
        folded = run(fold_each, tensors, np.float32(2.0**power))
        for t, result, values in zip(tensors, folded, run(dequantize_each, folded), strict=True):
            np.testing.assert_array_equal(result.codes, t.codes)
            np.testing.assert_array_equal(
                reference.values(result), reference.values(t) * 2.0**power
            )
            if t.format == "nvfp4":
                np.testing.assert_array_equal(result.scales, t.scales)
            else:
                np.testing.assert_array_equal(result.scales, np.asarray(t.scales, int) + power)
                np.testing.assert_array_equal(result.factor_bits, t.factor_bits)
                reference.assert_same_bits(values, reference.values(t) * 2.0**power)


def test_any_alpha(run, tensors):
    for alpha in np.float32([4.5, -3, 0, 2.0**120, 2.0**-120, 0.1, -1, 3e38, np.inf, np.nan]):
        folded = run(fold_each, tensors, alpha)
        after = run(dequantize_each, folded), run(dequantize_folds, tensors, alpha)
        for t, result, *values in zip(tensors, folded, *after, strict=True):
            np.testing.assert_array_equal(result.codes, t.codes)
            with np.errstate(invalid="ignore"):
                expected = reference.values(t) * alpha
            for found in values:
                reference.assert_ulps(found, expected, 2)
            if alpha == 4.5 and t.format in MX_FORMATS:
                assert (result.factor == 1.125).all() and (result.scales == t.scales + 2).all()


def test_the_guard_is_for_each_row_and_ignores_nan_and_zero_blocks(run):
    elements = np.full((5, 64), 2, np.uint8)
    elements[3, 32:], elements[4, 32:] = 0, 8  # zeros of both signs
    scales = np.uint8([[100, 251], [100, 252], [100, 255], [100, 254], [2, 254]])
    t = MXTensor.from_parts(elements, scales, "mxfp4")
    up, down = run(lambda t: (fold_scale(t, 12), fold_scale(t, -0.125)), t)
    assert up.scales.tolist() == [[103, 254], [100, 252], [103, 255], [103, 254], [5, 254]]
    assert up.factor.tolist() == [1.5, 12, 1.5, 1.5, 1.5]
    assert down.scales.tolist() == [[97, 248], [97, 249], [97, 255], [97, 254], [2, 254]]
    assert down.factor.tolist() == [-1, -1, -1, -1, -0.125]


def test_zeros_stay_zeros_when_scaled_up():
    x = np.zeros((2, 64), np.float32)
    x[1, 0] = 2.0**-120
    for format in MX_FORMATS:
        found = dequantize(fold_scale(jaxmx.quantize(x, format), 2.0**120))
        reference.assert_same_bits(found, x * 2.0**120)


@settings(max_examples=100)
@given(
    scales=st.lists(st.integers(0, 255), min_size=2, max_size=2),
    factor=st.floats(2.0**-60, 2.0**60, width=32),
    alpha=st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False),
)
def test_a_scale_is_never_rounded_and_never_wraps(scales, factor, alpha):
    t = MXTensor.from_parts(np.full(64, 0xC0, np.uint8), np.uint8(scales), "mxint8", factor)
    folded = fold_scale(t, alpha)
    half, exponent = np.frexp(factor * alpha)
    half, carry = np.frexp(np.float32(half))
    exponent += carry - 1
    moved = [s + exponent for s in scales if s != 255]
    if alpha and all(0 <= s <= 254 for s in moved):
        assert folded.scales.tolist() == [s if s == 255 else s + exponent for s in scales]
        assert folded.factor == 2 * half
    else:
        assert folded.scales.tolist() == scales
        reference.assert_same_bits(folded.factor, factor * alpha)


def test_a_thousand_folds_lose_nothing_but_rounding(run, tensors):
    def shrink(tensors):
        return jax.lax.fori_loop(0, 1000, lambda _, ts: fold_each(ts, 0.999), tensors)

    for t, folded in zip(tensors[4:], run(shrink, tensors[4:]), strict=True):
        factor = np.asarray(t.factor)[0]
        for _ in range(1000):
            factor *= np.float32(0.999)
        np.testing.assert_array_equal(folded.codes, t.codes)
        expected = reference.decode(*reference.parts(t)._replace(factor=factor))
        np.testing.assert_array_equal(reference.values(folded), expected)
        np.testing.assert_allclose(expected, reference.values(t) * 0.999**1000, rtol=1e-4)


def test_a_fold_feeds_a_matmul(run, tensors, normal):
    def f(x, a, b, alpha):
        return x @ fold_scale(a, alpha).T, fold_scale(a, -3) @ fold_scale(b, alpha).T

    x, a, b = normal(3, 70), tensors[4], tensors[0]
    for alpha in np.float32([4.5, 0, 2.0**-70, 2.0**100]):
        found = run(f, x, a, b, alpha)
        pairs = (x, a, np.float64(alpha)), (a, b, -3 * np.float64(alpha))
        for result, (left, right, times) in zip(found, pairs, strict=True):
            expected, slack = reference.dot_general(left, right, (((1,), (1,)), ((), ())))
            reference.assert_within(result, expected * times, slack * abs(times))


def test_empty_tensors(run):
    empty = [jaxmx.quantize(np.zeros(shape), "mxfp4") for shape in ((0, 32), (3, 0))]
    assert [x.shape for x in run(dequantize_folds, empty, 3.0)] == [(0, 32), (3, 0)]
    assert [t.shape for t in run(fold_each, empty, 3.0)] == [(0, 32), (3, 0)]


def test_alpha_is_any_real_scalar(tensors):
    t = tensors[4]
    for alpha in (3, 3.0, np.int8(3), np.float64(3), np.array(3), jnp.bfloat16(3), jnp.int32(3)):
        np.testing.assert_array_equal(
            reference.values(fold_scale(t, alpha)), 3 * reference.values(t)
        )
    with pytest.raises(ValueError, match=r"alpha must be a scalar, but has shape \(4,\)"):
        fold_scale(t, jnp.ones(4))
    with pytest.raises(TypeError, match=r"alpha must be a real number.*complex"):
        fold_scale(t, 1j)
    with pytest.raises(TypeError, match="t must be an MXTensor"):
        fold_scale(np.ones(4), 2)
