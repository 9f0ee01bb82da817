"""Perplexity of a language model after `quantize_params` with no options.

    python -m benchmarks.llm_defaults wikitext2-test.txt [--gpt2] [--calibrate]

The first 16 windows of 512 tokens are scored, and the last 32 calibrate.
"""

import argparse
import functools

import jax

import jaxmx
from benchmarks import gpt2
from examples.llm import pretrained, tasks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("--gpt2", action="store_true", help="in place of SmolLM2-135M")
    parser.add_argument("--calibrate", action="store_true", help="also score it with GPTQ")
    options = parser.parse_args()

    model, params, tokenizer = gpt2.load() if options.gpt2 else pretrained.load()[:3]
    windows = tasks.read_windows(options.text, tokenizer, 512)
    loss = functools.partial(tasks.mean_loss, model)
    cast = jaxmx.jit(jaxmx.autocast(loss))

    def show(name, loss, params):
        print(f"{name:12}{tasks.perplexity(loss, params, windows[:16]):8.2f}", flush=True)

    show("f32", jax.jit(loss), params)
    show("no options", cast, jaxmx.quantize_params(model, params, windows[0]))
    if options.calibrate:
        batches = [(window,) for window in windows[-32:]]
        show("GPTQ", cast, jaxmx.quantize_params(model, params, windows[0], calibration=batches))


if __name__ == "__main__":
    main()
