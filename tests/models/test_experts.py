"""Under autocast, a kernel reads the chosen experts in their stack."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.xla.programs import kernels_in

EXPERTS, K, N = 6, 160, 208
RANDOM = np.random.default_rng(0)
# mxfp4, mxint8 and bf16 all hold these exactly, and f32 holds their sums.
W = RANDOM.choice(np.float32([-4, -2, -1, 0, 1, 2, 3, 4]), (2, EXPERTS, K, N))
X = RANDOM.integers(-8, 9, (9, K)).astype(np.float32)
STACKS = jaxmx.quantize(W, "mxfp4", 2)
CHOSEN = np.array([[4, 1], [1, 1], [0, 5], [1, 4], [1, 0], [1, 5], [5, 4], [4, 0], [0, 1]])


def each(w, x, i):
    return np.einsum("tk,tckn->tcn", x, w[i])


SPELLINGS = {
    "scalar": (lambda w, x, i: x @ w[i[0, 0]], lambda w, x, i: x @ w[4]),
    "from the end": (lambda w, x, i: x @ w[-i[0, 1]], lambda w, x, i: x @ w[5]),
    "constant": (lambda w, x, i: x @ w[2], lambda w, x, i: x @ w[2]),
    "past the end": (
        lambda w, x, i: x @ lax.dynamic_index_in_dim(w, i[0, 0] * 9, keepdims=False),
        lambda w, x, i: x @ w[5],
    ),
    "one token": (
        lambda w, x, i: jnp.einsum("k,ckn->cn", x[0], w[i[0]]),
        lambda w, x, i: x[0] @ w[i[0]],
    ),
    "on the left": (
        lambda w, x, i: w[i[0]].swapaxes(1, 2) @ x.T,
        lambda w, x, i: w[i[0]].swapaxes(1, 2) @ x.T,
    ),
    "many tokens": (lambda w, x, i: jnp.einsum("tk,tckn->tcn", x, w[i]), each),
    "vmap": (lambda w, x, i: jax.vmap(jax.vmap(lambda x, j: x @ w[j], (None, 0)))(x, i), each),
    "summed": (
        lambda w, x, i: jnp.einsum("ck,ckn->n", x[:2], w[i[0]]),
        lambda w, x, i: x[0] @ w[4] + x[1] @ w[1],
    ),
    "take": (
        lambda w, x, i: jnp.einsum("tk,tckn->tcn", x, jnp.take(w, i + 1, axis=0)),
        lambda w, x, i: np.where(i[..., None] < 5, each(w, x, (i + 1) % 6), np.nan),
    ),
    "ragged": (
        lambda w, x, i: lax.ragged_dot(x, w, jnp.bincount(i[:8, 0], length=EXPERTS)),
        lambda w, x, i: np.pad(each(w, x[:8], np.sort(i[:8, :1], 0))[:, 0], ((0, 1), (0, 0))),
    ),
}


def run_in_layers(jit, names, activations):
    def model(stacks, x, i):
        return lax.map(lambda w: {name: SPELLINGS[name][0](w, x, i) for name in names}, stacks)

    cast = jaxmx.autocast(model, activations=activations)
    compiled = jit(cast).lower(STACKS, X, CHOSEN).compile()
    for name, found in compiled(STACKS, X, CHOSEN).items():
        expected = [SPELLINGS[name][1](w, np.float64(X), CHOSEN) for w in W]
        np.testing.assert_array_equal(found, expected, err_msg=name)
    return compiled


def test_no_spelling_copies_an_expert():
    text = run_in_layers(jax.jit, SPELLINGS, "mxint8").as_text()
    codes = re.findall(rf"u8\[([\d,]*){N},{K // 2}\]", text)
    assert {math.prod(map(int, axes.split(",")[:-1])) for axes in codes} == {2 * EXPERTS}


def test_jaxmx_jit_gives_the_same():
    compiled = run_in_layers(jaxmx.jit, ["one token", "ragged"], None)
    assert b"experts_2_chosen" in compiled.vmfb
    assert b"experts_ragged" in compiled.vmfb


def test_vmap_and_grad_outside_autocast():
    one = jaxmx.autocast(lambda w, x, j: x @ w[j])
    model = jax.vmap(one, (None, 0, 0))
    for w in (STACKS[0], W[0]):
        pull_back = jax.jit(lambda w, x, j: jax.vjp(lambda x: model(w, x, j), x)[1](W[0, 0, :9]))
        compiled = pull_back.lower(w, X, CHOSEN[:, 0]).compile()
        (found,) = compiled(w, X, CHOSEN[:, 0])
        expected = np.einsum("tn,tkn->tk", W[0, 0, :9], W[0][CHOSEN[:, 0]])
        np.testing.assert_array_equal(found, expected)
        assert [name[:7] for name in kernels_in(compiled)] == ["experts"]


@pytest.mark.parametrize(("rows", "dense"), [(13, True), (150, False)])
def test_ragged_dot_with_random_groups(rows, dense):
    w = jnp.asarray(W[0], jnp.bfloat16) if dense else STACKS[0]
    x = RANDOM.integers(-8, 9, (rows, K)).astype(np.float32)
    model = jaxmx.autocast(lambda w, x, sizes: lax.ragged_dot(x, w.astype(x.dtype), sizes))
    compiled = jax.jit(model).lower(w, x, np.zeros(EXPERTS, np.int32)).compile()
    assert [name[:14] for name in kernels_in(compiled)] == ["experts_ragged"]
    random = np.random.default_rng(rows)
    for _ in range(40):
        shares = random.dirichlet(np.full(EXPERTS, random.choice([0.1, 5])))
        sizes = random.multinomial(random.choice([0, rows // 2, rows, 2 * rows]), shares)
        experts = np.repeat(np.arange(EXPERTS), sizes)[:rows]
        expected = np.zeros((rows, N))
        expected[: len(experts)] = np.einsum("tk,tkn->tn", x[: len(experts)], W[0][experts])
        np.testing.assert_array_equal(compiled(w, x, np.int32(sizes)), expected)
