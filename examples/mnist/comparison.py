"""Measuring one model with its weights in several formats."""

import functools
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import digits
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from training import BATCH, Model

import jaxmx

TURNS, CALLS_IN_TURN = 15, 40


class Row(NamedTuple):
    format: str
    accuracy: float  # in percent
    bytes: int
    seconds: float  # a batch
    error: float  # of the element that comes closest to its bound
    bound: float


def to_bf16(params: Any) -> Any:
    """Round the matrices. Biases stay f32, as they do in every format."""
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim == 2 else x, params)


def compare(
    model: Model,
    weights: dict[str, Any],
    test: digits.Split,
    activation: Callable[[Any], Any] = lambda x: x,
) -> list[Row]:
    """Print a row for each set of weights, and one more for mxfp4 with mxint8 activations.

    All run under plain `jax.jit`. The one named f32 is the model as it was written.
    """
    variants = {name: (params, None) for name, params in weights.items()}
    variants["mxfp4+mxint8"] = weights["mxfp4"], "mxint8"
    predictors, errors = {}, {}
    for name, (params, activations) in variants.items():
        cast = functools.partial(jaxmx.autocast, activations=activations)
        cast = (lambda function: function) if name == "f32" else cast
        predictors[name] = functools.partial(jax.jit(cast(model)), params)
        errors[name] = worst_error(
            jax.jit(cast(dense)), params, test.images, activation, activations
        )
    times, rows = seconds(predictors, test), []
    for name, (params, _) in variants.items():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        rows.append(Row(name, accuracy(predictors[name], test), size, times[name], *errors[name]))
    show(rows)
    return rows


def dense(layer: Any, x: jax.Array) -> jax.Array:
    return x @ layer["w"] + layer["b"]


def accuracy(predict: Callable[[Any], Any], test: digits.Split) -> float:
    count = len(test.labels)
    # Whole batches, so that one compiled shape serves.
    batches = np.pad(test.images, [(0, -count % BATCH), (0, 0)]).reshape(-1, BATCH, 784)
    logits = np.concatenate([np.asarray(predict(batch)) for batch in batches])[:count]
    return 100 * float(np.mean(logits.argmax(axis=1) == test.labels))


def seconds(predictors: dict[str, Callable[[Any], Any]], test: digits.Split) -> dict[str, float]:
    """Each one's median time. They take turns, so that a busy moment slows them all alike."""
    batch = jnp.asarray(np.resize(test.images, (BATCH, 784)))
    times: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(TURNS):
        for name, predict in predictors.items():
            timer = timeit.Timer(lambda predict=predict: predict(batch).block_until_ready())
            times[name] += timer.repeat(CALLS_IN_TURN, number=1)
    return {name: statistics.median(each) for name, each in times.items()}


def worst_error(
    linear: Callable[..., Any],
    layers: Any,
    x: Any,
    activation: Callable[[Any], Any],
    activations: str | None,
) -> tuple[float, float]:
    """Of all layers' outputs, the error against float64 that is nearest its bound, and that."""
    worst = []
    for layer in layers:
        w, b = layer["w"], layer["b"]
        y = np.asarray(linear(layer, x))
        x = jaxmx.fake_quantize(x, activations, scale="rceil") if activations else x
        decoded = jaxmx.dequantize(w) if isinstance(w, jaxmx.MXTensor) else w
        exact = np.asarray(x, float) @ np.asarray(decoded, float) + np.asarray(b, float)
        errors, bounds = abs(y - exact), np.asarray(jaxmx.linear_error_bound(x, w, b))
        shares = errors / np.maximum(bounds, np.finfo(np.float32).tiny)
        at = shares.argmax()
        worst.append((shares.flat[at], float(errors.flat[at]), float(bounds.flat[at])))
        x = activation(y)
    return max(worst)[1:]


def show(rows: list[Row]) -> None:
    table = Table("weights", box=box.SIMPLE_HEAD, collapse_padding=True)
    for title in ("accuracy", "bytes", f"time / {BATCH}", "speed", "worst error", "its bound"):
        table.add_column(title, justify="right")
    for row in rows:
        measured = f"{row.accuracy:.2f}%", f"{row.bytes:,}", f"{row.seconds * 1e6:,.0f} us"
        speed = f"{rows[0].seconds / row.seconds:.2f}x"
        table.add_row(row.format, *measured, speed, f"{row.error:.2e}", f"{row.bound:.2e}")
    Console().print(table)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Save a picture of accuracy against size."""
    rows = rows[:-1]  # the last has the weights of the one before it
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="size (kB)", ylabel="test accuracy (%)")
    axes.plot([row.bytes / 1000 for row in rows], [row.accuracy for row in rows], "o-")
    for row in rows:
        point = row.bytes / 1000, row.accuracy
        axes.annotate(row.format, point, (0, 8), textcoords="offset points", ha="center")
    accuracies = [row.accuracy for row in rows]
    axes.set_xlim(0, 1.1 * max(row.bytes for row in rows) / 1000)
    axes.set_ylim(min(accuracies) - 1, max(accuracies) + 1)
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
