"""Fused matmuls, norms and elementwise steps, against float64."""

import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from jax import lax

import jaxmx
from jaxmx.kernels.problems.views import View
from tests.kernels.conftest import cpu  # noqa: F401 (a fixture)
from tests.models.fusions import kinds, problems, run_together
from tests.models.reference import decoded, integers, normal, pack, relative_error


@pytest.fixture(autouse=True)
def _ordinary_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def test_a_view_finds_what_numpy_shows():
    rng, checked = np.random.default_rng(0), 0
    for _ in range(400):
        x = np.arange(48).reshape(2, 4, 6)
        view = View.whole(0, x.shape)
        for _ in range(4):
            axis, choice = rng.integers(x.ndim), rng.integers(5)
            if choice == 0:
                order = rng.permutation(x.ndim)
                x, view = x.transpose(order), view.transpose(order)
            elif choice == 1:
                x = x.reshape(math.gcd(x.size, rng.choice([1, 2, 3, 4, 12])), -1)
                view = view.reshape(x.shape)
            elif choice == 2:
                x, view = np.flip(x, axis), view.reverse([axis])
            elif choice == 3:
                x = np.stack([x, x], axis)
                view = view.broadcast(x.shape, [i for i in range(x.ndim) if i != axis])
            else:
                start, step = rng.integers(x.shape[axis]), rng.integers(1, 3)
                x, chosen = (
                    x.take(range(start, x.shape[axis], step), axis),
                    np.arange(x.ndim) == axis,
                )
                view = view.slice(chosen * start, x.shape, list(np.where(chosen, step, 1)))
            if view is None:
                break
        else:
            runs = [np.arange(size) * stride for axis in view.axes for size, stride in axis]
            positions = sum(np.ix_(*runs), np.int64(view.offset))
            np.testing.assert_array_equal(positions.reshape(view.shape), x)
            assert view.fits(x.max() + 1) and not view.fits(x.max())
            checked += 1
    assert checked > 200


def through_a_kernel(function):
    """A softmax-like shape, whose maximum changes nothing, so that `function` runs fused."""
    return jaxmx.autocast(lambda x, one: function(x * one.max(-1, keepdims=True)))


FUNCTIONS = {
    jnp.exp: np.exp,
    jnp.tanh: np.tanh,
    lax.logistic: scipy.special.expit,
    lax.erf: scipy.special.erf,
    lax.erfc: scipy.special.erfc,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}


def test_elementary_functions_and_roundings_over_all_of_f32():
    magnitudes = np.concatenate([np.linspace(0, 12, 6000), np.geomspace(1e-37, 3e38, 2000)])
    ties = np.outer(1 + np.arange(8) * 2.0**-11, 2.0 ** np.arange(-27, 17, 4)).ravel()
    edges = [*np.linspace(86, 105, 96), 65504, 65519.9, 65520, 2**-25, 1 + 2**-8, 1 + 3 * 2**-8]
    x = np.concatenate([magnitudes, ties, edges, [np.inf, np.nan]]).astype(np.float32)
    x = np.stack([x, -x])
    casts = {lambda x, t=t: x.astype(t): t for t in (np.float16, ml_dtypes.bfloat16)}
    calls = [(through_a_kernel(f), (x, np.ones_like(x))) for f in (*FUNCTIONS, *casts)]
    assert all(kinds(fn, *args) == ["Rows"] for fn, args in calls)
    results = run_together(calls)
    with np.errstate(all="ignore"):
        for function, result in zip(FUNCTIONS.values(), results, strict=False):
            expected = function(x.astype(np.float64)).astype(np.float32)
            np.testing.assert_allclose(
                result, expected, rtol=6e-7, atol=2e-38, err_msg=str(function)
            )
        for dtype, result in zip(casts.values(), results[len(FUNCTIONS) :], strict=True):
            np.testing.assert_array_equal(result, x.astype(dtype).astype(np.float64))


def layer_norm(xp, x, gain):
    return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def test_norms_and_softmax():
    x, gain = normal(0, 3, 50, 203) + 2, normal(1, 203)
    heads = normal(2, 5, 4, 48)
    calls = [
        (lambda x, gain: layer_norm(jnp, x, gain), (x, gain)),
        (lambda x: jax.nn.softmax(x.swapaxes(0, 1)[1:, :, 8:]), (heads * 30,)),
    ]
    calls = [(jaxmx.autocast(fn), args) for fn, args in calls]
    assert all(kinds(fn, *args) == ["Rows"] for fn, args in calls)
    normed, weights = run_together(calls)
    np.testing.assert_allclose(normed, layer_norm(np, x.astype(float), gain), atol=3e-6)
    expected = scipy.special.softmax((heads * 30).astype(float).swapaxes(0, 1)[1:, :, 8:], -1)
    np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=1e-37)


