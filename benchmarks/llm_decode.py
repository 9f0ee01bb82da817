"""Tokens a second of a Llama with mxfp4 layers and an 8-bit embedding, against f32 and llama.cpp.

python -m benchmarks.llm_decode [--tokens 128] [--rounds 5] [--sections decode profile start gpu]
"""

import argparse
import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxmx
from benchmarks.timing import describe_machine, interleaved
from examples.llm import pretrained, tasks
from examples.llm.llama import Llama

OURS = "jaxmx.jit mxfp4"
SECTIONS = ("decode", "profile", "start", "gpu")


class WeightsFirst(Llama):
    def linear(self, x, w):
        return (w @ x.T).T


class MatrixVector(Llama):
    def linear(self, x, w):
        return (w @ x[0])[None]


class MultiplyAndSum(Llama):
    def linear(self, x, w):
        return (x * w).sum(axis=1)[None]


class StoredInOut(Llama):
    def linear(self, x, w):
        return x @ w


class WithoutAttention(Llama):
    def attend(self, qkv, past, *_):
        return qkv[:, : self.heads * self.head_size], past


class MatmulsAlone(WithoutAttention):
    def norm(self, x, gain):
        return x / 64


def respelled(model, kind):
    return kind(**dataclasses.asdict(model))


class Decoder:
    """Calls a compiled step one token at a time. Old entries of the cache are masked."""

    def __init__(self, model, step, params, capacity):
        self._step, self._params, self._cache = step, params, model.empty_cache(capacity)

    def __call__(self, token, position):
        scalars = np.int32([token]), np.int32(position), np.int32(0)
        logits, self._cache = self._step(self._params, self._cache, *scalars)
        return np.asarray(logits)


def fastest_f32(model, params, capacity):
    """XLA's speed at one token depends greatly on how the product is written."""
    transposed = {
        "blocks": jax.tree.map(lambda w: w.T, params["blocks"]),
        "head": params.get("head", params["embedding"]).T,
    }
    spellings = {
        "x @ w.T": (Llama, params),
        "(w @ x.T).T": (WeightsFirst, params),
        "w @ x": (MatrixVector, params),
        "(x * w).sum(1)": (MultiplyAndSum, params),
        "x @ w, stored [in, out]": (StoredInOut, params | transposed),
    }
    decoders = {
        name: Decoder(model, jax.jit(respelled(model, kind).step, donate_argnums=1), p, capacity)
        for name, (kind, p) in spellings.items()
    }
    seconds = interleaved({n: lambda d=d: d(1, 0) for n, d in decoders.items()}, 3, 0.3)
    for name, taken in seconds.items():
        print(f"  f32 as {name:26}{1 / taken:8.1f} tokens/s")
    best = min(seconds, key=seconds.get)
    return f"jax.jit f32 {best}", decoders[best]


def llama_cpp_decoder(model, quantized, capacity, folder):
    from benchmarks import llm_llama_cpp

    path = Path(folder) / "model.gguf"
    llm_llama_cpp.write_gguf(path, model, quantized)
    return llm_llama_cpp.Decoder(path, capacity)


def time_decoding(decoders, tokens, rounds):
    """Each decoder's median seconds a token, greedy choice included, and its last logits."""
    samples, logits = {name: [] for name in decoders}, {}
    for _ in range(rounds):
        for name, decode in decoders.items():
            time.sleep(0.1)
            for position, token in enumerate(tokens):
                start = time.perf_counter()
                last = decode(token, position)
                last.argmax()
                samples[name].append(time.perf_counter() - start)
            logits[name] = last.copy()
    return {name: statistics.median(times) for name, times in samples.items()}, logits


