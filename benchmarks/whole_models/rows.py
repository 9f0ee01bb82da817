"""The models and inputs that are timed, and what each is measured against."""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxmx
from benchmarks.models import experts, resnet, stacked
from benchmarks.models.encoder import Encoder
from benchmarks.models.llama import Llama


@dataclasses.dataclass(eq=False)
class Weights:
    packed: Any

    @functools.cached_property
    def dense(self):
        """The same values in f32, so that a check sees more than the weights' rounding."""

        def is_packed(leaf):
            return isinstance(leaf, jaxmx.MXTensor)

        def decode(leaf):
            return jaxmx.dequantize(leaf) if is_packed(leaf) else leaf

        return jax.tree.map(decode, self.packed, is_leaf=is_packed)


class Case(NamedTuple):
    """`model(params, *inputs)`, or `model(params, cache, *inputs)`, which also gives the cache."""

    model: Callable[..., Any]
    weights: Weights
    inputs: tuple[Any, ...]
    cache: Any = None
    past: Any = ()  # the tokens that are in a Llama's cache
    in_f32: Any = None  # a function and its arguments, where `model` would be an unfair baseline


class Row(NamedTuple):
    title: str
    against: str
    goal: float  # with mxint8 activations
    build: Callable[[], Case]


def quantized(model, params, *inputs):
    # The default's search for scales would take longer, and change no timing.
    return Weights(jaxmx.quantize_params(model, params, *inputs, scale="floor"))


@functools.cache
def llama_weights(model):
    return quantized(model, model.init(), model.empty_cache(2), np.int32([0, 1]), np.int32(0))


def llama_case(seen, new, capacity, model=Llama()):  # noqa: B008
    weights, cache = llama_weights(model), model.empty_cache(capacity)
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=seen + new, dtype=np.int32)
    if seen:
        filled = jax.jit(model)(weights.dense, model.empty_cache(seen), tokens[:seen], 0)[1]
        cache = jax.tree.map(lambda whole, part: whole.at[:seen].set(part), cache, filled)
    return Case(model, weights, (tokens[seen:], np.int32(seen)), cache, tokens[:seen])


@functools.cache
def encoder_weights(model):
    return quantized(model, model.init(), *model.inputs(1, 2))


def encoder_case(batch, length, model=Encoder()):  # noqa: B008
    return Case(model, encoder_weights(model), model.inputs(batch, length))


def resnet_case():
    image = jax.random.normal(jax.random.key(1), (1, 224, 224, 3))
    weights = quantized(resnet.apply, resnet.init(jax.random.key(0)), image)
    return Case(resnet.apply, weights, (image,))


def experts_case(model, tokens):
    inputs = experts.inputs(jax.random.key(1), tokens)
    weights = quantized(model, experts.init(jax.random.key(0)), *inputs)
    return Case(model, weights, inputs, in_f32=experts.chosen_alone(weights.dense, *inputs))


def stacked_case(model):
    rng = np.random.default_rng(0)
    cache = tuple(rng.standard_normal(part.shape, np.float32) for part in stacked.empty_cache())
    inputs = rng.standard_normal((1, stacked.WIDTH), np.float32), np.int32(stacked.CAPACITY // 2)
    return Case(
        model, quantized(model, stacked.init(jax.random.key(0)), cache, *inputs), inputs, cache
    )


ROWS = {
    "decode-512": Row(
        "Llama of SmolLM2-135M's shape: decode after 512 tokens",
        "llama.cpp-mxfp4",
        1.4,
        partial(llama_case, seen=512, new=1, capacity=1024),
    ),
    "decode-128-large": Row(
        "the same after 128 tokens, in a cache with room for 8,192",
        "llama.cpp-mxfp4",
        1.4,
        partial(llama_case, seen=128, new=1, capacity=8192),
    ),
    "prompt-512": Row(
        "its prompt of 512 tokens",
        "llama.cpp-mxfp4",
        2,
        partial(llama_case, seen=0, new=512, capacity=1024),
    ),
    "prompt-128-large": Row(
        "its prompt of 128 tokens, in the large cache",
        "llama.cpp-mxfp4",
        2,
        partial(llama_case, seen=0, new=128, capacity=8192),
    ),
    "encoder-1x32": Row(
        "BERT-like encoder, width 384: 1 × 32 tokens", "f32", 3.5, partial(encoder_case, 1, 32)
    ),
    "encoder-8x128": Row("the same, 8 × 128", "f32", 3, partial(encoder_case, 8, 128)),
    "encoder-1x2048": Row("the same, 1 × 2,048", "f32", 2.5, partial(encoder_case, 1, 2048)),
    "resnet": Row("ResNet-18, one image", "f32", 2, resnet_case),
    "experts-1": Row(
        "32 experts of 1024², 4 chosen: 1 token",
        "f32",
        3.5,
        partial(experts_case, experts.one_token, 1),
    ),
    "experts-64": Row(
        "the same, 64 tokens through `ragged_dot`",
        "f32",
        3,
        partial(experts_case, experts.many_tokens, 64),
    ),
    "scan": Row(
        "12 layers stacked under `scan`, with their cache: 1 token",
        "f32",
        4,
        partial(stacked_case, stacked.scanned_cache),
    ),
    "scan-carried": Row(
        "the same, with the cache in the carry",
        "f32",
        4,
        partial(stacked_case, stacked.carried_cache),
    ),
}
