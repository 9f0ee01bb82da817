"""Which dots autocast replaces, and what it keeps of the function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.models.reference import bf16, dot_formats, equations, integers, normal, pack
from tests.models.test_packed_paths import with_jvp, with_vjp

W, X = normal(0, 64, 8), normal(1, 4, 64)
ROUNDED = bf16(X).astype(np.float64) @ bf16(W)


def linear(w, x):
    return x @ w


AROUND_A_DOT = {
    "plain": linear,
    "jit": jax.jit(linear),
    "scan": lambda w, x: lax.map(lambda row: row @ w, x),
    "while": lambda w, x: lax.while_loop(lambda y: ~y.any(), lambda _: x @ w, 0 * x[:, :8]),
    "cond": lambda w, x: lax.cond(x.any(), lambda: x @ w, lambda: x[:, :8]),
    "platform": lambda w, x: lax.platform_dependent(cpu=lambda: x @ w, default=lambda: x[:, :8]),
    "remat": jax.checkpoint(linear),
    "custom_jvp": lambda w, x: with_jvp(x, w),
    "custom_vjp": lambda w, x: with_vjp(x, w),
    "grad": lambda w, x: jax.grad(lambda y: (y @ w.T * x).sum())(x[:, :8]),
    "ragged_dot": lambda w, x: lax.ragged_dot(x, jnp.stack([w, w]), jnp.array([1, 3])),
    "ragged gradient": lambda w, x: jax.vjp(
        lambda e: lax.ragged_dot(x.T, e, jnp.array([64])), jnp.zeros((1, 4, 8))
    )[1](w)[0][0],
    "jaxmx's own": lambda w, x: jaxmx.linear(x, w),
}


@pytest.mark.parametrize("case", AROUND_A_DOT)
def test_operands_are_rounded_to_bf16_wherever_the_dot_is(case):
    result = jax.jit(jaxmx.autocast(AROUND_A_DOT[case]))(W, X)
    np.testing.assert_allclose(result, ROUNDED, atol=1e-5)
    assert abs(X @ W - ROUNDED).max() > 1e-2


def test_it_runs_without_jit():
    for fn in (linear, jax.jit(linear)):
        np.testing.assert_allclose(jaxmx.autocast(fn)(W, X), ROUNDED, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_keep_their_dtype(dtype):
    w, x = integers(0, 64, 8).astype(dtype), integers(1, 4, 64).astype(dtype)
    narrow, wide = jax.jit(
        jaxmx.autocast(lambda w, x: (x @ w, jnp.dot(x, w, preferred_element_type="float32")))
    )(w, x)
    expected = x.astype(np.float32) @ w.astype(np.float32)
    np.testing.assert_array_equal(narrow, expected.astype(dtype), strict=True)
    np.testing.assert_array_equal(wide, expected, strict=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.dot(x, w, precision="highest"),
        lambda w, x: lax.dot(x, w, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        lambda w, x: (999 * x).astype("int32") @ (999 * w).astype("int32"),
        lambda w, x: x.astype("complex64") @ w.astype("complex64"),
        lambda w, x: x[:, :1] @ w[:1],
    ],
)
def test_exact_dots_are_left_alone(fn):
    np.testing.assert_array_equal(jax.jit(jaxmx.autocast(fn))(W, X), jax.jit(fn)(W, X), strict=True)


def test_rotary_angles_at_position_4096_are_the_same():
    def rotary(params, positions):
        frequencies = params["frequencies"]
        angles = [
            jnp.einsum("t,f->tf", positions, frequencies),
            positions[:, None] @ frequencies[None],
            frequencies[None, :, None] @ positions[None, None],
        ]
        return angles, jnp.cos(angles[0]) @ params["w"]

    params = {"frequencies": 1e4 ** -np.linspace(0, 1, 64, dtype=np.float32), "w": W}
    positions = np.float32([4095, 4096, 4097])
    expected, _ = jax.jit(rotary)(params, positions)
    for formats in ((), ("mxfp4", "mxfp4")):
        angles, _ = jax.jit(jaxmx.autocast(rotary, *formats))(params, positions)
        jax.tree.map(np.testing.assert_array_equal, angles, expected)


@pytest.mark.parametrize("formats", [(), ("mxfp4", "mxfp4", "mxfp4")])
@pytest.mark.parametrize("custom", [with_jvp, with_vjp])
def test_custom_derivatives_are_kept(custom, formats):
    w, x = integers(0, 64, 8), integers(1, 4, 64)
    loss = jaxmx.autocast(lambda w, x: custom(x, w).sum(), *formats)
    dw, dx = jax.jit(jax.grad(loss, (0, 1)))(w, x)
    np.testing.assert_array_equal(dw, x.T @ np.ones((4, 8)))
    np.testing.assert_array_equal(dx, 3 * np.ones((4, 8)) @ w.T)


def test_a_custom_vjp_may_have_integer_and_unused_results():
    @jax.custom_vjp
    def layer(x, w):
        return x @ w, x.argmax(), x + 1

    layer.defvjp(lambda x, w: (layer(x, w), w), lambda w, g: (5 * g[0] @ w.T + g[2], None))
    w = integers(0, 64, 8)
    loss = jaxmx.autocast(lambda x, w: layer(x, w)[0].sum())
    np.testing.assert_array_equal(jax.grad(loss)(X, pack(w, 0)), 5 * np.ones((4, 8)) @ w.T)


@pytest.mark.parametrize(
    ("policy", "dots"), [(None, 3), (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 2)]
)
def test_remat_recomputes_what_its_policy_says(policy, dots):
    def loss(w, x):
        return jax.checkpoint(lambda w: jnp.sin(x @ w), policy=policy)(w).sum()

    for gradient in (jax.grad(jaxmx.autocast(loss)), jaxmx.autocast(jax.grad(loss))):
        assert len(dot_formats(gradient, W, X)) == dots
        (remat,) = equations(gradient, W, X, named="remat2")
        assert remat.params["differentiated"]


def test_flags_functions_and_keywords_pass_as_they_are():
    def model(params, x, *, repeats, train):
        y = params["activation"](x @ params["w"])
        return {"y": jnp.tile(y, repeats) if train else y, "mode": "train", "params": params}

    params = {"w": pack(integers(0, 64, 8), 0), "activation": jnp.abs}
    result = jaxmx.autocast(model)(params, X, repeats=2, train=True)
    assert result["y"].shape == (4, 16)
    assert result["mode"] == "train"
    assert result["params"] == params


def test_jaxmx_may_be_used_inside_the_function():
    w, x = integers(0, 64, 8), integers(1, 4, 64)
    closed_over = pack(w, 0)

    def model(w, x):
        halved = jaxmx.fold_scale(jaxmx.quantize(x, "mxint8"), 0.5)
        return halved @ w + jaxmx.autocast(linear)(w, x) + x @ closed_over

    cast = jaxmx.autocast(model)
    np.testing.assert_array_equal(jax.jit(cast)(closed_over, x), 2.5 * x @ w)
    assert dot_formats(cast, closed_over, x) == [("mxint8", "mxfp4"), *[(None, "mxfp4")] * 2]


def test_a_model_with_experts_and_a_scan_runs_under_jaxmx_jit():
    def model(params, tokens):
        x = jnp.take(params["table"], tokens, axis=0)
        x, _ = lax.scan(lambda x, w: (jnp.sign(x @ w), None), x, params["stack"])
        x = jnp.sign(jnp.einsum("td,tdf->tf", x, params["stack"][tokens % 2]))
        x = jnp.sign(lax.ragged_dot(x, params["stack"], jnp.array([4, 1])))
        return jnp.einsum(
            "thk,hkd->td", x.reshape(5, 2, 32), params["stack"].reshape(2, 2, 32, 64)[1]
        )

    params = {"table": integers(0, 9, 64), "stack": integers(1, 2, 64, 64)}
    packed = {"table": pack(params["table"]), "stack": pack(params["stack"], 1)}
    tokens = np.int32([8, 1, 0, 3, 3])
    result = jaxmx.jit(jaxmx.autocast(model))(packed, tokens)
    np.testing.assert_array_equal(result, jax.jit(model)(params, tokens))