def test_a_slice_by_numpy_integers():
    def model(x):
        return jax.nn.softmax(lax.slice(x, np.array([1, 2]), np.array([9, 66]), np.array([2, 1])))

    x = normal(0, 9, 70)
    assert kinds(jaxmx.autocast(model), x) == ["Rows"]
    expected = scipy.special.softmax(x[1::2, 2:66].astype(float), -1)
    np.testing.assert_allclose(jaxmx.jit(jaxmx.autocast(model))(x), expected, rtol=1e-5)


def test_steps_that_read_more_arrays_than_a_launch_takes():
    def model(terms, w):
        total = sum(terms)
        return total - total.max(-1, keepdims=True), sum(terms, terms[0] @ w)

    terms, w = [integers(seed, 2, 16) for seed in range(34)], integers(34, 16, 16)
    for problem in problems(jaxmx.autocast(model), terms, w):
        assert len(problem.operands) + len(problem.results) <= 32  # IREE's limit
    results = jax.jit(jaxmx.autocast(model))(terms, w)
    for result, expected in zip(results, model(np.float64(terms), w), strict=True):
        np.testing.assert_array_equal(result, expected)


def gated(xp, params, x, residual):
    """Every value is a small integer, so that each format and each order of sums is exact."""
    x = xp.maximum(x[..., 1:] * params["sign"], -1)
    gate, up, other = (x @ params[name] for name in ("gate", "up", "other"))
    y = xp.maximum(gate + params["bias"], 0) * up + residual
    return y, (other - xp.arange(other.shape[-1])).astype(jnp.bfloat16)


