"""Which dots are layers, and which operands are weights, for all three functions alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.models.reference import bf16, decoded, dot_formats, is_mx, normal

W, X = normal(0, 64, 64), normal(1, 12, 64)
MASK = (normal(2, 64, 64) > 0).astype(np.float32)
GAINS = np.exp(normal(3, 1, 64))
ROTATION = np.linalg.qr(normal(4, 64, 64))[0]
SMALL_ROTATION = np.linalg.qr(normal(5, 16, 16))[0]
ORDER = np.random.default_rng(6).permutation(64)
IDS = np.random.default_rng(7).integers(257, 50_000, (12, 64), np.int32)
QUANTIZED = ("mxint8", "mxfp4")


def as_float(ids):
    return ids.astype(jnp.float32)


@jax.custom_jvp
def with_own_derivative(a, b):
    return a @ b


with_own_derivative.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1]))

NOT_LAYERS = {
    "ids": lambda x, ids: x @ as_float(ids).T,
    "mixed types": lambda x, ids: lax.dot(ids, x.T, preferred_element_type=jnp.float32),
    "shifted ids": lambda x, ids: jnp.einsum("td,sd->ts", 2 * as_float(ids)[::-1] - 1, x),
    "one-hot": lambda x, ids: jax.nn.one_hot(ids[:, 0] % 12, 12) @ x,
    "expected position": lambda x, ids: jax.nn.softmax(x) @ jnp.arange(1000.0, 1064),
    "closed-over ids": lambda x, ids: x @ as_float(jnp.asarray(IDS)).T,
    "in a loop": lambda x, ids: lax.map(jax.jit(lambda row: x @ row), as_float(ids)),
    "differentiated": lambda x, ids: jax.jvp(
        lambda x: with_own_derivative(x, as_float(ids).T), [x], [x]
    ),
    "coordinates": lambda x, ids: x[:, :3] @ W[:3, :3],
    "two short axes": lambda x, ids: jnp.einsum("tij,ij->t", x[:, :4].reshape(-1, 2, 2), W[:2, :2]),
}


@pytest.mark.parametrize("case", NOT_LAYERS)
def test_what_is_no_layer_is_not_rounded(case):
    def model(w, x, ids):
        return NOT_LAYERS[case](x, ids), x @ w

    assert dot_formats(jaxmx.autocast(model), W, X, IDS) == [(None, None)]
    assert dot_formats(jaxmx.autocast(model, "mxfp4", "mxint8"), W, X, IDS) == [QUANTIZED]


def test_ids_and_positions_stay_exact_though_the_first_argument_is_no_weight():
    pick = jaxmx.autocast(lambda choice: jax.nn.one_hot(choice, 64) @ as_float(jnp.asarray(IDS[0])))
    np.testing.assert_array_equal(jax.jit(pick)(np.arange(64)), IDS[0])
    expected = jaxmx.autocast(lambda weights: weights @ jnp.arange(1001.0, 1065))
    np.testing.assert_array_equal(jax.jit(expected)(np.eye(64)), np.arange(1001, 1065))


@pytest.mark.parametrize(("length", "dots"), [(3, 1), (4, 2)])
def test_two_activations_are_rounded_unless_they_are_points(length, dots):
    def model(w, x):
        points = (x @ w)[:, :length]
        return points @ points.T

    assert len(dot_formats(jaxmx.autocast(model), W, X)) == dots


def test_ids_stay_exact_under_a_derivative_of_autocast():
    cast = jaxmx.autocast(lambda _, x, ids: with_own_derivative(x, as_float(ids).T))
    eye = np.eye(64, dtype=np.float32)
    for result in jax.jit(lambda x: jax.jvp(lambda x: cast(W, x, IDS), [x], [x]))(eye):
        np.testing.assert_array_equal(result, IDS.T)


def test_integers_that_meet_a_weight_are_a_layers_input():
    cast = jaxmx.autocast(lambda w, pixels: as_float(pixels) @ w)
    pixels = (IDS % 256).astype(np.uint8)
    np.testing.assert_allclose(cast(W, pixels), pixels.astype(np.float64) @ bf16(W), atol=0.01)


def test_a_first_argument_times_closed_over_square_matrices_is_no_rotation():
    cast = jaxmx.autocast(lambda x: jax.nn.gelu(x @ W) @ ROTATION @ W[:, :10])
    assert len(dot_formats(cast, X)) == 3


CHANGES = {
    "masked": lambda w: w * MASK,
    "selected": lambda w: jnp.where(MASK > 0, w, 0),
    "scaled": lambda w: w / GAINS,
    "shifted": lambda w: MASK + w,
    "permuted": lambda w: w[:, ORDER],
    "rotated after": lambda w: w @ ROTATION,
    "rotated before": lambda w: ROTATION @ w,
    "rotated and turned": lambda w: jnp.einsum("ab,ca->cb", w, ROTATION),
    "rotated in blocks": lambda w: (w.reshape(64, 4, 16) @ SMALL_ROTATION).reshape(64, 64),
    "all at once": jax.jit(lambda w: ROTATION.T @ (w * MASK) @ ROTATION * GAINS),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_parameter_that_constants_change_is_a_weight_to_all_three_functions(case):
    def model(w, x):
        return x @ CHANGES[case](w)

    in_flight = jaxmx.autocast(model, "mxfp4", "mxint8")
    assert dot_formats(in_flight, W, X) == [QUANTIZED]
    assert dot_formats(in_flight, W, normal(8, 64, 64)) == [QUANTIZED]
    assert jax.eval_shape(lambda w: jaxmx.quantize_params(model, w, X), W).axis == -2
    assert jaxmx.report(model, W, W, X).layers[0].reason == "not quantized"


def test_a_masked_convolution_kernel_is_packed_along_its_inputs():
    def model(w, x):
        return lax.conv(x[..., None], w * MASK[..., None], (1,), "SAME")

    assert jax.eval_shape(lambda w: jaxmx.quantize_params(model, w, X), W[..., None]).axis == -2


def test_a_rotation_is_exact_whether_the_weight_is_packed_or_not():
    def model(w, x):
        return x @ (w @ ROTATION)

    packed = jaxmx.quantize_params(model, W, X)
    for w in (W, packed):
        rotated = np.asarray(jnp.dot(decoded(w), ROTATION))
        expected = bf16(X).astype(np.float64) @ bf16(rotated)
        np.testing.assert_allclose(jax.jit(jaxmx.autocast(model))(w, X), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_changes_under_any_call_is_one_layer(seed):
    random = np.random.default_rng(seed)
    chain = random.choice(list(CHANGES), 3)
    wrap = [
        jax.jit,
        jax.checkpoint,
        lambda f: lax.composite(f, "test.layer"),
        lambda f: lambda w, x: lax.map(lambda row: f(w, row), x),
    ][seed % 4]

    def layer(w, x):
        for name in chain:
            w = CHANGES[name](w)
        return x @ w

    assert dot_formats(jaxmx.autocast(wrap(layer), "mxfp4", "mxint8"), W, X) == [QUANTIZED]


SQUARE_BATCH = normal(8, 64, 64)


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: jnp.tanh(SQUARE_BATCH @ p["a"]) @ p["b"],
        lambda p, x: (SQUARE_BATCH + p["a"]) @ p["a"] @ p["b"],
        lambda p, x: p["a"][IDS[0] % 64] @ p["a"] @ p["b"],
        lambda p, x: (X * p["b"][:1]) @ (p["a"] * MASK) @ p["b"],
        lambda p, x: X @ (p["a"] @ ROTATION) @ p["b"],
        lambda p, x: x @ jnp.where(p["keep"], p["a"], 0) @ p["b"],
    ],
)
def test_a_closed_over_batch_is_not_taken_for_a_mask_or_a_rotation(model):
    params = {"a": W, "b": W, "keep": MASK > 0}
    assert dot_formats(jaxmx.autocast(model, "mxfp4", "mxint8"), params, X) == [QUANTIZED] * 2


def test_a_weight_times_a_traced_number_is_a_weight():
    cast = jax.jit(jaxmx.autocast(lambda w, x, gain: x @ (gain * w), "mxfp4", "mxint8"))
    assert dot_formats(cast, W, X, 0.5) == [QUANTIZED]


def test_a_weight_inside_a_composite_reaches_the_kernel():
    model = lax.composite(lambda w, x: x @ w, "test.linear")
    packed = jaxmx.quantize_params(model, W, X)
    assert is_mx(packed)
    assert jaxmx.report(model, W, packed, X).layers[0].route == "kernel"
    expected = bf16(X).astype(np.float64) @ np.asarray(decoded(packed))
    np.testing.assert_allclose(jaxmx.autocast(model)(packed, X), expected, atol=1e-4)


def test_each_call_must_have_a_weight_of_its_own():
    layer = jax.jit(jnp.matmul)
    cast = jaxmx.autocast(lambda w, x, has_layer: layer(x, w) if has_layer else x, "mxfp4")
    for _ in range(2):  # the second time, the inner jit has been traced already
        assert dot_formats(lambda: cast(W, X, True)) == [(None, "mxfp4")]
        with pytest.raises(jaxmx.JaxmxError, match="no weight to quantize"):
            cast(W, X, False)


def test_jaxs_scaled_matmuls_take_packed_operands_and_are_not_quantized_again():
    elements = normal(9, 1, 4, 64).astype(jnp.float8_e4m3fn)
    scales = np.exp2(np.arange(8.0).reshape(1, 4, 2)).astype(jnp.float8_e8m0fnu)

    def model(w, x, a, s):
        options = {"lhs_scale": s[0], "rhs_scale": s[0].T, "preferred_element_type": jnp.float32}
        return jax.nn.scaled_matmul(a, a, s, s)[0], lax.scaled_dot(a[0], a[0].T, **options), x @ w

    in_flight = jaxmx.autocast(model, "mxfp4", "mxint8")
    own = ("mxfp8_e4m3", "mxfp8_e4m3")
    assert dot_formats(in_flight, W, X, elements, scales) == [own, own, QUANTIZED]
    values = (elements.astype(float) * scales.astype(float).repeat(32, -1))[0]
    for result in jax.jit(lambda *args: jaxmx.autocast(model)(*args)[:2])(W, X, elements, scales):
        np.testing.assert_allclose(result, values @ values.T, rtol=1e-4)
