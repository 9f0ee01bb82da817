"""Flax and Equinox models, unedited."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from tests.frameworks import import_nnx
from tests.models.reference import decoded, is_mx, normal, relative_error

TOKENS = np.int32([[3, 1, 4, 1, 5]])


@pytest.fixture(autouse=True)
def _ordinary_promotion():
    """These libraries broadcast their biases."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def check(fn, params, x, **options):
    """Quantize, compare with the model on the decoded weights, and give each weight's route."""
    quantized = jaxmx.quantize_params(fn, params, x, **options)
    result = eqx.filter_jit(jaxmx.autocast(fn))(quantized, x)
    expected = eqx.filter_jit(fn)(decoded(quantized), x)
    assert result.dtype == expected.dtype
    assert relative_error(result, expected) < 0.03
    layers = jaxmx.report(fn, params, quantized, x).layers
    return quantized, {layer.name: layer.route for layer in layers if layer.route != "dense"}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attention = nn.MultiHeadAttention(2, dtype=jnp.bfloat16, name="attention")
        x = x + attention(nn.LayerNorm()(x))
        return x + nn.gelu(nn.Dense(64, dtype=jnp.bfloat16, name="dense")(x)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(40, 64, name="embed")
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks(name="blocks")(embed(tokens), None)[0])


def test_linen_with_attention_scan_remat_and_a_tied_embedding():
    model = Transformer()
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    params = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / 8, shapes)
    _, routes = check(model.apply, params, TOKENS)
    names = ["attention/query", "attention/key", "attention/value", "attention/out", "dense"]
    expected = {f"params/blocks/{name}/kernel": "kernel" for name in names}
    assert routes == expected | {"params/embed/embedding": "kernel+lookup"}


@pytest.mark.parametrize("is_split", [True, False])
def test_nnx_as_a_state_or_as_a_module(is_split):
    nnx = import_nnx()

    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(64, 32, rngs=rngs)
            self.norm = nnx.BatchNorm(32, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.head = nnx.Linear(32, 10, rngs=rngs)

        def __call__(self, x):
            return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))

    model, x = Classifier(nnx.Rngs(0)), normal(0, 8, 64)
    graph, state = nnx.split(model)

    def apply(params, x):
        return (nnx.merge(graph, params) if is_split else params)(x)

    options = {"rules": {"head/kernel": "mxint8"}, "calibration": [(x,)]}
    quantized, routes = check(apply, state if is_split else model, x, **options)
    assert routes == {"hidden/kernel/value": "kernel", "head/kernel/value": "kernel"}
    formats = [leaf.format for leaf in jax.tree.leaves(quantized, is_leaf=is_mx) if is_mx(leaf)]
    assert sorted(formats) == ["mxfp4", "mxint8"]


def test_equinox_with_functions_and_flags_as_leaves():
    mlp = eqx.nn.MLP(64, 10, 32, 1, key=jax.random.key(0))
    model, x = eqx.nn.Sequential([eqx.nn.Dropout(inference=True), mlp]), normal(0, 8, 64)

    def apply(model, x):
        return jax.vmap(model)(x)

    quantized, routes = check(apply, model, x)
    assert routes == {f"layers/1/layers/{i}/weight": "kernel" for i in range(2)}
    assert quantized.layers[1].activation is mlp.activation

    loss = jaxmx.autocast(lambda model, x: apply(model, x).sum())
    gradients = eqx.filter_jit(eqx.filter_grad(loss))(quantized, x).layers[1].layers[1]
    np.testing.assert_array_equal(gradients.bias, np.full(10, 8))
    assert not jax.tree.leaves(gradients.weight)
