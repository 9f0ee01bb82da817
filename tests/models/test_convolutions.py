"""Convolutions under `autocast`. The values are small whole numbers, so every sum is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from jaxmx.jaxprs import all_equations
from jaxmx.lowering.iree.program import Program
from tests.models.reference import integers, normal, pack

W, X = integers(0, 3, 32, 16), integers(1, 2, 24, 32)
PACKED = pack(W, -2)


def convolve(w, x, **options):
    return lax.conv_general_dilated(
        x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), **options
    )


def pooled(w, x):
    y = jax.nn.relu(convolve(w, x) * 2 + x[..., :16])
    return lax.reduce_window(y, -np.inf, lax.max, (1, 48, 1), (1, 1, 1), "SAME")


@jax.custom_jvp
def with_own_derivative(w, x):
    return convolve(w, x)


with_own_derivative.defjvp(lambda at, by: (convolve(*at), 2 * convolve(at[0], by[1])))


def fused(fn, *args):
    found = all_equations(jax.make_jaxpr(fn)(*args))
    return [e.params["fusion"].problem for e in found if e.primitive.name == "fused"]


@pytest.mark.parametrize("activations", [None, "mxint8"])
def test_gradients_vmap_and_remat(activations):
    def results(cast, w):
        def loss(x):
            inner = cast(jax.checkpoint(lambda w, x: pooled(w, x) + with_own_derivative(w, x)))
            return (jax.checkpoint(inner)(w, x) * X[..., :16]).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(np.stack([X, -X]))

    found = results(lambda fn: jaxmx.autocast(fn, activations=activations), PACKED)
    jax.tree.map(np.testing.assert_array_equal, found, results(lambda fn: fn, W))


def test_only_packed_weights_round_the_input():
    """Eagerly, a fusion's body runs."""
    x, exact = X * np.float32(1 + 2**-10), np.asarray(convolve(W, X))
    np.testing.assert_array_equal(jaxmx.autocast(convolve)(PACKED, x), exact)
    precise = jaxmx.autocast(lambda w, x: convolve(w, x, precision="highest"))
    for found in (jaxmx.autocast(convolve)(W, x), precise(PACKED, x)):
        np.testing.assert_array_equal(found, exact * (1 + 2**-10))


def test_a_rule_of_none_keeps_the_input_in_bf16():
    def model(params, x):
        return [convolve(params[name], x) for name in "ab"]

    cast = jaxmx.autocast(model, activations="mxint8", rules={"b": None})
    found = fused(cast, {"a": PACKED, "b": PACKED}, X)
    assert [problem.activations for problem in found] == ["mxint8", "bf16"]


def test_explain_and_report_name_the_kernel_or_the_reason():
    found = jaxmx.explain(jaxmx.autocast(pooled), PACKED, X)
    assert not found.decoded and "with 3 steps after it" in found.operations[0].what
    for operation, kernel in zip(found.operations, ("convolution_", "pool_"), strict=True):
        assert kernel in operation.under_jax_jit and kernel in operation.under_jaxmx_jit
    (reason,) = jaxmx.explain(jaxmx.autocast(convolve), pack(W, -1), X).decoded
    assert "input channels" in reason
    assert jaxmx.report(convolve, W, PACKED, X).layers[0].route == "convolution"


def test_a_stem_stays_dense():
    def model(params, x):
        return convolve(params["body"], convolve(params["stem"], x))

    params = {"stem": normal(0, 7, 3, 32), "body": W}
    packed = jax.eval_shape(lambda p: jaxmx.quantize_params(model, p, X[..., :3]), params)
    assert packed["stem"].dtype == np.float32 and not isinstance(packed["stem"], jaxmx.MXTensor)
    assert packed["body"].axis == -2


def test_symbolic_sizes_export_through_jax():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 24, 32"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxmx.autocast(pooled)(PACKED, x)))(shape)
    np.testing.assert_array_equal(exported.call(X), pooled(W, X))


def test_outside_autocast_bf16_is_summed_in_f32_by_a_kernel():
    w, x = (jnp.asarray(a, jnp.bfloat16) for a in (W * 9, X * 7))
    text = Program.from_jaxpr(jax.make_jaxpr(pooled)(w, x)).lower(kernels=True).as_text()
    assert "jaxmx.convolution" in text and "jaxmx.pool" in text
    expected = np.asarray(convolve(W * 9, X * 7)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(jaxmx.jit(convolve)(w, x), expected, strict=True)


def test_a_pool_whose_first_value_is_traced():
    def pool(start, x, combine=lax.min):
        return lax.reduce_window(x, start, combine, (1, 48, 1), (1, 1, 1), "SAME")

    x, start = normal(0, *X.shape), np.float32(-2)
    assert fused(jaxmx.autocast(pool), start, x)
    expected = np.broadcast_to(x.min(axis=1, keepdims=True, initial=start), x.shape)
    np.testing.assert_array_equal(jax.jit(jaxmx.autocast(pool))(start, x), expected)
    assert not fused(
        jaxmx.autocast(lambda *args: pool(*args, lambda a, b: lax.min(a, a))), start, x
    )


def test_an_export_compiles_for_a_cpu_and_for_a_card(tmp_path):
    cast = jaxmx.autocast(pooled, activations="mxint8")
    jaxmx.export(cast, X, params=PACKED, path=tmp_path / "model", targets=("cpu", "sm_86"))
    np.testing.assert_array_equal(jaxmx.load(tmp_path / "model", "cpu")(X), pooled(W, X))
