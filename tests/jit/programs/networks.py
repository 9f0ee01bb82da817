"""Layers with their gradients, control flow, random numbers and optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from tests.jit.agreement import Group
from tests.jit.programs.numbers import normal

NHWC = ("NHWC", "HWIO", "NHWC")


def with_gradients(f):
    def program(*arguments):
        y, backward = jax.vjp(f, *arguments)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return program


def differentiated(programs):
    return {name: with_gradients(f) for name, f in programs.items()}


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=NHWC, **options)


def pool(operation, initial, window, strides, padding, **options):
    return lambda x: lax.reduce_window(x, initial, operation, window, strides, padding, **options)


def min_pool_gradient(x):
    window = {"window_dimensions": (2,), "window_strides": (1,), "padding": ((1, 0),)}
    return primitives.select_and_scatter_add_p.bind(x, x, select_prim=lax.le_p, **window)


def rotary(x):
    angles = (jnp.arange(8.0) * 3)[:, None, None] * 10000 ** (-jnp.arange(8) / 8)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
    )


def recurrent(x, w):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, x[0], x)[1]


def adam(x, w):
    import optax

    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9))
    )
    params = {"w": w, "b": w[0]}
    state = optimizer.init(params)

    def loss(params):
        logits = x @ params["w"] + params["b"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, x.argmin(1)).mean()

    for _ in range(2):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def collatz(n):
    return lax.while_loop(
        lambda s: s[0] > 1,
        lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1),
        (n, 0),
    )


GROUPS = {
    "attention": Group(
        lambda: normal((2, 8, 4, 16), (2, 8, 2, 16), (2, 8, 2, 16)),
        differentiated(
            {
                "causal": lambda q, k, v: jax.nn.dot_product_attention(
                    rotary(q), rotary(k), v, is_causal=True
                )
            }
        )
        | {
            "bf16": lambda *qkv: with_gradients(jax.nn.dot_product_attention)(
                # bf16 counts exactly only up to 256.
                *(x[..., :4].astype(jnp.bfloat16) for x in qkv)
            ),
            "einsum": lambda q, k, v: (
                jnp.einsum("bthd,bsgd->sgbh", q, k),
                jnp.einsum("btgd,btgd->tb", k, v),
                jnp.einsum("btg,bsh->bths", k[..., 0], q[..., 0]),
            ),
            "vectors": lambda q, k, v: (
                q[0, 0] @ k[0, 0, 0],
                k[0, 0, 0] @ v[0, 0, 0],
                jnp.outer(q[0, 0, 0], k[0, 0, 0]),
            ),
            "experts": lambda q, k, v: lax.ragged_dot(
                q[0, :, 0], k[0].T.swapaxes(0, 1), jnp.array([3, 5])
            ),
        },
    ),
    "norms": Group(
        lambda: normal((4, 6, 32), (32,)),
        differentiated(
            {
                "layer": lambda x, g: jax.nn.gelu(jax.nn.standardize(x) * g, approximate=False),
                "rms": lambda x, g: jax.nn.silu(
                    x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g
                ),
                "batch": lambda x, g: (x - x.mean((0, 1))) / x.std((0, 1)) + g,
                "softmax": jax.checkpoint(lambda x, g: jax.nn.log_softmax(x * g, 1)),
            }
        ),
    ),
    "convolutions": Group(
        lambda: normal((2, 9, 8, 4), (3, 3, 4, 6)),
        differentiated(
            {
                "same": conv,
                "strided": lambda x, w: conv(x, w, (2, 2)),
                "dilated": lambda x, w: conv(x, w, padding=((2, -1), (0, 1)), rhs_dilation=(2, 1)),
                "transposed": lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"),
                "grouped": lambda x, w: conv(x, w[:, :, :2], feature_group_count=2),
                "depthwise": lambda x, w: conv(x, w[:, :, :1, :4], (2, 1), feature_group_count=4),
                "channels first": lambda x, w: lax.conv(
                    x.transpose(0, 3, 1, 2), w.T, (1, 2), "VALID"
                ),
                "one axis": lambda x, w: lax.conv(x[0].swapaxes(1, 2), w[0].T, (1,), "SAME"),
            }
        )
        | {
            "three axes": lambda x, w: lax.conv(
                x[:, None], w[None, None, :, :, :, 0], (1, 1, 1), "SAME"
            ),
            "signal": lambda x, w: jnp.convolve(x.ravel(), w[0, 0, 0]),
            "resize": lambda x, w: [
                jax.image.resize(x, (2, 13, 4, 4), how) for how in ("nearest", "bilinear")
            ],
            "bf16": lambda x, w: conv(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)),
            "pixels": lambda x, w: conv((x * 99).astype(jnp.uint8).astype(jnp.float32), w),
        },
    ),
    "pooling": Group(
        lambda: (normal((2, 9, 8, 3))[0].round(1),),
        differentiated(
            {
                "max": pool(lax.max, -jnp.inf, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
                "overlapping": pool(lax.max, -jnp.inf, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
                "min": pool(lax.min, jnp.inf, (1, 1, 3, 2), (1, 2, 1, 1), "SAME"),
                "global": pool(lax.max, -jnp.inf, (1, 9, 8, 1), (1, 1, 1, 1), "VALID"),
                "sum": pool(lax.add, 0.0, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
                "dilated": pool(
                    lax.add,
                    0.0,
                    (1, 2, 2, 1),
                    (1, 1, 2, 1),
                    "VALID",
                    window_dilation=(1, 2, 1, 1),
                    base_dilation=(1, 1, 2, 1),
                ),
            }
        )
        | {
            "tangent": lambda x: jax.jvp(
                pool(lax.max, -jnp.inf, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
                (jnp.sin(x.cumsum(1) + jnp.arange(8.0)[:, None]),),
                (x,),
            ),
            "whole axis": pool(
                lax.add, 0.0, (1, 9, 1, 1), (1, 1, 1, 1), ((0, 0), (8, 2), (0, 0), (0, 0))
            ),
            "unsigned gradient": lambda x: min_pool_gradient((x.ravel() * 99).astype(jnp.uint8)),
            "product": pool(lax.mul, 1.0, (1, 2, 2, 1), (1, 1, 1, 1), "SAME"),
            "booleans": lambda x: pool(lax.bitwise_or, False, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")(
                x > 1
            ),
        },
    ),
    "control flow": Group(
        lambda: (*normal((6, 8), (8, 8)), np.int32(7)),
        {
            "scan": lambda x, w, n: with_gradients(recurrent)(x, w / 3),
            "reversed": lambda x, w, n: lax.scan(
                lambda c, y: (c + y, c > 0), x[0], x, reverse=True, unroll=4
            ),
            "swap": lambda x, w, n: lax.fori_loop(
                0, n, lambda i, c: (c[1], c[0] + c[1][::-1]), (x, x)
            ),
            "while": lambda x, w, n: (collatz(n), jax.vmap(collatz)(jnp.arange(n.size + 4) + n)),
            "never": lambda x, w, n: lax.fori_loop(n, 3, lambda i, x: x + 1, x),
            "cond": lambda x, w, n: [
                lax.cond(p, lambda: (x @ w, x), lambda: (x, -x)) for p in (n > 0, n < 0)
            ],
            "switch": lambda x, w, n: [
                lax.switch(k, [jnp.abs, jnp.negative, lambda x: x], x) for k in (n, -n, n - 6)
            ],
            "nested": lambda x, w, n: lax.fori_loop(
                0,
                n,
                lambda i, x: lax.cond(
                    i % 2, lambda: x.at[i].set(x[i - 1] * 2), lambda: recurrent(x, w / 3)
                ),
                x,
            ),
            "constant carry": lambda x, w, n: lax.fori_loop(
                0, 5, lambda i, c: c.at[i].add(i), jnp.zeros(6)
            ),
        },
    ),
    "random": Group(
        lambda: (jax.random.key(3), jax.random.PRNGKey(4), *normal((4, 10))),
        {
            "keys": lambda key, raw, x: (key, jax.random.split(key, 3), jax.random.fold_in(raw, 5)),
            "bits": lambda key, raw, x: (
                jax.random.bits(key, (3, 5)),
                jax.random.bits(raw, (7,), "uint8"),
            ),
            "reals": lambda key, raw, x: (
                jax.random.uniform(key, (99,)),
                jax.random.normal(raw, (99,)),
                jax.random.truncated_normal(key, -2, 2, (9,)),
            ),
            "choices": lambda key, raw, x: (
                jax.random.categorical(key, x),
                jax.random.randint(key, (9,), -5, 1000),
                jax.random.permutation(key, 20),
            ),
            "dropout": lambda key, raw, x: jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x, 0),
            "loop": lambda key, raw, x: lax.scan(
                lambda k, _: tuple(jax.random.split(k)), key, length=3
            ),
        },
    ),
    "optimizer": Group(lambda: normal((16, 8), (8, 5)), {"adam": adam}),
}
