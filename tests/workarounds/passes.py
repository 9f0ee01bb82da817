"""For each pass and flag, a small program that fails on the CPU without it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.workarounds.checking import crashing, stopping, uncompiled, wrong
from tests.workarounds.rules import PLACES, counting, depthwise, sum_pool

X = np.random.default_rng(0).permutation(64).astype(np.float32)


def on_one_device(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("data")))


def cast_in_two_calls(x):
    cast, square = jax.jit(lambda y: y.astype(jnp.float32)), x.reshape(8, 8)
    return cast(square) + cast(square)


def update_in_each_step(x, i):
    z = x * 2
    return lax.fori_loop(0, i[1], lambda j, total: total + z.at[i + j].add(3), x)


def branch_hands_on_state(x, i):
    def step(t, pair):
        new = lax.dynamic_update_slice(pair[1], x[:5], (t,))
        return lax.cond(t < i[0], lambda: new + x, lambda: new), new

    return lax.fori_loop(0, i[1], step, (x * 2, x * 3))


def read_after_no_steps(x, i):
    def stepped(x, steps):
        return lax.fori_loop(0, steps, lambda _, y: y + 1, x)

    z = x * 2
    return stepped(stepped(stepped(z, i[0] - 1).sum(), i[1]) * x, i[1]) + z


def barrier_on_state(x):
    hide = lax.optimization_barrier
    start, z = x * 2, hide(x)
    return lax.fori_loop(0, 3, lambda _, y: hide(hide(y) + z), start).sum()


def two_pairs(x, i):
    def step(j, y):
        t = j + i[1]
        return y.at[jnp.stack([t, t + 2])].add(x[jnp.stack([t, t + 1])].max())

    return lax.fori_loop(0, i[0], step, x)


def state_held_twice(x, y, i):
    def inner(_, pair):
        return (pair[0].at[i[1]].set(pair[0][7]),) * 2

    def outer(_, pair):
        return lax.fori_loop(0, i[0], inner, (y * 2,) * 2)[1], x

    return lax.fori_loop(0, 3, outer, (x, y))[1]


def sum_before_and_after_a_loop(x):
    total = (x * x).sum(0, keepdims=True)
    squared = lax.fori_loop(0, 3, lambda _, y: y * y, total * 5)
    return ((total * 2 + 1) * squared).sum(0, keepdims=True)


PASSES = {
    "arithmetic.hide_depthwise_casts": uncompiled(
        depthwise, counting(1, 2, 5, dtype=jnp.bfloat16), counting(2, 1, 2, dtype=jnp.bfloat16)
    ),
    "arithmetic.hide_unsigned_casts": wrong(
        lambda u, w: u.astype(jnp.float32) @ w, np.uint8([[200, 1], [2, 3]]), counting(2, 2)
    ),
    "donation._safe_to_overwrite": wrong(lambda x: x[::-1] + 1, X, donate=True),
    "fusion.limit_bindings": stopping(lambda *xs: sum(xs), *(X + i for i in range(40))),
    "fusion.merge_duplicates": uncompiled(cast_in_two_calls, X.astype(np.uint8)),
    "fusion.store_large_updates": uncompiled(
        lambda x, i: jnp.zeros_like(x).at[:, i].set(x), counting(3, 512, 64), np.int32(range(512))
    ),
    "ownership.copy_what_is_handed_on": stopping(branch_hands_on_state, X, PLACES),
    "ownership.count_returns_as_reads": wrong(lambda x: (x.at[0].set(1.0), x), X, donate=True),
    "ownership.finish_hidden_state": wrong(barrier_on_state, X),
    "ownership.free_by_counting": crashing(read_after_no_steps, X, PLACES, threads=True),
    "ownership.protect_from_updates": wrong(update_in_each_step, X, PLACES),
    "ownership.start_concatenations_apart": wrong(two_pairs, np.sort(X), PLACES),
    "ownership.start_pools_apart": uncompiled(
        lambda x: (sum_pool(sum_pool(sum_pool(x))), sum_pool(-x)), counting(7)
    ),
    "placement.choose_rule": uncompiled(on_one_device, X),
    # It has two faults to mend, and can go only when both are gone.
    "second_try.untangle": uncompiled(
        lambda x, y, i, z: (state_held_twice(x, y, i), sum_before_and_after_a_loop(z)),
        X,
        X[::-1],
        PLACES,
        counting(4, 64) / 64,
    ),
}
