"""A Llama as its users write it, by default of SmolLM2-135M's shape. Weights are [out, in]."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    kv_heads: int = 3
    vocabulary: int = 49152
    rope_theta: float = 100_000.0
    epsilon: float = 1e-5

    @property
    def head_size(self):
        return self.width // self.heads

    def init(self, seed=0):
        rng = np.random.default_rng(seed)

        def matrix(outputs, inputs, gain=1.0):
            return rng.standard_normal((outputs, inputs), np.float32) * (gain / inputs**0.5)

        def gains():
            return rng.uniform(0.8, 1.2, self.width).astype(np.float32)

        def block():
            kv_width = self.kv_heads * self.head_size
            return {
                "attention_norm": gains(),
                "q": matrix(self.width, self.width),
                "k": matrix(kv_width, self.width),
                "v": matrix(kv_width, self.width),
                "out": matrix(self.width, self.width, 0.1),
                "mlp_norm": gains(),
                "gate": matrix(self.hidden, self.width),
                "up": matrix(self.hidden, self.width),
                "down": matrix(self.width, self.hidden, 0.02),
            }

        blocks = [block() for _ in range(self.layers)]
        embedding = matrix(self.vocabulary, self.width)
        return jax.device_put({"embedding": embedding, "blocks": blocks, "norm": gains()})

    def empty_cache(self, capacity, dtype=jnp.bfloat16):
        shape = (capacity, self.kv_heads, self.head_size)
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(self.layers)]

    def __call__(self, params, cache, tokens, start):
        """Put `tokens` at position `start`. Gives the last one's logits, and the cache."""
        positions = start + jnp.arange(len(tokens))
        frequencies = self.rope_theta ** (-jnp.arange(0, self.head_size, 2) / self.head_size)
        angles = jnp.tile(positions[:, None] * frequencies, 2)[:, None]
        rotation = jnp.cos(angles), jnp.sin(angles)
        is_visible = jnp.arange(len(cache[0][0])) <= positions[:, None]

        x, updated = params["embedding"][tokens], []
        for block, (keys, values) in zip(params["blocks"], cache, strict=True):
            h = self.norm(x, block["attention_norm"])
            q, k, v = ((h @ block[n].T).reshape(len(x), -1, self.head_size) for n in "qkv")
            q, k = rotate(q, *rotation), rotate(k, *rotation)
            keys = jax.lax.dynamic_update_slice(keys, k.astype(keys.dtype), (start, 0, 0))
            values = jax.lax.dynamic_update_slice(values, v.astype(values.dtype), (start, 0, 0))
            updated.append((keys, values))
            x = x + self.attend(q, keys, values, is_visible) @ block["out"].T
            h = self.norm(x, block["mlp_norm"])
            x = x + (jax.nn.silu(h @ block["gate"].T) * (h @ block["up"].T)) @ block["down"].T
        return self.norm(x[-1], params["norm"]) @ params["embedding"].T, updated

    def attend(self, q, keys, values, is_visible):
        groups = q.reshape(len(q), self.kv_heads, -1, self.head_size)
        scores = jnp.einsum("thgd,shd->hgts", groups, keys.astype(q.dtype)) / self.head_size**0.5
        weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf), axis=-1)
        return jnp.einsum("hgts,shd->thgd", weights, values.astype(q.dtype)).reshape(len(q), -1)

    def norm(self, x, gain):
        return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + self.epsilon) * gain


def rotate(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-second, first], axis=-1) * sin
