"""What is static in an export is never dropped, and never swapped unnoticed."""

import dataclasses
import enum
import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from jaxmx.exports import statics
from tests.holders import HOLDERS, Frozen, Plain

X = np.float32([-1, 2])
Mode = enum.Enum("Mode", "A B")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    x: jax.Array
    power: int = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("name", HOLDERS)
def test_arrays_that_would_be_dropped_are_refused(name, tmp_path):
    hold, read = HOLDERS[name]
    with pytest.raises(jaxmx.JaxmxError, match=r"args\[0\] is a .* no pytree"):
        jaxmx.export(read, hold(X), path=tmp_path / "a")
    for function in (lambda x: hold(-x), lambda x: (x, hold(X))):
        with pytest.raises(jaxmx.JaxmxError, match=r"the result.* no pytree"):
            jaxmx.export(function, X, path=tmp_path / "a")
    path = tmp_path / "c.safetensors"
    jaxmx.save_checkpoint(path, {"step": 1, "activation": jax.nn.relu, "config": Plain(3)})
    with pytest.raises(jaxmx.JaxmxError, match=r"tree\['model'\] is a .* no pytree"):
        jaxmx.save_checkpoint(path, {"step": 2, "model": hold(X)})
    with pytest.raises(jaxmx.JaxmxError, match=r"like\['model'\] is a .* no pytree"):
        jaxmx.load_checkpoint(path, like={"step": 0, "model": hold(X)})
    assert jaxmx.load_checkpoint(path)["step"].item() == 1


def test_a_static_argument_must_be_the_one_that_was_exported(tmp_path):
    def f(layer, activation, unused=None):
        return activation(layer.x) ** layer.power

    jaxmx.export(f, Layer(X, 2), jax.nn.relu, path=tmp_path)
    loaded = jaxmx.load(tmp_path)
    for args in ((Layer(X, 2), jax.nn.relu), (Layer(X, 2),), ({"x": X}, jax.nn.relu)):
        assert loaded(*args).tolist() == [0, 4]
    for other in (jnp.abs, None, "relu", lambda x: x):
        with pytest.raises(jaxmx.JaxmxError, match=r"exported with .relu"):
            loaded(Layer(X, 2), other)
    with pytest.raises(jaxmx.JaxmxError, match=r"other static fields in argument .0., a Layer"):
        loaded(Layer(X, 3), jax.nn.relu)
    with pytest.raises(jaxmx.JaxmxError, match=r"no argument .2."):
        loaded(Layer(X, 2), jax.nn.relu, jnp.abs)

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["entries"]["main"]["statics"]  # as the first release wrote it
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert jaxmx.load(tmp_path)(Layer(X, 2), jax.nn.relu).tolist() == [0, 4]


def distinct_values():
    def scaling(factor):
        return lambda x: x * factor

    return [
        *(jax.nn.relu, jax.nn.gelu, jnp.tanh, np.tanh, jax.lax.tanh, abs, jnp.add, jnp.multiply),
        *(lambda x: x + 1, lambda x: x - 1, lambda x: x + 2, scaling(1), scaling(2), scaling(2.0)),
        *(functools.partial(jax.nn.gelu, approximate=flag) for flag in (True, False)),
        *(transform(scaling(3)) for transform in (jax.jit, jax.vmap, jax.grad)),
        *(jnp.float32, jnp.bfloat16, np.dtype("int8"), np.dtype("uint8"), Mode.A, Mode.B, b"a"),
        *(Plain(1), Plain(2), Frozen(1), Plain({"a": 1}), Plain({"b": 1}), Plain(1).get),
        *({"a", "b", "c"}, {"a", "b"}, slice(1), slice(2), jax.P("a"), jax.P("b"), 1j, range(2)),
    ]


def test_descriptions_tell_values_apart_and_hold_in_another_process():
    here = list(map(statics.describe, distinct_values()))
    assert len(set(here)) == len(here)
    code = (
        "from tests.exports.test_statics import *\n"
        "print(json.dumps(list(map(statics.describe, distinct_values()))))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=120)
    assert json.loads(output) == here
