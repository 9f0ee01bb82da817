"""Whole programs of MNIST's shapes, simulated, against float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from jaxmx.formats import FORMATS
from jaxmx.runtime import reference
from jaxmx.runtime.reference import as_bf16
from tests.cuda.operands import assert_product, dense
from tests.cuda.test_resources import BF16_MMA, assemble, kernels_of

BATCH, LEARNING_RATE = 128, 0.5
DEPTHS = {1: (784, 10), 2: (784, 512, 10)}


def initial_layers(random, sizes):
    return [
        (
            random.standard_normal((i, o), np.float32) / np.float32(i**0.5),
            random.standard_normal(o, np.float32),
        )
        for i, o in itertools.pairwise(sizes)
    ]


def layer_outputs(layers, x):
    outputs = []
    for w, b in layers:
        outputs.append(jaxmx.linear(jax.nn.relu(outputs[-1]) if outputs else x, w, b))
    return outputs


def loss(layers, x, labels):
    scores = jax.nn.log_softmax(layer_outputs(layers, x)[-1])
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


def step(layers, x, labels):
    value, gradients = jax.value_and_grad(loss)(layers, x, labels)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, layers, gradients), value


def exact_step(layers, x, labels):
    inputs = [x]
    for w, b in layers:
        scores = as_bf16(inputs[-1]) @ as_bf16(w) + b
        inputs.append(np.maximum(scores, 0))
    chances = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    slope = (chances - np.eye(10)[labels]) / len(x)
    updated = []
    for (w, b), x in zip(layers[::-1], inputs[-2::-1], strict=True):
        updated.insert(
            0,
            (
                w - LEARNING_RATE * as_bf16(x).T @ as_bf16(slope),
                b - LEARNING_RATE * slope.sum(axis=0),
            ),
        )
        slope = as_bf16(slope) @ as_bf16(w).T * (x > 0)
    return updated, -np.log(chances[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
@pytest.mark.parametrize("depth", DEPTHS)
def test_each_layer_is_the_exact_map_of_its_rounded_operands(gpu, target, depth, kind):
    random = np.random.default_rng(depth)
    x, layers = random.random((BATCH, 784), np.float32), initial_layers(random, DEPTHS[depth])
    exact = [as_bf16(w).T for w, _ in layers]
    if format := FORMATS.get(kind):
        parts = [reference.quantize(w.T, format) for w, _ in layers]
        exact = [reference.values(*part, format) for part in parts]
        layers = [
            (jaxmx.MXTensor.from_parts(*part, kind).T, b)
            for part, (_, b) in zip(parts, layers, strict=True)
        ]

    outputs = jaxmx.jit(layer_outputs, target=target)(layers, x)
    for output, w, (_, b) in zip(outputs, exact, layers, strict=True):
        ones = np.ones((BATCH, 1))
        assert_product(output, np.hstack([as_bf16(x), ones]), np.hstack([w, b[:, None]]))
        x = np.maximum(np.asarray(output), 0)


def test_a_training_step(gpu, target, tmp_path):
    random = np.random.default_rng(0)
    x, labels = random.random((BATCH, 784), np.float32), random.integers(0, 10, BATCH, np.int32)
    layers = initial_layers(random, DEPTHS[2])
    compiled_step = jaxmx.jit(step, target=target)

    updated, value = compiled_step(layers, x, labels)
    expected, expected_value = exact_step(layers, x, labels)
    np.testing.assert_allclose(value, expected_value, rtol=1e-5)
    for new, wanted, old in zip(*map(jax.tree.leaves, (updated, expected, layers)), strict=True):
        # An f32 sum tips a few roundings to bf16 the other way. Skipping them all would give 2e-3.
        assert np.linalg.norm(np.asarray(new) - wanted) < 2e-4 * np.linalg.norm(wanted - old)

    ptx = compiled_step.lower(layers, x, labels).compile().ptx
    # Two products forward, and three backward.
    assert sum(BF16_MMA in kernel for kernel in kernels_of(ptx).values()) == 5
    assemble(ptx, target, tmp_path)


def test_the_simulated_fragments_are_those_of_irees_own_matmul(gpu):
    """IREE's kernel was written against real cards, so it vouches for the simulator's mma."""
    random = np.random.default_rng(0)
    (a, a_exact), (b, b_exact) = dense(random, (32, 128)), dense(random, (48, 128))
    stock = jaxmx.jit(lambda a, b: jaxmx.matmul(a, b.T), target="sm_86", kernels=False)
    assert BF16_MMA in stock.lower(a, b).compile().ptx
    assert_product(stock(a, b), a_exact, b_exact)
    assert not any(launch.name.startswith("matmul") for launch in gpu.launches)
