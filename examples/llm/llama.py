"""A Llama in plain JAX. Weights are [out, in], with query/key/value and gate/up each fused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float = 10_000.0
    epsilon: float = 1e-5

    def __call__(self, params, tokens):
        """The logits after each token of one sequence."""
        x, _ = self.run_blocks(params, self.empty_cache(len(tokens)), tokens, 0)
        return self.logits(params, x)

    def step(self, params, cache, tokens, start, last):
        """Put `tokens` at position `start`. Gives the logits after tokens[last], and the cache."""
        x, cache = self.run_blocks(params, cache, tokens, start)
        x = x if len(tokens) == 1 else x[last][None]
        return self.logits(params, x)[0], cache

    def empty_cache(self, capacity):
        shape = (self.kv_heads, capacity, self.head_size)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    def run_blocks(self, params, cache, tokens, start):
        positions = start + jnp.arange(len(tokens))
        rotation = self.rotation(positions)
        is_visible = jnp.arange(cache[0][0].shape[1])[None] <= positions[:, None]
        x, updated = params["embedding"][tokens], []
        for block, past in zip(params["blocks"], cache, strict=True):
            qkv = self.linear(self.norm(x, block["attention_norm"]), block["qkv"])
            attended, past = self.attend(qkv, past, positions, rotation, is_visible)
            x = x + self.linear(attended, block["out"])
            gate_up = self.linear(self.norm(x, block["mlp_norm"]), block["gate_up"])
            gate, up = jnp.split(gate_up, 2, axis=1)
            x = x + self.linear(jax.nn.silu(gate) * up, block["down"])
            updated.append(past)
        return x, updated

    def rotation(self, positions):
        """Multipliers for the two halves of every head and for their swap. Values do not turn."""
        frequencies = self.rope_theta ** (-np.arange(0, self.head_size, 2) / self.head_size)
        turns = np.arange(self.heads + 2 * self.kv_heads) < self.heads + self.kv_heads
        speeds = turns[:, None, None, None] * np.array([[-1], [1]]) * frequencies
        angles = positions.astype(jnp.float32)[None, :, None, None] * speeds.astype(np.float32)
        return jnp.cos(angles), jnp.sin(angles)

    def attend(self, qkv, past, positions, rotation, is_visible):
        length, (cos, sin) = len(qkv), rotation
        halves = qkv.reshape(length, -1, 2, self.head_size // 2).swapaxes(0, 1)
        heads = (halves * cos + halves[:, :, ::-1] * sin).reshape(-1, length, self.head_size)
        queries, *new = jnp.split(heads, [self.heads, self.heads + self.kv_heads])
        keys, values = (
            old.at[:, positions].set(rows, mode="clip") for old, rows in zip(past, new, strict=True)
        )
        queries = queries.reshape(self.kv_heads, -1, length, self.head_size)
        scores = jnp.einsum("hgtd,hsd->hgts", queries, keys) * self.head_size**-0.5
        weights = jax.nn.softmax(jnp.where(is_visible[None, None], scores, -jnp.inf))
        attended = jnp.einsum("hgts,hsd->thgd", weights, values)
        return attended.reshape(length, -1), (keys, values)

    def logits(self, params, x):
        return self.linear(self.norm(x, params["norm"]), params.get("head", params["embedding"]))

    def norm(self, x, gain):
        return x * jax.lax.rsqrt((x * x).mean(axis=1, keepdims=True) + self.epsilon) * gain[None]

    def linear(self, x, w):
        return x @ w.T
