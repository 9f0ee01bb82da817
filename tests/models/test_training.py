"""Quantizing in flight, and training beside frozen weights."""

import equinox as eqx
import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxmx
from tests.models.reference import bf16, decoded, dot_formats, normal, pack

W, X, G = normal(0, 64, 32), normal(1, 32, 64), normal(2, 32, 32)
ELEMENTS = {
    "mxfp4": gfloat.formats.format_info_ocp_e2m1,
    "mxfp8_e4m3": gfloat.formats.format_info_ocp_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_ocp_e5m2,
}


def rounded(x, format, axis, rule):
    element = ELEMENTS[format]
    moved = np.moveaxis(x.astype(np.float64), axis, -1)
    blocks = moved.reshape(-1, 32)
    amax = abs(blocks).max(1, keepdims=True)
    floor = np.floor(np.log2(amax)) - element.emax
    exponents = {
        "floor": [floor],
        "rceil": [np.ceil(np.log2(amax / element.max))],
        "mse": [floor, floor - 1, floor + 1],
    }[rule]
    tries = np.stack(
        [gfloat.round_ndarray(element, blocks / 2**e, sat=True) * 2**e for e in exponents]
    )
    best = tries[((tries - blocks) ** 2).sum(2).argmin(0), np.arange(len(blocks))]
    return np.moveaxis(best.reshape(moved.shape), -1, axis)


def linear(w, x):
    return x @ w


def forward_and_backward(fn, w=W, x=X, g=G):
    def both(w, x):
        y, pullback = jax.vjp(fn, w, x)
        return y, *pullback(g)

    return jax.jit(both)(w, x)


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize("scale", [None, "floor"])
@pytest.mark.parametrize(
    "fn", [linear, lambda w, x: jnp.einsum("dn,btd->nbt", w, x.reshape(4, 8, 64)).reshape(32, 32).T]
)
def test_each_of_the_three_dots_quantizes_along_its_own_contracted_axis(fn, scale):
    def w(axis):
        return rounded(W, "mxfp4", axis, scale or "mse")

    def x(axis):
        return rounded(X, "mxfp8_e4m3", axis, scale or "rceil")

    def g(axis):
        return rounded(G, "mxfp8_e5m2", axis, scale or "rceil")

    cast = jaxmx.autocast(fn, "mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", scale)
    assert_close(forward_and_backward(cast), [x(1) @ w(0), x(0).T @ g(0), g(1) @ w(1).T])


def test_without_a_gradient_format_the_derivative_is_straight_through():
    w, x = rounded(W, "mxfp4", 0, "mse"), rounded(X, "mxfp8_e4m3", 1, "rceil")
    cast = jaxmx.autocast(linear, "mxfp4", "mxfp8_e4m3")
    assert_close(forward_and_backward(cast), [x @ w, x.T @ bf16(G), bf16(G) @ w.T])
    assert_close([jax.jit(lambda: jax.jvp(cast, (W, X), (W, X))[1])()], [x @ bf16(W) + bf16(X) @ w])


def test_per_example_gradients():
    cast = jaxmx.autocast(lambda w, x: (x @ w * G).sum(), *["mxfp8_e4m3"] * 3)
    batch = np.stack([X, X[::-1] / 3])
    expected = [
        rounded(x, "mxfp8_e4m3", 0, "rceil").T @ rounded(G, "mxfp8_e4m3", 0, "rceil") for x in batch
    ]
    assert_close(jax.jit(jax.vmap(jax.grad(cast), (None, 0)))(W, batch), expected)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_training_sees_the_quantizer_that_ships(format):
    def model(w, x):
        return jnp.einsum("thk,hkd->td", x.reshape(-1, 8, 8), w)

    w = W.reshape(8, 8, 32)
    shipped = jaxmx.quantize_params(model, w, X, format=format)
    assert_close(
        [jax.jit(jaxmx.autocast(model, weights=format))(w, X)],
        [jax.jit(jaxmx.autocast(model))(shipped, X)],
    )


QUANTIZED, PLAIN = ("mxint8", "mxfp4"), (None, None)
SQUARE = normal(3, 64, 64)


def recurrent(p, x):
    """The state starts as a parameter, but is an activation from the second turn on."""
    return lax.scan(lambda h, row: (h @ p["w"] + row[None], None), p["other"], x)[0]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda p, x: (x @ p["w"]) @ x.T, [QUANTIZED, PLAIN]),
        (lambda p, x: x @ (jnp.tanh(p["w"]) * 2).T, [QUANTIZED]),
        (lambda p, x: x @ (p["w"] + p["w"] @ p["other"]), [("mxfp4", "mxfp4"), QUANTIZED]),
        (lambda p, x: X @ p["w"] @ p["other"], [QUANTIZED] * 2),
        (lambda p, x: jnp.ones((2, 64)) @ p["w"] @ p["other"], [QUANTIZED] * 2),
        (lambda p, x: p["other"][x.argmax(1)] @ p["w"], [QUANTIZED]),
        (lambda p, x: x @ jnp.stack([p["w"], p["other"]])[x.argmax() % 2], [QUANTIZED]),
        (lambda p, x: jaxmx.linear(x, p["w"]), [QUANTIZED]),
        (recurrent, [QUANTIZED]),
    ],
)
def test_only_dots_with_a_weight_are_quantized(model, expected):
    cast = jaxmx.autocast(model, weights="mxfp4", activations="mxint8")
    assert dot_formats(cast, {"w": SQUARE, "other": SQUARE}, X) == expected


