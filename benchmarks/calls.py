"""Time a trivial call and an MNIST training step under jaxmx.jit, against jax.jit.

python -m benchmarks.calls
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmx
from benchmarks.timing import describe_machine, interleaved

BATCH, SIZES = 128, (784, 512, 10)


def trivial_call(compile):
    """Each call takes the last one's result, so no argument has been seen before."""
    increment, state = compile(lambda x: x + 1), [jnp.zeros(8)]

    def call():
        state[0] = increment(state[0]).block_until_ready()

    return call


def model(params, images):
    first, second = params
    return jax.nn.relu(images @ first["w"] + first["b"]) @ second["w"] + second["b"]


def training_step(compile, network, optimizer):
    rng = np.random.default_rng(0)
    images = jnp.asarray(rng.random((BATCH, SIZES[0]), np.float32))
    labels = jnp.asarray(rng.integers(0, 10, BATCH, np.int32))
    params = [
        {"w": jnp.asarray(rng.standard_normal(shape, np.float32) / 30), "b": jnp.zeros(shape[1])}
        for shape in itertools.pairwise(SIZES)
    ]

    def loss_of(params, images, labels):
        logits = network(params, images)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 10)).mean()

    @compile
    def step(params, state, images, labels):
        loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    carried = [params, optimizer.init(params)]

    def call():
        *carried[:], loss = jax.block_until_ready(step(*carried, images, labels))
        return float(loss)

    return call


def report(name, ours, theirs):
    seconds = interleaved({"ours": ours, "theirs": theirs})
    ours, theirs = seconds["ours"] * 1e6, seconds["theirs"] * 1e6
    print(f"{name:36} jaxmx.jit {ours:7.1f} µs, jax.jit {theirs:7.1f} µs: {ours / theirs:.2f}×")


def main():
    print(describe_machine())
    report("trivial call", trivial_call(jaxmx.jit), trivial_call(jax.jit))
    for name, optimizer in (("AdamW", optax.adamw(1e-3)), ("SGD", optax.sgd(0.01))):
        ours = training_step(jaxmx.jit, jaxmx.autocast(model), optimizer)
        theirs = training_step(jax.jit, model, optimizer)
        for _ in range(3):
            np.testing.assert_allclose(ours(), theirs(), rtol=0.02)
        report(f"depth-2 step, bf16 and f32, {name}", ours, theirs)


if __name__ == "__main__":
    main()
