"""Under autocast, a kernel reads a weight where it is stored: in its stack, or untransposed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmx
from tests.xla.programs import kernels_in, rounded, weights

LAYERS, SIZE = 3, 512


def product(x, w):
    return x @ w


SPELLINGS = {
    "plain": product,
    "jit": jax.jit(product),
    "remat": jax.checkpoint(product),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, product, product, x, w),
    "heads": lambda x, w: jnp.einsum("bd,dhk->bhk", x, w.reshape(SIZE, 4, -1)).reshape(x.shape),
}


def stacked(layer, **options):
    def model(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(layer(x, w)), None), x, stack, **options)[0]

    return jaxmx.autocast(model)


def in_numpy(values, x):
    for w in values:
        x = np.tanh(rounded(x) @ w)
    return x


@pytest.fixture(scope="module")
def operands():
    rng = np.random.default_rng(0)
    return *weights(rng, LAYERS, SIZE, SIZE), rng.standard_normal((2, SIZE), np.float32)


def run_without_a_copy(model, stack, x):
    compiled = jax.jit(model).lower(stack, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < SIZE * SIZE // 8
    return compiled(stack, x)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_packed_layer_is_not_copied(operands, name):
    stack, values, x = operands
    y = run_without_a_copy(stacked(SPELLINGS[name], reverse=True), stack, x)
    np.testing.assert_allclose(y, in_numpy(values[::-1], x), atol=0.01)


def test_nor_is_one_that_meets_quantized_activations(operands):
    stack, values, x = operands
    y = run_without_a_copy(jaxmx.autocast(stacked(product).__wrapped__, None, "mxint8"), stack, x)
    np.testing.assert_allclose(y, in_numpy(values, x), atol=0.1)


def test_nor_is_a_dense_one_behind_a_transpose_and_a_cast(operands):
    _, values, x = operands
    model = stacked(lambda x, w: x @ w.astype(jnp.float32).T)
    y = run_without_a_copy(model, jnp.asarray(values, jnp.bfloat16), x)
    np.testing.assert_allclose(y, in_numpy(rounded(values).swapaxes(1, 2), x), atol=0.01)


def test_jaxmx_jit_and_vmap_give_the_same(operands):
    stack, values, x = operands
    model, expected = stacked(product), in_numpy(values, x)
    compiled = jaxmx.jit(model, target="cpu").lower(stack, x).compile()
    assert "read in its stack" in str(jaxmx.explain(model, stack, x))
    np.testing.assert_allclose(compiled(stack, x), expected, atol=0.01)
    np.testing.assert_allclose(jax.vmap(model, (None, 0))(stack, x), expected, atol=0.01)
    twice = jax.tree.map(lambda leaf: np.stack([leaf, leaf[::-1]]), stack)
    both = jax.vmap(model, (0, None))(twice, x)
    np.testing.assert_allclose(both, [expected, in_numpy(values[::-1], x)], atol=0.01)


def test_gradients_are_those_of_the_unrolled_layers(operands):
    stack, values, x = operands

    @jaxmx.autocast
    def unrolled(stack, x):
        for layer in range(LAYERS):
            x = jnp.tanh(x @ stack[layer])
        return x

    def gradients(model, argnums):
        return jax.jit(jax.grad(lambda stack, x: model(stack, x).sum(), argnums))

    for w, argnums in ((stack, (1,)), (np.float32(values), (0, 1))):
        found, expected = (gradients(f, argnums)(w, x) for f in (stacked(product), unrolled))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=0.01)
    compiled = gradients(stacked(product), 1).lower(stack, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < SIZE * SIZE // 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_each_device_reads_its_share_of_the_stack(operands, kind):
    stack, values, x = operands
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    specs = stack.partition_spec(P(None, "d"))
    placed = jax.device_put(stack, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    layer = lambda x, w: jnp.matmul(x, w, out_sharding=P() if kind is AxisType.Explicit else None)  # noqa: E731
    with jax.set_mesh(mesh):
        compiled = jax.jit(stacked(layer)).lower(placed, x).compile()
        np.testing.assert_allclose(compiled(placed, x), in_numpy(values, x), atol=0.01)
    assert kernels_in(compiled) == [f"matmul_f32_mxfp4_of3_1x2x{SIZE}x{SIZE // 2}"]
    assert not re.search(r" u(8|32)\S+ all-gather", compiled.as_text())


def test_a_sequence_may_have_a_symbolic_length(operands):
    _, values, x = operands
    w, xs = np.float32(values[0]), np.stack([x, -x, 2 * x])
    model = jax.jit(jaxmx.autocast(lambda w, xs: lax.map(lambda x: x @ w, xs)))
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"t, 2, {SIZE}"), np.float32)
    y = jax.export.export(model)(w, any_length).call(w, xs)
    np.testing.assert_allclose(y, rounded(xs) @ rounded(w), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 4, 5])
def test_no_step_reorders_the_whole_sequence(operands, rows):
    model = jax.jit(jaxmx.autocast(lambda w, xs: lax.map(lambda x: x.T @ w, xs)))
    text = model.lower(operands[0][0], np.ones((77, SIZE, rows), np.float32)).as_text()
    assert "jaxmx.kernel" in text
    assert not re.search(r"stablehlo.transpose.*<77x", text)


@pytest.mark.parametrize("is_loop", [True, False], ids=["scan", "unrolled"])
def test_the_gradients_of_a_widened_weight_add_up_in_f32(is_loop):
    """In bf16, 512 + 1 is 512."""

    def loss(w, xs):
        wide = w.astype(jnp.float32).T
        if is_loop:
            return lax.map(lambda x: x @ wide, xs).sum()
        return sum((x @ wide).sum() for x in xs)

    xs = np.ones((10, 1, 8), np.float32)
    xs[-1] = 512  # the backward pass starts here
    gradient = jax.grad(jaxmx.autocast(loss))(jnp.ones((2, 8), jnp.bfloat16), xs)
    np.testing.assert_array_equal(np.float32(gradient), rounded(np.full((2, 8), 521)))
