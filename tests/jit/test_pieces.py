"""A large program is compiled in pieces, and runs as if it were whole."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmx
from jaxmx.lowering.iree import pieces
from jaxmx.lowering.iree.program import Program
from tests.jit.test_ownership import X, tangled


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(pieces, "PIECE_SIZE", 6)


def stepping(optimizer):
    def step(params, state, gradients):
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), found, expected)


def test_pieces_stay_small_and_keep_each_leaf_together():
    optimizer, params = optax.adam(0.1), [np.ones(4, np.float32)] * 250
    args = params, jax.eval_shape(optimizer.init, params), params
    cut = pieces.cut(Program.from_jaxpr(jax.make_jaxpr(stepping(optimizer))(*args)))
    assert max(len(piece.inputs) + len(piece.outputs) for piece in cut) < pieces.PIECE_SIZE
    # Only the two corrections of the bias pass from one piece to another.
    assert sum(len(piece.outputs) for piece in cut) <= 3 * 250 + 1 + 2


def test_an_ordinary_model_stays_whole():
    def model(layers, x):
        for matrices in layers:
            for w in matrices:
                x = jnp.tanh(x @ w)
        return x

    w = jaxmx.quantize(jnp.ones((32, 32)), "mxfp4", axis=0)
    closed = jax.make_jaxpr(model)([[w] * 7] * 30, jnp.ones((1, 32)))
    assert pieces.cut(Program.from_jaxpr(closed)) is None


def test_a_type_that_no_function_takes_stays_inside_each_piece(tiny_pieces):
    def program(x):
        narrow = jnp.abs(x.astype(jnp.float4_e2m1fn))
        for _ in range(12):
            x = x.sum() + narrow.astype(x.dtype)
        return x

    cut = pieces.cut(Program.from_jaxpr(jax.make_jaxpr(program)(X)))
    assert len(cut) > 1
    assert {aval.dtype for piece in cut for aval in piece.program.outputs} == {X.dtype}


def test_optimizer_steps(tiny_pieces):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    gradients = [X[place : place + 4] - 30 for place in range(3)]
    params = [jnp.asarray(each + 100) for each in gradients]
    expected = jax.tree.map(np.array, (params, optimizer.init(params)))
    found = params, optimizer.init(params)
    f = jaxmx.jit(stepping(optimizer), donate_argnums=(0, 1))
    for _ in range(3):
        given, found = found, f(*found, gradients)
        expected = jax.jit(stepping(optimizer))(*expected, gradients)
        assert_close(jax.tree.map(np.array, found), expected)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(given))


def test_every_kind_of_value_survives_a_cut(tiny_pieces):
    table, w = jnp.arange(4.0), jaxmx.quantize(jnp.ones((32, 4)), "mxfp4", axis=0)

    def program(x, key, unused):
        keys = jnp.stack([key, key])
        narrow, mask, y = (-x).astype(jnp.bfloat16) * 2, x > 1, x
        for _ in range(4):
            y = jnp.where(mask, y / y.sum(), table) + np.float32([1, 2, 3, 4])
        y += narrow.astype(x.dtype) + jnp.tile(y, 8) @ w
        return y, y, x, 1.5, table, y.reshape(2, 2), mask, jax.random.key_data(keys[y.argmax() % 2])

    args = jnp.arange(4.0), jax.random.key(0), 1
    compiled = jaxmx.jit(program).lower(*args).compile()
    assert len(compiled._pieces) > 2
    assert_close(compiled(*args), jax.jit(program)(*args))


def test_a_donated_array_is_updated_in_place_by_several_pieces(tiny_pieces):
    def program(cache, other):
        for place in range(6):
            cache = cache.at[place].set(cache.sum() % 7)
        return cache, other.sum()

    f, expected = jaxmx.jit(program, donate_argnums=0, target="cpu"), jax.jit(program)(X, X)
    shared = jnp.array(X)
    assert_close(jax.tree.map(np.array, f(shared, shared)), expected)
    np.testing.assert_array_equal(shared, X)
    cache, _ = f(shared, X)
    address = cache.unsafe_buffer_pointer()
    cache, _ = f(cache, X)
    assert cache.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(cache, jax.jit(program)(expected[0], X)[0])


@pytest.mark.parametrize("seed", range(2))
def test_random_updates_with_donation(tiny_pieces, seed):
    def program(arrays, i):
        return random.Random(seed).choices(tangled(seed, arrays, i, depth=1, count=8), k=5)

    f, values = jaxmx.jit(program, donate_argnums=0, target="cpu"), [X, X[::-1], X * 2]
    arrays, i = list(map(jnp.array, values)), np.int32([2, 0, 3])
    for _ in range(2):
        arrays, values = f(arrays, i)[:3], jax.jit(program)(values, i)[:3]
        np.testing.assert_array_equal(list(map(jnp.copy, arrays)), values)
