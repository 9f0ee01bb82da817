"""Fused attention, against float64 on operands that are rounded to bf16."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.kernels.conftest import cpu  # noqa: F401 (a fixture)
from tests.models.fusions import kinds, problems, run_together
from tests.models.reference import bf16, normal, relative_error


@pytest.fixture(autouse=True)
def _ordinary_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def attention(score, xp=jnp, rounded=lambda x: x.astype(jnp.float32)):
    """Of q [tokens, heads, group, depth], and of k and v [keys, heads, depth]."""

    def attend(q, k, v, *extras):
        s = score(xp, xp.einsum("thgd,shd->hgts", rounded(q), rounded(k)), *extras)
        powers = xp.exp(s - s.max(-1, keepdims=True))
        return xp.einsum("hgts,shd->thgd", powers / powers.sum(-1, keepdims=True), rounded(v))

    return attend


def exact(score, q, k, v, *extras):
    with np.errstate(invalid="ignore"):
        return attention(score, np, lambda x: bf16(x).astype(np.float64))(q, k, v, *extras)


def check(cases, jit=jaxmx.jit):
    calls = [(jaxmx.autocast(attention(score)), args) for score, *args in cases]
    for fn, args in calls:
        assert kinds(fn, *args) == ["Attention"]
    for result, (score, q, k, v, *extras) in zip(run_together(calls, jit), cases, strict=True):
        expected = exact(score, q, k, v, *extras)
        # Each weight is rounded to bf16.
        bound = 2.0**-8 * exact(score, q, k, abs(v), *extras) + 1e-6
        np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
        assert not (abs(result - expected) > bound).any(), (score.__name__, q.shape, k.shape)


def operands(tokens, heads, group, keys, depth, width=None, dtype=np.float32):
    k, v = normal(1, keys, heads, depth), normal(2, keys, heads, width or depth)
    return normal(0, tokens, heads, group, depth), k.astype(dtype), v.astype(dtype)


def plain(xp, s):
    return s * 0.25


def causal(xp, s, start):
    tokens, keys = s.shape[-2:]
    return xp.where(xp.arange(keys) <= start + xp.arange(tokens)[:, None], s * 0.25, -np.inf)


def capped_window(xp, s, start):
    distance = start + xp.arange(s.shape[-2])[:, None] - xp.arange(s.shape[-1])
    return xp.where((distance >= 0) & (distance < 70), 3 * xp.tanh(s / 12), -1e30)


def biased(xp, s, bias):
    return s * 0.25 + bias


def masked(fill):
    def score(xp, s, mask):
        return xp.where(mask, s * 0.25, np.float32(fill))

    return score


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3", "x86-64"], indirect=True)
def test_few_and_many_queries_at_ragged_sizes(cpu):  # noqa: F811
    check(
        [
            (causal, *operands(1, 3, 3, 333, 24, 40, np.float16), np.int32(200)),
            (capped_window, *operands(53, 2, 2, 301, 20, 9, jnp.bfloat16), np.int32(190)),
        ]
    )


def test_biases_and_rows_with_every_key_hidden():
    mask = np.arange(300) < np.array([[0], [1], [140], [300]])
    padding = np.where(np.arange(150) < 70, 0, -1e9).astype(np.float32)
    check(
        [
            (masked(-np.inf), *operands(4, 1, 1, 300, 16), mask),
            (masked(-1e4), *operands(4, 2, 5, 300, 16), mask),
            (biased, *operands(9, 2, 1, 150, 256), normal(3, 2, 1, 9, 150) + padding),
            (plain, *operands(2, 1, 1, 5, 8)),
        ]
    )


def test_hidden_keys_count_where_a_finite_bias_is_as_low_as_they_are():
    def left_padded(xp, s, padding):
        return xp.where(xp.tri(*s.shape[-2:], dtype=bool), s, np.float32(-1e4)) + padding

    # Only one head of the group is padded, and its first rows see nothing but padding.
    padding = np.where(np.arange(130) < np.reshape([0, 3], (2, 1, 1)), -1e4, 0).astype(np.float32)
    check([(left_padded, *operands(5, 1, 2, 130, 8), padding)])


def test_hidden_keys_are_not_read_under_jax_jit():
    q, k, v = operands(1, 2, 4, 2000, 32, dtype=jnp.bfloat16)
    attend = jax.jit(jaxmx.autocast(attention(causal)))
    clean = attend(q, k, v, 100)
    assert relative_error(clean, exact(causal, q, k, v, 100)) < 2.0**-8
    k[128:], v[128:] = np.nan, np.nan
    np.testing.assert_array_equal(attend(q, k, v, 100), clean)


def test_memory_is_linear_in_the_length():
    def scratch(length, heads):
        x = jax.ShapeDtypeStruct((1, length, heads, 16), jnp.float32)
        attend = jaxmx.autocast(
            lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
        )
        return jax.jit(attend).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    # There are 2**32 scores, which is more than any array that a kernel takes.
    assert scratch(8192, 64) <= 4 * 8192 * 64 * 16 * 4


def repeated_heads(q, k, v):
    k, v = (jnp.repeat(x, 2, axis=2).transpose(0, 2, 1, 3) for x in (k, v))
    scores = q.transpose(0, 2, 1, 3) @ k.mT + jnp.triu(jnp.full((24, 24), -jnp.inf), 1)
    return (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(2, 24, -1)


def in_a_stacked_cache(q, k, v):
    layer = jnp.argmax(q[:, 0, 0, 0]) * 0 - 1
    k, v = (lax.dynamic_index_in_dim(x, layer, keepdims=False) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("thd,shd->sht", q[0, :, :2], k), axis=0)
    return jnp.einsum("sht,shd->dht", weights, v)


def in_bf16(q, k, v):
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    lengths = jnp.int32([24, 9])
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, is_causal=True)


def flax_attention(q, k, v):
    mask = nn.make_causal_mask(q[..., 0, 0])
    return nn.dot_product_attention(q[:, :, :2], k, v, mask=mask, dtype=jnp.bfloat16)


def equinox_attention(q, k, v):
    attend = eqx.nn._attention.dot_product_attention
    heads = jax.vmap(lambda *x: attend(*x, mask=jnp.tri(24, dtype=bool)), 1, 1)
    return jax.vmap(heads)(q[:, :, :2], k, v)


def windowed(q, k, v):
    return jax.nn.dot_product_attention(
        q, k, v, bias=q[:, :, :1, :1].mT.swapaxes(1, 3), local_window_size=5
    )


def test_however_it_is_spelled():
    args = normal(0, 2, 24, 4, 16) / 2, normal(1, 2, 24, 2, 16), normal(2, 2, 24, 2, 16)
    args = tuple(map(bf16, args))
    spellings = [
        repeated_heads,
        in_a_stacked_cache,
        in_bf16,
        flax_attention,
        equinox_attention,
        windowed,
    ]
    calls = [(jaxmx.autocast(fn), args) for fn in spellings]
    for fn, _ in calls:
        assert kinds(fn, *args) == ["Attention"], fn.__name__
    expected = run_together([(fn, args) for fn in spellings], jax.jit)
    for fn, result, wanted in zip(spellings, run_together(calls), expected, strict=True):
        assert relative_error(result, wanted) < 0.01, fn.__name__
    assert problems(calls[0][0], *args)[0].queries.shape == (4, 48, 16)  # repeats share their keys


def test_a_near_match_is_left_alone_and_explained():
    def with_weights(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        return weights @ v, weights

    args = [normal(seed, 20, 16) for seed in range(3)]
    assert "Attention" not in kinds(jaxmx.autocast(with_weights), *args)
    assert "its weights are also used elsewhere" in str(
        jaxmx.explain(jaxmx.autocast(with_weights), *args)
    )
    over_queries = jaxmx.autocast(lambda q, k, v: jax.nn.softmax(q @ k.T, axis=0) @ v)
    assert "Attention" not in kinds(over_queries, *args)
    assert "does not sum over the softmax's axis" in str(jaxmx.explain(over_queries, *args))
