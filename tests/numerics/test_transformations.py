"""The primitives under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from jaxmx import dequantize, fold_scale, matmul, quantize
from tests import reference
from tests.reference import assert_dot

BYTES = np.ones((2, 1), np.uint8)


def test_backward_dots_are_the_same_dot(run, normal):
    def f(x, w, t, g):
        dense = jax.vjp(matmul, x, w)[1](g)
        (packed,) = jax.vjp(lambda x: x @ t, x)[1](g)
        (narrow,) = jax.vjp(lambda x: matmul(x, w), x.astype(jnp.bfloat16))[1](g)
        return *dense, packed, narrow

    x, w, g = normal(5, 40), normal(40, 6), normal(5, 6)
    t = quantize(w, "nvfp4", 0)
    dx, dw, packed, narrow = run(f, x, w, t, g)
    assert_dot(dx, g, w.T)
    assert_dot(dw, x.T, g)
    assert_dot(packed, g, t.T)
    assert narrow.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(narrow, np.float64), reference.round_bf16(dx))


def test_jvp(normal):
    x, w, dx, dw = normal(4, 8, 8)
    _, tangent = jax.jvp(matmul, (x, w), (dx, dw))
    assert_dot(tangent, np.hstack([dx, x]), np.vstack([w, dw]))


def test_second_order(run):
    def f(x, w, t):
        def loss(x, w):
            return (matmul(jaxmx.round_bf16(x), w) ** 2).sum() / 2

        def packed(x):
            return ((jaxmx.fake_quantize(x, "mxint8") @ t) ** 2).sum() / 2

        mixed = jax.grad(lambda w: jax.grad(loss)(x, w).sum())(w)
        return jax.hessian(loss)(x, w), jax.jacrev(jax.grad(packed))(x), mixed

    # Small integers, which every format and every rounding holds exactly.
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in (5, (5, 3)))
    dense, packed, mixed = run(f, x, w, quantize(w, "mxfp4", 0))
    np.testing.assert_array_equal(dense, w @ w.T)
    np.testing.assert_array_equal(packed, w @ w.T)
    np.testing.assert_array_equal(mixed, np.outer(x, w.sum(0)) + (x @ w)[None])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "f",
    [
        jaxmx.round_bf16,
        lambda x: jaxmx.fake_quantize(x, "mxfp4", 0, key=jax.random.key(0)),
        lambda x: jaxmx.fake_quantize(x, "nvfp4", tensor_scale=abs(x).max()),
    ],
)
def test_straight_through(normal, f, dtype):
    x, g = normal(2, 4, 33).astype(dtype)
    x[0, 0] = np.inf

    def both_ways(x, g):
        y, pull_back = jax.vjp(f, x)
        return jax.jvp(f, (x,), (g,))[1].astype(dtype), *pull_back(g.astype(y.dtype))

    for found in jax.jit(both_ways)(x, g):
        np.testing.assert_array_equal(found, g, strict=True)


def forward(f):
    return lambda x: jax.jvp(f, (x,), (x,))


@pytest.mark.parametrize("differentiate", [jax.grad, forward, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda a: quantize(jnp.full(32, a), "mxfp4"), "fake_quantize"),
        (lambda a: quantize(np.ones(32), "nvfp4", tensor_scale=a), "fake_quantize"),
        (lambda a: fold_scale(quantize(np.ones(32), "mxfp4"), a), r"dequantize\(t\) \* alpha"),
        (lambda a: jaxmx.MXTensor.from_parts(BYTES, BYTES, "mxfp4", a), "in its factor"),
        (lambda a: jaxmx.MXTensor.from_parts(BYTES, BYTES, "nvfp4", [a, 1.0]), "in its factor"),
    ],
)
def test_a_missing_derivative_is_an_error_and_not_a_zero(differentiate, make, advice):
    with pytest.raises(jaxmx.JaxmxError, match=advice):
        differentiate(lambda a: dequantize(make(a)).sum())(2.0)


def test_stop_gradient_makes_them_constants():
    def f(a):
        frozen = lax.stop_gradient(a)
        return a * dequantize(fold_scale(quantize(jnp.full(32, frozen), "mxfp4"), frozen)).sum()

    def with_factor(a):
        t = jaxmx.MXTensor.from_parts(2 * BYTES, 127 * BYTES, "mxfp4", lax.stop_gradient(a))
        return a * dequantize(t).sum()

    assert jax.grad(f)(2.0) == 128
    assert jax.grad(with_factor)(2.0) == jax.grad(jax.jit(with_factor))(2.0) == 4


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_vmap_of_quantize_and_dequantize(normal, format):
    def f(x):
        t = quantize(x, format, 0)
        return t, dequantize(t), jaxmx.round_bf16(x)

    x = normal(40, 3, 2)
    t, values, rounded = jax.jit(jax.vmap(f, in_axes=1))(x)
    expected = np.stack([reference.fake_quantize(x[:, i], format, axis=0) for i in range(3)])
    np.testing.assert_array_equal(reference.values(t), expected)
    reference.assert_ulps(values, expected, 2)
    reference.assert_same_bits(rounded, reference.round_bf16(x.swapaxes(0, 1)))


def test_vmap_over_keys_alone(normal):
    x, keys = normal(2, 32), jax.random.split(jax.random.key(0), 3)
    one = jax.jit(lambda key: quantize(x, "mxfp4", key=key))
    np.testing.assert_array_equal(
        reference.values(jax.vmap(one)(keys)), [reference.values(one(key)) for key in keys]
    )


def test_vmap_of_folds(run, normal):
    def f(t, alphas):
        over_alpha = jax.vmap(fold_scale, (None, 0))
        return (
            jax.vmap(fold_scale)(t, alphas),
            jax.vmap(over_alpha, (0, None))(t, alphas),
            jax.vmap(jax.vmap(fold_scale, (0, None)), (None, 0))(t, alphas),
            jax.vmap(lambda a: jnp.ones(40) @ fold_scale(t[0], a))(alphas),
        )

    t, alphas = quantize(normal(3, 40, 2), "mxfp4", 1), np.float32([4.5, -2, 0])
    paired, *tables, products = run(f, t, alphas)
    table = reference.values(t)[:, None] * alphas[:, None, None]
    np.testing.assert_array_equal(reference.values(paired), table[range(3), range(3)])
    np.testing.assert_array_equal(reference.values(tables[0]), table)
    np.testing.assert_array_equal(reference.values(tables[1]), table.swapaxes(0, 1))
    np.testing.assert_array_equal(products, table[0].sum(axis=1))


@pytest.mark.parametrize("in_axes", [(1, None), (None, 1), (1, 1), (0, 1)])
@pytest.mark.parametrize("packed", ["", "a", "b", "ab"])
def test_vmap_of_a_batched_dot(normal, in_axes, packed):
    def maker(name):
        return lambda x: quantize(x, "mxint8") if name in packed else x

    numbers = (((2,), (2,)), ((1,), (0,)))
    stacks = [
        [maker(name)(x) for x in normal(2, *shape)]
        for name, shape in (("a", (4, 3, 33)), ("b", (3, 5, 33)))
    ]
    arguments = [
        xs[0] if axis is None else jax.tree.map(lambda *x, axis=axis: np.stack(x, axis), *xs)
        for xs, axis in zip(stacks, in_axes, strict=True)
    ]
    found = jax.jit(jax.vmap(lambda a, b: jaxmx.dot_general(a, b, numbers), in_axes))(*arguments)
    for i in range(2):
        a, b = (xs[0 if axis is None else i] for xs, axis in zip(stacks, in_axes, strict=True))
        assert_dot(found[i], a, b, numbers)


def test_scan_over_stacked_layers_with_cond_checkpoint_and_grad(run):
    def f(x, layers, skips):
        @jax.checkpoint
        def layer(x, inputs):
            w, skip = inputs
            return lax.cond(skip, lambda x, w: x, lambda x, w: x @ fold_scale(w, 2), x, w), None

        return jax.value_and_grad(lambda x: lax.scan(layer, x, (layers, skips))[0].sum())(x)

    rng = np.random.default_rng(0)
    w, x = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((3, 40, 40), (2, 40)))
    layers = jax.tree.map(lambda *xs: jnp.stack(xs), *(quantize(one, "mxfp4", 0) for one in w))
    assert layers.shape == w.shape
    total, gradient = run(f, x, layers, np.array([False, True, False]))
    assert total == (4 * x @ w[0] @ w[2]).sum()
    np.testing.assert_array_equal(gradient, np.ones_like(x) @ (4 * w[0] @ w[2]).T)


def everything(x, w, alpha):
    t = fold_scale(quantize(w, "nvfp4", 0), alpha)
    noisy = quantize(x, "mxfp8_e5m2", scale="mse", key=jax.random.key(0))
    gradient = jax.grad(lambda x: jaxmx.linear(x, t).sum())(x)
    return t, noisy, dequantize(t), x @ t, jaxmx.round_bf16(x), gradient


def check_everything(results, x, w):
    t, noisy, values, y, rounded, gradient = results
    assert [leaf.dtype for leaf in jax.tree.leaves(t)] == [np.uint8, np.uint8, np.uint32]
    np.testing.assert_array_equal(
        reference.values(t), 2 * reference.fake_quantize(w, "nvfp4", axis=0)
    )
    np.testing.assert_array_equal(noisy.scales, reference.quantize(x, "mxfp8_e5m2", "mse").scales)
    assert values.dtype == np.float32
    reference.assert_ulps(values, reference.values(t), 2)
    assert_dot(y, x, t)
    reference.assert_same_bits(rounded, reference.round_bf16(x))
    assert_dot(np.asarray(gradient, np.float32), np.ones(y.shape), t.T)


def test_x64(run, normal):
    x, w = normal(2, 32) * np.float64(1 + 1e-9), normal(32, 4) * np.float64(1 + 1e-9)
    with jax.enable_x64(True):
        results = run(everything, jnp.asarray(x), jnp.asarray(w), 2.0)
        assert results[-1].dtype == np.float64
        assert dequantize(results[0], jnp.float64).dtype == np.float64
    check_everything(results, x, w)


def test_disable_jit_and_the_debugging_checks(normal):
    x, w = normal(2, 32), normal(32, 4)
    with jax.disable_jit(), jax.enable_checks(True), jax.debug_nans(True):
        results = everything(x, w, 2)
    check_everything(results, x, w)


def test_eval_shape(normal):
    t, _, values, y, *_ = jax.eval_shape(everything, normal(2, 32), normal(32, 4), 2.0)
    assert (t.shape, t.axis, values.shape, y.shape) == ((32, 4), -2, (32, 4), (2, 4))


def test_jax_export_serializes_with_a_symbolic_batch(normal):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), np.float32)
    x, w = normal(2, 32), normal(32, 4)
    exported = jax.export.export(jax.jit(everything))(rows, w, np.float32(2))
    restored = jax.export.deserialize(exported.serialize())
    check_everything(restored.call(x, w, np.float32(2)), x, w)


def test_jax_export_takes_a_tensor_and_keeps_its_gradient(normal):
    x, t = normal(2, 32), quantize(normal(32, 4), "mxfp4", 0)
    exported = jax.export.export(jax.jit(matmul))(x, t)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_dot(restored.call(x, t), x, t)
    assert_dot(jax.grad(lambda x: restored.call(x, t).sum())(x), np.ones((2, 4)), t.T)
