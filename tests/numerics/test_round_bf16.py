import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxmx
from jaxmx import round_bf16
from tests import reference


def test_every_bf16_with_every_kind_of_remainder(run):
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (high | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    reference.assert_same_bits(run(round_bf16, x), reference.round_bf16(x))


def test_known_values(run):
    assert run(round_bf16, np.float32([1.7640524, np.pi])).tolist() == [1.765625, 3.140625]


def test_no_optimizer_removes_it(run, normal):
    def f(x, y):
        highest = jax.lax.Precision.HIGHEST
        return (
            round_bf16(x).sum(axis=1),
            jnp.matmul(round_bf16(x), y, precision=highest),
            jnp.matmul(round_bf16(x), y[:, 0], precision=highest),
            y - round_bf16(round_bf16(x + y) - x),
        )

    x, y = normal(2, 16, 16)
    *sums, residual = run(f, x, y)
    rounded = reference.round_bf16(x)
    for found, other in zip(sums, (np.ones(16), y, y[:, 0]), strict=True):
        slack = 17 * reference.F32_ROUNDOFF * (abs(rounded) @ abs(other))
        reference.assert_within(found, rounded @ other, slack)
        assert (abs(x.astype(float) @ other - rounded @ other) > 10 * slack).mean() > 0.8
    expected = y - reference.round_bf16(reference.round_bf16(x + y) - x)
    assert (expected != 0).all()
    reference.assert_same_bits(residual, expected)


def test_a_nan_whose_payload_is_in_the_low_bits_stays_nan_in_a_dot(run):
    x = np.uint32([[0x7F800001], [0xFF808000], [0x7FFFFFFF], [0xFFFFFFFF]]).view(np.float32)
    for product in run(lambda x, w: (jaxmx.matmul(x, w), jaxmx.matmul(w, x.T)), x, np.ones((1, 1))):
        assert np.isnan(product).all()


def test_bf16_arrays_pass_through_unchanged(run):
    bits = np.arange(1 << 16).astype(np.uint16)
    same, reversed_ = run(lambda x: (x, x[::-1]), jnp.asarray(bits.view(ml_dtypes.bfloat16)))
    assert same.dtype == reversed_.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(same).view(np.uint16), bits)
    expected = bits[::-1].view(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(np.asarray(reversed_, np.float32), expected)


def test_the_emitted_dots_are_bf16_by_bf16_into_f32(normal):
    def loss(x, w, t):
        return jaxmx.linear(jaxmx.linear(x, w), t).sum()

    step = jax.value_and_grad(loss, (0, 1))
    arguments = normal(8, 32), normal(32, 32), jaxmx.quantize(normal(32, 8), "mxfp4", 0)
    lowered = [
        jaxmx.jit(step, target="cpu").lower(*arguments),
        jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",)),
    ]
    for text in (low.as_text() for low in lowered):
        dots = re.findall(r"stablehlo.dot_general.* : (.*)", text)
        assert len(dots) == 5
        for types in dots:
            assert re.findall(r"x(\w?f\d+)>", types) == ["bf16", "bf16", "f32"]
