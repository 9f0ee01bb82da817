"""Tensors that come from, or stand for, f16 and bf16."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from tests import reference

LARGEST = 65504
W = np.float16([LARGEST, -LARGEST, 62000, 1] * 8)


def as_f16(values):
    return np.clip(values, -LARGEST, LARGEST).astype(np.float16)


@pytest.mark.parametrize("jit", [jax.jit, jaxmx.jit])
def test_a_finite_f16_weight_stays_finite(jit):
    def f(w):
        return [
            jaxmx.fake_quantize(w, "mxfp8_e5m2", scale="mse"),
            jaxmx.dequantize(jaxmx.quantize(w, "mxfp4", scale="rceil"), jnp.float16),
            jaxmx.dequantize(jaxmx.quantize(w, "nvfp4", tensor_scale=1e3), jnp.float16),
        ]

    cases = [("mxfp8_e5m2", "mse"), ("mxfp4", "rceil"), ("nvfp4", "floor", 1e3)]
    for found, case in zip(jit(f)(W), cases, strict=True):
        exact = reference.decode(*reference.quantize(W, *case))
        assert exact.max() >= 2**16
        np.testing.assert_array_equal(found, as_f16(exact), strict=True)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxint8", None])
def test_in_an_f16_model_too(format):
    def model(w, x):
        return x @ w, w[0]

    w, x = np.stack([W, W], 1), np.eye(32, dtype=np.float16)[:2]
    if format:
        w = jaxmx.MXTensor.from_parts(*reference.quantize(w.T, format, "ceil")).T
        w = dataclasses.replace(w, dtype_name="float16")
    products, row = jax.jit(jaxmx.autocast(model))(w, x)
    np.testing.assert_array_equal(products, [[LARGEST] * 2, [-LARGEST] * 2])
    np.testing.assert_array_equal(row, LARGEST)


def test_under_a_fitted_factor_too():
    t = jaxmx.MXTensor.from_parts(*reference.quantize(W[None], "mxfp4", "ceil")[:3], 1.1)
    t = dataclasses.replace(t, dtype_name="float16")
    lookup = jax.jit(jaxmx.autocast(lambda t, x: (x @ t, t + 0)))(t, np.float16([1]))[1]
    for found in (jaxmx.dequantize(t, t.dtype), lookup):
        np.testing.assert_array_equal(found, as_f16(reference.values(t)))


def test_what_f16_never_held_still_overflows():
    t = jaxmx.quantize(np.float32([1e5, -1e5, 0]), "mxint8")
    np.testing.assert_array_equal(jaxmx.dequantize(t, jnp.float16), [np.inf, -np.inf, 0])


def test_saturating_keeps_the_gradient():
    gradient = jax.jit(jax.grad(lambda w: jaxmx.fake_quantize(w, "mxfp4", scale="ceil")[0]))(W)
    np.testing.assert_array_equal(gradient, np.eye(32)[0])


def test_an_export_keeps_the_type_that_a_tensor_stands_for(tmp_path):
    plain = jaxmx.quantize(W, "mxfp4")
    t = dataclasses.replace(plain, dtype_name="bfloat16")
    jaxmx.export(lambda t: jaxmx.fold_scale(t, 2), t, path=tmp_path / "model")
    for argument in (t, plain):
        found = jaxmx.load(tmp_path / "model")(argument)
        assert found.dtype == jnp.bfloat16
        np.testing.assert_array_equal(reference.values(found), 2 * reference.values(t))
