"""How the time of a first call under jaxmx.jit grows with the program.

    python -m benchmarks.compile_time [job ...] [--sizes 300 1500 3000]

Each size runs in a fresh process with an empty cache. Time is CPU time, the compiler's included.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmx


def leaves(count, seed):
    """Small arrays, of eight shapes in no order."""
    rows = np.random.default_rng(0).integers(1, 9, count)
    rng = np.random.default_rng(seed)
    return [jax.device_put(rng.standard_normal((size, 8), np.float32)) for size in rows]


def optimizer_step(optimizer, donated, count):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = leaves(count, 1)
    return step, (params, optimizer.init(params), leaves(count, 2)), donated


def layers(count, *, shared):
    def model(weights, x):
        for layer in range(count):
            x = jnp.tanh(x @ weights[layer % len(weights)])
        return x

    weights = [jnp.eye(8) for _ in range(1 if shared else count)]
    return model, (weights, jnp.ones((4, 8))), ()


JOBS = {
    "sgd": functools.partial(optimizer_step, optax.sgd(0.1), ()),
    "sgd-donated": functools.partial(optimizer_step, optax.sgd(0.1), (0, 1)),
    "adam": functools.partial(optimizer_step, optax.adam(0.1), ()),
    "adam-donated": functools.partial(optimizer_step, optax.adam(0.1), (0, 1)),
    "layers": functools.partial(layers, shared=False),
    "one-layer-repeated": functools.partial(layers, shared=True),
}


def first_call_seconds(job, size):
    function, args, donated = JOBS[job](size)
    start = sum(os.times()[:4])
    jaxmx.jit(function, target="cpu", donate_argnums=donated)(*args)
    return sum(os.times()[:4]) - start


def in_fresh_process(job, size):
    command = [sys.executable, "-m", __spec__.name, job, "--sizes", str(size), "--here"]
    with tempfile.TemporaryDirectory() as cache:
        return float(subprocess.check_output(command, env=os.environ | {"JAXMX_CACHE_DIR": cache}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[300, 1500, 3000])
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(first_call_seconds(options.jobs[0], options.sizes[0]))
        return
    for job in options.jobs:
        seconds = {size: in_fresh_process(job, size) for size in options.sizes}
        times = ", ".join(f"{size:,} in {taken:.1f} s" for size, taken in seconds.items())
        growth = seconds[options.sizes[-1]] / seconds[options.sizes[0]]
        print(f"{job:>18}: {times}: {growth:.1f}×", flush=True)


if __name__ == "__main__":
    main()