def test_rules_pick_formats_by_path_and_packed_weights_keep_theirs():
    def model(p, x):
        layer = jax.jit(linear)
        return layer(
            p["frozen"], layer(p["head"]["w"], layer(p["body"][1], layer(p["body"][0], x)))
        )

    params = {"body": [SQUARE, SQUARE], "head": {"w": SQUARE}, "frozen": pack(W, 0, "nvfp4")}
    cast = jaxmx.autocast(model, "mxfp4", "mxint8", rules={"body/1": "mxfp6_e2m3", "head": None})
    expected = [QUANTIZED, ("mxint8", "mxfp6_e2m3"), PLAIN, ("mxint8", "nvfp4")]
    assert dot_formats(cast, params, X) == expected


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (linear, {"weights": "mxfp4", "rules": {"head": None}}, "'head' matches no leaf"),
        (jnp.add, {"weights": "mxfp4"}, "add has no weight to quantize"),
        (linear, {"gradients": "fp8"}, "unknown format 'fp8'"),
        (linear, {"scale": "up"}, "unknown scale rule 'up'"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(fn, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        jaxmx.autocast(fn, **options)(SQUARE, SQUARE)
    assert isinstance(caught.value, jaxmx.JaxmxError)


def lora_loss(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + x @ layer["a"] @ layer["b"])
    return jnp.square(x - 0.5).mean()


def lora(width, depth):
    w = pack(normal(0, width, width) / width**0.5, 0)
    return [
        {"w": w, "a": normal(i, width, 2) / 8, "b": np.zeros((2, width), np.float32)}
        for i in range(depth)
    ]


def adapter_gradients(loss):
    def gradients(layers, x):
        adapters = [{"a": layer["a"], "b": layer["b"]} for layer in layers]
        return jax.grad(
            lambda new: loss([old | part for old, part in zip(layers, new, strict=True)], x)
        )(adapters)

    return gradients


@pytest.mark.parametrize("formats", [(), (None, "mxfp8_e4m3"), (None, "mxfp8_e4m3", "mxfp8_e4m3")])
def test_lora_keeps_frozen_weights_packed_between_the_passes(formats):
    layers, loss = lora(64, 3), jaxmx.autocast(lora_loss, *formats)
    saved = jax.eval_shape(lambda x: jax.vjp(lambda x: loss(layers, x), x)[1], X[:4])
    floats = [leaf.size for leaf in jax.tree.leaves(saved) if leaf.dtype != np.uint8]
    assert max(floats) < 64 * 64
    actual = jax.jit(adapter_gradients(loss))(layers, X)
    expected = jax.jit(adapter_gradients(lora_loss))(decoded(layers), X)
    for found, exact in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found["b"], exact["b"], atol=0.15 * abs(exact["b"]).max())


def test_lora_decodes_no_matrix():
    gradients = adapter_gradients(jaxmx.autocast(lora_loss))
    explanation = jaxmx.explain(gradients, lora(64, 3), X)
    assert not any("dequantize" in operation.what for operation in explanation.operations)
    backward = [x.count for x in explanation.operations if "mxfp4T" in x.under_jaxmx_jit]
    assert backward == [2]  # the first layer's input needs no gradient


def test_a_thousand_adamw_steps_leave_frozen_weights_bit_for_bit():
    layers, loss = lora(64, 1), jaxmx.autocast(lora_loss)
    optimizer = optax.adamw(1e-2, weight_decay=0.1)

    def step(state, _):
        layers, moments = state
        value, gradients = eqx.filter_value_and_grad(loss)(layers, X + 1)
        floats = eqx.filter(layers, eqx.is_inexact_array)
        updates, moments = optimizer.update(gradients, moments, floats)
        return (eqx.apply_updates(layers, updates), moments), value

    with jax.numpy_dtype_promotion("standard"):
        moments = optimizer.init(eqx.filter(layers, eqx.is_inexact_array))
        (trained, _), losses = lax.scan(step, (layers, moments), length=1000)
    assert losses[-1] < losses[0] / 2
    jax.tree.map(np.testing.assert_array_equal, trained[0]["w"], layers[0]["w"])
