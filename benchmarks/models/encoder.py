"""A BERT-like encoder, by default of all-MiniLM-L6-v2's shape. Weights are [in, out]."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Encoder:
    layers: int = 6
    width: int = 384
    hidden: int = 1536
    heads: int = 12
    vocabulary: int = 30522
    positions: int = 2048
    epsilon: float = 1e-12

    def init(self, seed=0):
        rng = np.random.default_rng(seed)

        def normal(*shape, deviation):
            return rng.standard_normal(shape, np.float32) * deviation

        def dense(inputs, outputs, gain=1.0):
            weights = normal(inputs, outputs, deviation=gain / inputs**0.5)
            return {"w": weights, "b": normal(outputs, deviation=0.05)}

        def norm():
            gain, bias = normal(2, self.width, deviation=0.05)
            return {"gain": 1 + gain, "bias": bias}

        def block():
            return {name: dense(self.width, self.width) for name in ("q", "k", "v", "out")} | {
                "attention_norm": norm(),
                "up": dense(self.width, self.hidden),
                "down": dense(self.hidden, self.width, 0.5),
                "mlp_norm": norm(),
            }

        params = {
            "words": normal(self.vocabulary, self.width, deviation=0.05),
            "positions": normal(self.positions, self.width, deviation=0.02),
            "norm": norm(),
            "blocks": [block() for _ in range(self.layers)],
        }
        return jax.device_put(params)

    def inputs(self, batch, length, seed=0):
        """Tokens and their mask. The first sequence is whole; the rest are up to 1/8 padding."""
        rng = np.random.default_rng(seed)
        tokens = rng.integers(self.vocabulary, size=(batch, length), dtype=np.int32)
        lengths = np.linspace(length, length - length // 8, batch).astype(int)
        return tokens, (np.arange(length) < lengths[:, None]).astype(np.int32)

    def __call__(self, params, tokens, mask):
        """Every token's last hidden state. `mask` is 0 where a token is padding."""
        x = params["words"][tokens] + params["positions"][: tokens.shape[1]]
        x = self.norm(x, params["norm"])
        for block in params["blocks"]:
            attended = self.attend(*(linear(x, block[name]) for name in "qkv"), mask)
            x = self.norm(x + linear(attended, block["out"]), block["attention_norm"])
            hidden = jax.nn.gelu(linear(x, block["up"]), approximate=False)
            x = self.norm(x + linear(hidden, block["down"]), block["mlp_norm"])
        return x

    def attend(self, q, k, v, mask):
        batch, length, width = q.shape
        q, k, v = (x.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for x in (q, k, v))
        scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
        scores = jnp.where(mask[:, None, None, :] > 0, scores, jnp.finfo(scores.dtype).min)
        return (jax.nn.softmax(scores, axis=-1) @ v).swapaxes(1, 2).reshape(batch, length, width)

    def norm(self, x, params):
        mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
        return (x - mean) * jax.lax.rsqrt(variance + self.epsilon) * params["gain"] + params["bias"]


def linear(x, params):
    return x @ params["w"] + params["b"]
