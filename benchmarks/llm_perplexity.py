"""Perplexity of a Llama in every format, with and without GPTQ.

    python -m benchmarks.llm_perplexity wikitext2-test.txt

The blocks' linear layers are quantized and the embedding is left alone. The first 16 windows of
512 tokens are scored, and the last 32 calibrate.
"""

import argparse
import functools
import time

import jax

import jaxmx
from examples.llm import pretrained, tasks
from jaxmx.formats import FORMATS

METHODS = ("mse", "gptq")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("--model", default=pretrained.DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", default=["f32", "bf16", *FORMATS])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--compiler", default="iree", choices=["iree", "xla"])
    options = parser.parse_args()

    model, params, tokenizer, _ = pretrained.load(options.model)
    windows = tasks.read_windows(options.text, tokenizer, 512)
    scored, calibration = windows[:16], windows[-32:]
    loss = functools.partial(tasks.mean_loss, model)
    cast = (jaxmx.jit if options.compiler == "iree" else jax.jit)(jaxmx.autocast(loss))

    print(f"{'format':12}{'method':8}{'perplexity':>10}{'seconds to quantize':>22}")
    for format in options.formats:
        if format in ("f32", "bf16"):
            score = tasks.perplexity(jax.jit(loss) if format == "f32" else cast, params, scored)
            print(f"{format:20}{score:10.2f}", flush=True)
            continue
        for method in options.methods:
            data = calibration if method == "gptq" else None
            start = time.perf_counter()
            quantized = jax.block_until_ready(tasks.quantize(model, params, format, None, data))
            seconds = time.perf_counter() - start
            score = tasks.perplexity(cast, quantized, scored)
            print(f"{format:12}{method:8}{score:10.2f}{seconds:22.1f}", flush=True)


if __name__ == "__main__":
    main()
