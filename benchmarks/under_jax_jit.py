"""Packed weights under plain jax.jit: in a scan, in a LoRA step, and at the first call.

python -m benchmarks.under_jax_jit [--sections scan lora start]
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmx
from benchmarks.timing import describe_machine, interleaved
from examples.llm.llama import Llama

SECTIONS = ("scan", "lora", "start")
RANK = 8


def normal(*shape):
    return jnp.asarray(
        np.random.default_rng(0).standard_normal(shape, np.float32) / shape[-1] ** 0.5
    )


def finished(function, *args):
    return lambda: jax.block_until_ready(function(*args))


def scan_section(width, layers=12):
    def layer(x, w):
        return jnp.tanh(x @ w), None

    def scanned(stack, x):
        return jax.lax.scan(layer, x, stack)[0]

    def unrolled(weights, x):
        return functools.reduce(lambda x, w: layer(x, w)[0], weights, x)

    w = jaxmx.quantize(normal(width, width), "mxfp4", axis=0)
    weights = [jax.tree.map(jnp.array, w) for _ in range(layers)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    for rows in (1, 16, 256):
        x = normal(rows, width)
        calls = {
            f.__name__: finished(jax.jit(jaxmx.autocast(f)), params, x)
            for f, params in ((scanned, stack), (unrolled, weights))
        }
        np.testing.assert_allclose(calls["scanned"](), calls["unrolled"](), atol=1e-3)
        seconds = interleaved(calls, rounds=11)
        ratio = seconds["unrolled"] / seconds["scanned"]
        print(f"{layers} layers of {width}², M = {rows:3}: scan runs at {ratio:.2f}× unrolled")


def lora_section(width, layers=4):
    def loss(adapters, frozen, x):
        for (a, b), w in zip(adapters, frozen, strict=True):
            x = jnp.tanh(x @ w + x @ a @ b)
        return (x * x).mean()

    optimizer = optax.adam(1e-3)

    def step(loss, adapters, state, frozen, x):
        updates, state = optimizer.update(jax.grad(loss)(adapters, frozen, x), state)
        return optax.apply_updates(adapters, updates), state

    dense = [jnp.array(normal(width, width)) for _ in range(layers)]
    packed = [jaxmx.quantize(w, "mxfp4", axis=0) for w in dense]
    adapters = [(normal(width, RANK), normal(RANK, width)) for _ in range(layers)]
    for rows in (4, 32, 128, 512):
        calls, scratch = {}, {}
        for name, function, frozen in (
            ("f32", loss, dense),
            ("mxfp4", jaxmx.autocast(loss), packed),
        ):
            args = adapters, optimizer.init(adapters), frozen, normal(rows, width)
            compiled = jax.jit(functools.partial(step, function)).lower(*args).compile()
            calls[name] = finished(compiled, *args)
            scratch[name] = compiled.memory_analysis().temp_size_in_bytes / dense[0].nbytes
        seconds = interleaved(calls, rounds=9)
        print(
            f"LoRA over {layers} layers of {width}², {rows:3} tokens: "
            f"{seconds['f32'] / seconds['mxfp4']:.2f}× as fast as f32; scratch memory is "
            f"{scratch['mxfp4']:.2f} f32 matrices, against {scratch['f32']:.2f}"
        )


def first_call(format, tokens):
    """A Llama of SmolLM2-135M's sizes. Its weights are zeros, so no kernel has run before it."""

    def matrix(rows, columns):
        w = jax.ShapeDtypeStruct((rows, columns), jnp.float32)
        w = w if format == "f32" else jax.eval_shape(lambda w: jaxmx.quantize(w, format), w)
        return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), w)

    model, gain = Llama(layers=30, heads=9, kv_heads=3, head_size=64), jnp.ones(576)
    sizes = {"qkv": (960, 576), "out": (576, 576), "gate_up": (3072, 576), "down": (576, 1536)}
    blocks = [
        {name: matrix(*size) for name, size in sizes.items()}
        | {"attention_norm": gain, "mlp_norm": gain}
        for _ in range(model.layers)
    ]
    params = {"embedding": matrix(49152, 576), "blocks": blocks, "norm": gain}
    args = params, model.empty_cache(128), np.zeros(tokens, np.int32), 0, 0
    start = time.perf_counter()
    jax.block_until_ready(
        jax.jit(model.step if format == "f32" else jaxmx.autocast(model.step))(*args)
    )
    print(time.perf_counter() - start)


def start_section(rounds=5):
    """A new process for each sample. Other load only ever adds time, so the least one counts."""
    for tokens in (1, 32):
        samples = {"f32": [], "an empty cache": [], "a full cache": []}
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as cache:
                for name, times in samples.items():
                    command = [sys.executable, "-m", "benchmarks.under_jax_jit", "--first-call"]
                    command += ["f32" if name == "f32" else "mxfp4", str(tokens)]
                    environment = os.environ | {"JAXMX_CACHE_DIR": cache}
                    times.append(float(subprocess.check_output(command, env=environment)))
        f32, *others = map(min, samples.values())
        extra = (
            f"{x - f32:+.2f} s with {name}"
            for name, x in zip(list(samples)[1:], others, strict=True)
        )
        print(f"first call of 30 layers on {tokens} tokens: f32 {f32:.2f} s,", ", ".join(extra))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sections", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        first_call(options.first_call[0], int(options.first_call[1]))
        return
    print(describe_machine())
    if "scan" in options.sections:
        scan_section(options.width)
    if "lora" in options.sections:
        lora_section(options.width)
    if "start" in options.sections:
        start_section()


if __name__ == "__main__":
    main()
