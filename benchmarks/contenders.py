"""Ways to multiply x by weights, each checked against float64 before anyone times it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxmx
from benchmarks import ggml
from jaxmx.formats import FORMATS

# Each contender rotates through this much, so that its weights come from memory.
COLD_BYTES = 256 << 20
F32_SPELLINGS = {
    "x @ w": (lambda x, w: x @ w, True),
    "x @ w.T": (lambda x, w: x @ w.T, False),
    "(w @ x.T).T": (lambda x, w: (w @ x.T).T, False),
}


@dataclass(frozen=True)
class Shape:
    m: int
    k: int
    n: int
    layers: int = 1  # separate matrices in one call

    def __str__(self) -> str:
        layers = f", {self.layers} layers a call" if self.layers > 1 else ""
        return f"M={self.m} K={self.k} N={self.n}{layers}"


@dataclass
class Contender:
    name: str
    call: Callable[[], Any]
    weight_bytes: int


class Workload:
    """One shape's inputs, and the contenders that multiply them."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        rng = np.random.default_rng(0)
        x = rng.standard_normal((shape.m, shape.k), np.float32)
        self.x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
        self.w = rng.standard_normal((shape.n, shape.k), np.float32) * 0.02

    def contenders(self) -> dict[str, Callable[[str], Contender]]:
        """By name, a function that builds each. It raises ImportError if a peer is missing."""
        packed, bind = functools.cache(lambda name: jaxmx.quantize(self.w, name)), functools.partial

        def mx(compile, function, format, **options):
            return lambda name: self._jax(name, compile, function, packed(format), **options)

        def product(x, w):
            return jaxmx.matmul(x, w.T)

        def decode_first(x, w):
            return (jaxmx.dequantize(w) @ x.T).T

        def integer(x, w):
            return jaxmx.quantize(x, "mxint8") @ w.T

        def bf16(x, w):
            return jnp.matmul(w, x.astype(w.dtype).T, preferred_element_type=jnp.float32).T

        half = self.w.astype(ml_dtypes.bfloat16)
        dense = {
            f"jax.jit f32, {spelling}": (jax.jit, function, self.w, transposed)
            for spelling, (function, transposed) in F32_SPELLINGS.items()
        } | {
            "jax.jit bf16": (jax.jit, bf16, half, False),
            "jaxmx bf16": (jaxmx.jit, product, half, False),
            "jaxmx bf16, stored [in, out]": (jaxmx.jit, jaxmx.matmul, half, True),
        }
        return {
            **{
                name: bind(self._jax, compile=jit, function=f, weights=w, transposed=transposed)
                for name, (jit, f, w, transposed) in dense.items()
            },
            **{f"jaxmx {format}": mx(jaxmx.jit, product, format) for format in FORMATS},
            "jaxmx mxint8 × mxfp4": mx(jaxmx.jit, integer, "mxfp4", tolerance=0.02),
            "jaxmx mxint8 × mxint8": mx(jaxmx.jit, integer, "mxint8", tolerance=0.02),
            "jaxmx mxfp4 under jax.jit": mx(jax.jit, product, "mxfp4"),
            "jax.jit mxfp4, decode first": mx(jax.jit, decode_first, "mxfp4"),
            "stock IREE mxfp4": mx(bind(jaxmx.jit, kernels=False), product, "mxfp4"),
            "torchao mxfp4": lambda name: self._torchao(name, packed("mxfp4")),
            "ggml q8_0 × mxfp4": lambda name: self._ggml(name, packed("mxfp4")),
        }

    def _jax(self, name, compile, function, weights, transposed=False, tolerance=1e-5) -> Contender:
        stored = np.ascontiguousarray(weights.T) if transposed else weights
        run = compile(lambda x, layers: [function(x, w) for w in layers])
        layers = range(self.shape.layers)
        sets = self._rotation(weights, lambda: [jax.tree.map(jnp.array, stored) for _ in layers])
        x = jnp.array(self.x)
        self._check(name, run(x, next(sets))[-1], weights, tolerance)
        return self._contender(name, lambda: run(x, next(sets))[-1].block_until_ready(), weights)

    def _torchao(self, name, weights) -> Contender:
        import torch
        from torchao.prototype.mx_formats.mx_tensor import MXTensor

        # The same scale rule gives the same weights. Its CPU path decodes, then multiplies.
        packed = MXTensor.to_mx(torch.from_numpy(self.w).clone(), torch.float4_e2m1fn_x2, 32)
        x, layers = torch.from_numpy(self.x).bfloat16(), range(self.shape.layers)
        sets = self._rotation(weights, lambda: [packed.clone() for _ in layers])

        def call():
            return [torch.nn.functional.linear(x, w.dequantize(x.dtype)) for w in next(sets)]

        self._check(name, call()[-1].float().numpy(), weights, 0.01)
        return self._contender(name, call, weights)

    def _ggml(self, name, weights) -> Contender:
        if not ggml.Layers.can_repack(self.shape.n, self.shape.k):
            raise ImportError("ggml cannot take this shape")
        sets = self._rotation(weights, lambda: ggml.Layers(self.x, weights, self.shape.layers))
        first = next(sets)
        first()
        self._check(name, first.result(), weights, 0.02)
        return self._contender(name, lambda: next(sets)(), weights)

    def _contender(self, name, call, weights) -> Contender:
        return Contender(name, call, weights.nbytes * self.shape.layers)

    def _rotation(self, weights, make) -> Iterator[Any]:
        count = -(-COLD_BYTES // (weights.nbytes * self.shape.layers))
        return itertools.cycle([make() for _ in range(count)])

    def _check(self, name, result, weights, tolerance) -> None:
        is_packed = isinstance(weights, jaxmx.MXTensor)
        exact = np.asarray(jaxmx.dequantize(weights) if is_packed else weights, np.float64)
        rows = np.unique(np.linspace(0, self.shape.m - 1, 8).astype(int))
        expected = self.x[rows].astype(np.float64) @ exact.T
        error = np.linalg.norm(np.asarray(result)[rows] - expected) / np.linalg.norm(expected)
        if not error < tolerance:
            raise AssertionError(f"{name} is wrong at {self.shape}: relative error {error:.1e}")
