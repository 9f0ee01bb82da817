"""Randomly composed programs.

Every value is a small whole number, so that both compilers must agree exactly and no rounding can
tip a comparison. What this finds is faults in how operations fuse.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.jit.agreement import Group

DTYPES = ("float32", "float32", "int32", "uint8", "bfloat16", "bool", "int8")
SIZES = (1, 2, 3, 4, 5, 8, 16, 17)


def bounded(x):
    return jnp.clip(x.astype(jnp.float32), -9, 9)


def like(x, other):
    return jnp.resize(other, x.shape).astype(x.dtype)


def indices(other, count):
    return bounded(jnp.resize(other, count)).astype(jnp.int32)


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 2), "SAME")


# Each takes a matrix, another one, an axis and a small number, and gives a matrix.
STEPS = {
    "cast": lambda x, y, axis, n: x.astype(DTYPES[n]),
    "subtract": lambda x, y, axis, n: bounded(x) - like(bounded(x), y),
    "multiply": lambda x, y, axis, n: bounded(bounded(x) * like(bounded(x), y)),
    "compare": lambda x, y, axis, n: x > like(x, y),
    "where": lambda x, y, axis, n: jnp.where(x.max(axis, keepdims=True) > n, x, like(x, y)),
    "remainder": lambda x, y, axis, n: x.astype(jnp.int32) % (n - 2),
    "transpose": lambda x, y, axis, n: x.T,
    "reshape": lambda x, y, axis, n: x.reshape(x.shape[::-1]),
    "flip": lambda x, y, axis, n: jnp.flip(x, axis),
    "slice": lambda x, y, axis, n: lax.slice_in_dim(
        x, n % x.shape[axis] // 2, None, 1 + n % 2, axis
    ),
    "pad": lambda x, y, axis, n: jnp.pad(x, ((axis, 0), (1, n))),
    "join": lambda x, y, axis, n: jnp.concatenate([x, like(x, y)], axis),
    "sum": lambda x, y, axis, n: bounded(x) - bounded(bounded(x).sum(axis, keepdims=True)),
    "argmax": lambda x, y, axis, n: x.argmax(axis, keepdims=True),
    "cumsum": lambda x, y, axis, n: bounded(bounded(x).cumsum(axis)),
    "matmul": lambda x, y, axis, n: bounded(
        x.astype(jnp.float32) @ jnp.resize(bounded(y), (x.shape[1], n + 1))
    ),
    "sort": lambda x, y, axis, n: jnp.argsort(x, axis),
    "top k": lambda x, y, axis, n: lax.top_k(x, 1 + n % x.shape[1])[0],
    "gather": lambda x, y, axis, n: jnp.take(x, indices(y, n + 1), axis, mode="clip"),
    "scatter": lambda x, y, axis, n: x.at[indices(y, 1) + jnp.arange(n + 1)].set(x[0]),
    "scatter add": lambda x, y, axis, n: bounded(x).at[:, indices(y, n + 1)].add(1),
    "update": lambda x, y, axis, n: lax.dynamic_update_slice(x, like(x[:2, :3], y), indices(y, 2)),
    "pool gradient": lambda x, y, axis, n: jax.grad(lambda x: pooled(x).sum())(bounded(x)),
    "scan": lambda x, y, axis, n: lax.scan(lambda c, row: (jnp.maximum(c, row), c), x[0], x)[1],
    "cond": lambda x, y, axis, n: lax.cond(y[0, 0] > 0, lambda: x, lambda: like(x, y)),
}


def composed(seed, programs=4, length=6):
    """Each program's name spells out its steps."""
    choose = random.Random(seed)
    shapes = [choose.choices(SIZES, k=2) for _ in range(3)]

    def arguments():
        values = np.random.default_rng(seed)
        return [values.integers(-9, 10, shape).astype(np.float32) for shape in shapes]

    def program(steps):
        def run(*values):
            values = list(values)
            for name, other, axis, n in steps:
                values.append(STEPS[name](values[-1], values[other], axis, n))
            return values[-1], values[-3]

        return run

    def step(known):
        return choose.choice(list(STEPS)), *map(choose.randrange, (known, 2, len(DTYPES)))

    recipes = [[step(len(shapes) + i) for i in range(length)] for _ in range(programs)]
    return Group(arguments, {str(steps): program(steps) for steps in recipes}, relative=1e-9)
