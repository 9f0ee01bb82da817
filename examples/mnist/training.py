"""The options and the training loop that the scripts share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import digits
import jax
import numpy as np
import optax
from rich.progress import track

import jaxmx

BATCH = 128
Model = Callable[[Any, jax.Array], jax.Array]


def make_parser(description: str | None, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="MNIST's IDX files (default: a small sample)")
    add("--download", action="store_true", help="fetch MNIST into --data, or else into OUT/data")
    add("--mirror", default=digits.MIRROR, metavar="URL", help="where to download from")
    add("--epochs", type=positive, default=epochs, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--out", type=Path, default=Path("build/mnist"), help="default: %(default)s")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def load_data(options: argparse.Namespace) -> tuple[digits.Split, digits.Split]:
    """The training and test digits that the options ask for. Exits if there are none."""
    folder = options.data or (options.out / "data" if options.download else digits.SAMPLE)
    try:
        if options.download:
            digits.download(folder, options.mirror)
        train, test = digits.load(folder)
    except digits.DataError as error:
        sys.exit(f"error: {error}")
    if len(train.labels) < BATCH:
        sys.exit(f"error: {folder} has fewer training digits than one batch of {BATCH}")
    print(f"{len(train.labels):,} training and {len(test.labels):,} test digits")
    if folder == digits.SAMPLE:
        print("This is a small sample of MNIST, so accuracy is lower; --download gets all of it.")
    return train, test


def train(model: Model, params: Any, data: digits.Split, epochs: int, seed: int = 0) -> Any:
    """Fit `model(params, images)`. Forward, backward and update are one compiled function."""
    batches = len(data.labels) // BATCH
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * batches), weight_decay=0.05)

    def loss_of(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model(params, images)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 10)).mean()

    @jaxmx.jit
    def step(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, random = optimizer.init(params), np.random.default_rng(abs(seed))
    for epoch in range(1, epochs + 1):
        order = random.permutation(len(data.labels))[: batches * BATCH].reshape(batches, BATCH)
        title, total = f"epoch {epoch:2}/{epochs}", 0.0
        for batch in track(order, title, transient=True, disable=not sys.stdout.isatty()):
            params, state, loss = step(params, state, data.images[batch], data.labels[batch])
            total += float(loss)
        print(f"{title}  loss {total / batches:.4f}", flush=True)
    return params
