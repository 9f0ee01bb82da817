"""What a tree map may do to packed weights, and what it may not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmx
from tests import reference

W = np.random.default_rng(0).standard_normal((64, 4))


@pytest.fixture(autouse=True)
def usual_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def packed_tree(format="nvfp4"):
    return {"w": jaxmx.MXTensor.from_parts(*reference.quantize(W.T, format)).T, "b": jnp.ones(4)}


def zeros(tree):
    return jax.tree.map(jnp.zeros_like, tree)


def step_of(optimizer):
    def step(tree):
        updates, _ = optimizer.update(zeros(tree), optimizer.init(tree), tree)
        return optax.apply_updates(tree, updates)

    return step


def cast_to(dtype):
    return lambda tree: jax.tree.map(lambda x: x.astype(dtype), tree)


STEPS = {
    "adamw": step_of(optax.adamw(1e-3)),
    "sgd": step_of(optax.sgd(0.1)),
    "decay": step_of(optax.add_decayed_weights(0.1)),
    "ema": lambda tree: optax.incremental_update(tree, tree, 0.01),
    "by hand": lambda tree: jax.tree.map(lambda p, g: p - 0.1 * g, tree, zeros(tree)),
    "in NumPy": lambda tree: jax.tree.map(lambda x: np.zeros(x.shape), tree),
    "matrices": lambda tree: jax.tree.map(lambda x: jnp.float16(x) if x.ndim > 1 else x, tree),
    "vectors": lambda tree: jax.tree.map(lambda x: jnp.float32(x) if x.ndim < 2 else x, tree),
    "bf16": cast_to(jnp.bfloat16),
    "uint8": cast_to(jnp.uint8),
}


@pytest.mark.parametrize("name", STEPS)
def test_arithmetic_on_the_leaves_is_refused(name):
    for transform in (lambda f: f, jax.jit, jaxmx.jit):
        with pytest.raises(jaxmx.JaxmxError, match="bits, not numbers"):
            transform(STEPS[name])(packed_tree())


@pytest.mark.parametrize("format", reference.FORMATS)
def test_in_every_format_and_rank(format):
    t = packed_tree(format)["w"]
    for tensor in (t, t[:, 0], t[None]):
        with pytest.raises(jaxmx.JaxmxError, match=f"packed {format} weight"):
            jax.eval_shape(STEPS["adamw"], tensor)


def test_a_masked_optimizer_leaves_them_as_they_are():
    tree = packed_tree()
    optimizer = optax.masked(optax.adamw(0.5, weight_decay=1), {"w": False, "b": True})
    after = jax.jit(step_of(optimizer))(tree)
    np.testing.assert_array_equal(reference.values(after["w"]), reference.values(tree["w"]))
    np.testing.assert_array_equal(after["b"], 0.5)


@pytest.mark.parametrize(
    "describe",
    [
        lambda x: None,
        lambda x: "frozen",
        lambda x: 0.5,
        lambda x: x.dtype,
        lambda x: x.sharding,
        lambda x: np.float32(x.size),
        lambda x: np.ones(x.shape, bool),
        lambda x: np.float32([0, np.max(x)]),
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16),
    ],
)
def test_trees_that_describe_the_leaves_are_fine(describe):
    tree = packed_tree()
    described = jax.tree.map(describe, tree)["w"]
    np.testing.assert_equal(described.codes, describe(tree["w"].codes))


def test_cotangents_are_float0_and_have_no_factor():
    def loss(tree):
        return (jnp.ones(64) @ tree["w"] + tree["b"]).sum()

    gradients = jax.jit(jax.grad(loss, allow_int=True))(packed_tree())
    assert gradients["w"].codes.dtype == jax.dtypes.float0 and (gradients["b"] == 1).all()
    with pytest.raises(jaxmx.JaxmxError, match="no derivative in its factor"):
        _ = gradients["w"].factor