def decode_section(model, params, quantized, tokens, rounds):
    capacity = len(tokens)
    baseline, f32 = fastest_f32(model, params, capacity)
    decoders = {baseline: f32, OURS: Decoder(model, tasks.compile_step(model), quantized, capacity)}
    under_xla = jax.jit(jaxmx.autocast(model.step), donate_argnums=1)
    decoders["jax.jit mxfp4"] = Decoder(model, under_xla, quantized, capacity)
    with tempfile.TemporaryDirectory() as folder:
        try:
            decoders["llama.cpp mxfp4"] = llama_cpp_decoder(model, quantized, capacity, folder)
        except ImportError as error:
            print(f"llama.cpp is left out: {error}")
        seconds, logits = time_decoding(decoders, tokens, rounds)
    print(f"{'':40}{'tokens/s':>9}{'against f32':>13}{'logits against jaxmx':>22}")
    for name, taken in seconds.items():
        agreement = np.corrcoef(logits[name], logits[OURS])[0, 1]
        speedup = seconds[baseline] / taken
        print(f"{name:40}{1 / taken:9.1f}{speedup:12.2f}x{f'r = {agreement:.4f}':>22}")


def profile_section(model, quantized, tokens, rounds):
    """Where a token's time goes, from models that leave out one part after another."""
    variants = {
        "whole model": (Llama, quantized),
        "without attention": (WithoutAttention, quantized),
        "matmuls and activations alone": (MatmulsAlone, quantized),
    }
    decoders = {
        name: Decoder(model, tasks.compile_step(respelled(model, kind)), params, len(tokens))
        for name, (kind, params) in variants.items()
    }
    echo = jaxmx.jit(lambda params, cache, token, *_: (token + 1, cache), donate_argnums=1)
    decoders["the call alone"] = Decoder(model, echo, quantized, len(tokens))
    for name, taken in time_decoding(decoders, tokens, rounds)[0].items():
        print(f"{name:40}{taken * 1e3:9.3f} ms a token")


def first_token(name, capacity):
    """What one fresh process takes to load, quantize and decode, as JSON."""
    model, params, *_ = pretrained.load(name)
    start = time.perf_counter()
    quantized = jax.block_until_ready(tasks.quantize(model, params))
    ready = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Decoder(model, tasks.compile_step(model), quantized, capacity)(1, 0)
    figures = {
        "quantize": ready - start,
        "peak": peak / sum(leaf.nbytes for leaf in jax.tree.leaves(params)),
        "first token": time.perf_counter() - ready,
    }
    print(json.dumps(figures))


def start_section(name, capacity):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.llm_decode", "--first-token"]
        command += [f"--model={name}", f"--tokens={capacity}"]
        environment, stored = os.environ | {"JAXMX_CACHE_DIR": cache}, set()
        for process in ("first", "second"):
            output = subprocess.check_output(command, env=environment)
            figures = json.loads(output.splitlines()[-1])
            before, stored = stored, {p.stat().st_ino for p in Path(cache).iterdir()}
            print(
                f"{process} process: quantize_params {figures['quantize']:.1f} s, peak memory "
                f"{figures['peak']:.2f}x the f32 weights, first token after "
                f"{figures['first token']:.1f} s, {len(stored - before)} modules compiled"
            )


def gpu_section(model, quantized, capacity):
    cache, scalar = model.empty_cache(capacity), np.int32(0)
    for target in ("sm_86", "sm_89"):
        step = jaxmx.jit(jaxmx.autocast(model.step), target=target, donate_argnums=1)
        for length in (1, tasks.PROMPT_CHUNK):
            lowered = step.lower(quantized, cache, np.zeros(length, np.int32), scalar, scalar)
            size = len(lowered.compile().vmfb)
            print(f"{target}, {length} tokens a step: compiled to {size:,} bytes, and not run")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=pretrained.DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sections", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument("--first-token", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_token:
        first_token(options.model, options.tokens)
        return

    print(describe_machine())
    # First, since a child's peak memory starts from its parent's.
    if "start" in options.sections:
        start_section(options.model, options.tokens)
    model, params, tokenizer, _ = pretrained.load(options.model)
    quantized = tasks.quantize(model, params)
    text = "Every decoder reads these same words, so that their logits can be compared. "
    tokens = np.resize(tokenizer.encode(text).ids, options.tokens).tolist()
    if "decode" in options.sections:
        decode_section(model, params, quantized, tokens, options.rounds)
    if "profile" in options.sections:
        profile_section(model, quantized, tokens, options.rounds)
    if "gpu" in options.sections:
        gpu_section(model, quantized, options.tokens)


if __name__ == "__main__":
    main()
