"""Scratch memory of a LoRA gradient over frozen mxfp4 weights, in decoded matrices. Needs Linux.

python -m benchmarks.llm_lora_memory
"""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxmx

WIDTH, RANK, TOKENS = 4096, 8, 4
MATRIX_BYTES = 4 * WIDTH * WIDTH


def loss(adapters, frozen, x):
    for (a, b), w in zip(adapters, frozen, strict=True):
        x = jnp.tanh(x @ w + x @ a @ b)
    return x.sum()


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call, *args):
    Path("/proc/self/clear_refs").write_text("5")  # starts a new peak
    before = resident_bytes("VmRSS")
    jax.block_until_ready(call(*args))
    return resident_bytes("VmHWM") - before


def main():
    gradient = jax.grad(jaxmx.autocast(loss))
    w = jaxmx.quantize(jax.random.normal(jax.random.key(0), (WIDTH, WIDTH)) / 64, "mxfp4", axis=0)
    compilers = {"jaxmx.jit": jaxmx.jit(gradient), "jax.jit": jax.jit(gradient)}
    for layers in (4, 16):
        adapters = [(jnp.ones((WIDTH, RANK)), jnp.zeros((RANK, WIDTH))) for _ in range(layers)]
        args = adapters, [w] * layers, jnp.ones((TOKENS, WIDTH))
        for name, function in compilers.items():
            matrices = peak_growth(function.lower(*args).compile(), *args) / MATRIX_BYTES
            print(f"{layers:3} layers, {name:12}{matrices:6.1f} f32 matrices")


if __name__ == "__main__":
    main()