def gated_case(m, n, k, format):
    shapes = {"gate": (k, n), "up": (k, n), "other": (k, 11), "bias": (n,), "sign": (k,)}
    dense = {name: integers(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    dense["sign"] = np.where(dense["sign"] < 0, -1, 1).astype(np.float32)
    params = {
        name: pack(w, 0, format) if format and w.ndim == 2 else w for name, w in dense.items()
    }
    inputs = integers(7, 1, m, k + 1), integers(8, m, n)
    return (params, *inputs), gated(np, dense, *inputs)


@pytest.mark.parametrize(
    ("cpu", "activations", "cases"),
    [
        (
            "host",
            "mxint8",
            [(1, 1100, 300, "mxfp4"), (13, 70, 90, "mxint8"), (70, 37, 1700, "mxfp4")],
        ),
        # Many rows against few columns swap their roles.
        ("host", None, [(40, 10, 128, None), (40, 3, 128, "mxfp4")]),
        ("host", None, [(3, 50, 40, None), (150, 70, 300, "nvfp4")]),
        ("x86-64-v3", "mxint8", [(40, 45, 70, "mxfp4")]),
    ],
    indirect=["cpu"],
)
def test_matmuls_with_steps_before_and_after(cpu, activations, cases):  # noqa: F811
    model = jaxmx.autocast(lambda *args: gated(jnp, *args), activations=activations)
    arguments, expected = zip(*(gated_case(*case) for case in cases), strict=True)
    for args in arguments:
        (layer,) = problems(model, *args)
        assert len(layer.products) == 3
    results = run_together([(model, args) for args in arguments])
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(result, wanted.astype(np.float64))


def block(params, x):
    normed = layer_norm(jnp, x, params["gain"])
    q, k, v = ((normed @ params[name]).reshape(len(x), 2, -1) for name in "qkv")
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return layer_norm(jnp, x + jax.nn.relu(x @ params["out"]), params["gain"])


def block_arguments():
    params = {name: pack(normal(i, 64, 64) / 8, 0) for i, name in enumerate(["q", "k", "v", "out"])}
    return params | {"gain": 1 + normal(5, 64) / 8}, normal(6, 40, 64)


def test_both_compilers_and_an_export_give_the_same_bits(tmp_path):
    model, (params, x) = jaxmx.autocast(block), block_arguments()
    assert kinds(model, params, x) == ["Attention", "Layer", "Layer", "Rows"]
    result = jax.jit(model)(params, x)
    assert relative_error(result, block(decoded(params), x)) < 0.01
    jaxmx.export(
        model, x, params=params, path=tmp_path / "out", targets=("cpu", "sm_86"), cpu="host"
    )
    np.testing.assert_array_equal(jaxmx.load(tmp_path / "out", "cpu")(x), result)


def test_transformations_from_outside_and_inside(monkeypatch):
    monkeypatch.setenv("JAXMX_XLA_KERNELS", "0")  # the rules are under test here, not the kernels
    params, x = block_arguments()
    batch, weights = np.stack([x, -x]), normal(9, *x.shape)

    def gradient(fn):
        return jax.grad(lambda params, x: (fn(params, x) * weights).sum(), 1)

    transformations = [
        (gradient, x),
        (lambda fn: gradient(jax.checkpoint(fn)), x),
        (lambda fn: jax.vmap(fn, (None, 0)), batch),
    ]
    for transform, data in transformations:
        expected = jax.jit(transform(block))(decoded(params), data)
        for fn in (transform(jaxmx.autocast(block)), jaxmx.autocast(transform(block))):
            assert relative_error(jax.jit(fn)(params, data), expected) < 0.05


def test_a_custom_derivative_survives_fusing():
    @jax.custom_jvp
    def step(x):
        return jnp.where(x > 0, 1.0, 0.0)

    step.defjvp(lambda primals, tangents: (step(*primals), 3 * tangents[0]))
    model, w, x = jaxmx.autocast(lambda w, x: step(x @ w)), integers(0, 16, 8), integers(1, 2, 16)
    assert kinds(model, w, x) == ["Layer"]
    gradient = jax.jit(jax.grad(lambda x: model(w, x).sum()))(x)
    np.testing.assert_array_equal(gradient, np.tile(3 * w.sum(1), (2, 1)))


def test_what_is_used_elsewhere_stays_and_matmuls_in_a_cycle_stay_apart():
    def model(params, x):
        hidden = x @ params["a"] + 1
        # This shares its input with the first matmul, but its weights need that one's result.
        return (
            hidden,
            jnp.maximum(hidden, 0),
            x @ jnp.sign(hidden.T @ x) - (x @ params["b"]) @ params["a"],
        )

    params, x = {"a": integers(0, 16, 16), "b": integers(1, 16, 16)}, integers(2, 9, 16)
    results = jaxmx.jit(jaxmx.autocast(model))(params, x)
    for result, expected in zip(results, model(params, x), strict=True):
        np.testing.assert_array_equal(result, expected)


def by_halves(xp, x, cos, sin):
    first, second = xp.split(x, 2, -1)
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def by_rotating_half(xp, x, cos, sin):
    first, second = xp.split(x, 2, -1)
    return x * xp.tile(cos, 2) + xp.concatenate([-second, first], -1) * xp.tile(sin, 2)


def by_neighbours(xp, x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return xp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def by_reversing(xp, x, cos, sin):
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos[..., None, :] + halves[..., ::-1, :] * sin[..., None, :]).reshape(x.shape)


def test_rotary_embeddings():
    cases = [(by_halves, 64), (by_rotating_half, 80), (by_neighbours, 48), (by_reversing, 38)]
    calls = [
        (
            jaxmx.autocast(lambda *args, rotate=rotate: rotate(jnp, *args)),
            (integers(0, 5, 3, size), integers(1, 5, 1, size // 2), integers(2, 5, 1, size // 2)),
        )
        for rotate, size in cases
    ]
    for (rotate, _), (fn, args), result in zip(cases, calls, run_together(calls), strict=True):
        assert kinds(fn, *args) == ["Rows"], rotate.__name__
        np.testing.assert_array_equal(result, rotate(np, *args))


WRITES = {
    "a slice": lambda cache, rows, at: lax.dynamic_update_slice(cache, rows, (0, at[0], 0)),
    "positions": lambda cache, rows, at: cache.at[:, at].set(rows),
    "clipped": lambda cache, rows, at: cache.at[:, at, 3:9].set(rows[..., :6], mode="clip"),
    "one for each sequence": lambda cache, rows, at: jax.vmap(
        lambda *each: lax.dynamic_update_slice_in_dim(*each, axis=0)
    )(cache, rows, at[:2]),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_bf16_cache_is_written_in_place_under_jax_jit(write):
    cache, rows = (normal(i, 2, size, 40).astype(jnp.bfloat16) for i, size in enumerate((900, 3)))
    assert kinds(jaxmx.autocast(WRITES[write]), cache, rows, np.int32([0, 1, 2])) == ["Update"]
    fused, plain = jax.jit(jaxmx.autocast(WRITES[write])), jax.jit(WRITES[write])
    kept = jnp.array(cache)
    for at in map(np.int32, ([5, 700, 6], [899, -2, 900], [-1000, 3, 2**31 - 1])):
        np.testing.assert_array_equal(fused(kept, rows, at), plain(cache, rows, at))
    np.testing.assert_array_equal(kept, cache)


def test_a_constant_is_written_into_a_bf16_array():
    write = jax.jit(jaxmx.autocast(lambda x, at: x.at[at, 1].set(5.0)))
    np.testing.assert_array_equal(write(np.ones((2, 2), jnp.bfloat16), 0), [[1, 5], [1, 1]])
