"""A save does not drop weights that a pytree keeps in its static fields."""

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxmx


def test_a_layer_of_a_plain_class_in_an_nnx_module_is_refused(tmp_path):
    class Layer:
        def __init__(self):
            self.w = jnp.ones(3)

        def __call__(self, x):
            return self.w * x

    class Model(nnx.Module):
        def __init__(self):
            self.bias, self.layer = nnx.Param(jnp.ones(3)), Layer()

    with pytest.raises(jaxmx.JaxmxError, match=r"static field of a Model is a Layer.* at \.w"):
        jaxmx.save_checkpoint(tmp_path / "model", {"model": Model()})


def test_the_constants_of_code_are_no_weights(tmp_path):
    class Scaled(nn.Module):
        gains: jnp.ndarray

        def __call__(self, x):
            return self.gains * x

    rates = jnp.ones(3)
    optimizer = optax.sgd(lambda step: rates[step])
    state = TrainState.create(apply_fn=Scaled(rates).apply, params={"w": rates}, tx=optimizer)
    jaxmx.save_checkpoint(tmp_path / "state", state)
    assert "params.w" in jaxmx.load_checkpoint(tmp_path / "state")
