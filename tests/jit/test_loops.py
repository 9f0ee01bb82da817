"""Loops update large arrays in place, and nothing that still needs the old values sees it."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmx
from jaxmx.lowering.iree.workarounds.passes import loops
from jaxmx.runtime import cpu

ROWS, COLUMNS = 8, loops.LEAST_BYTES // 32
# Integers that bf16 holds, so that every sum is exact.
ARRAYS = np.random.default_rng(0).integers(0, 256, (3, ROWS, COLUMNS)).astype(np.float32)
INDICES = np.array([[0, 1, 3], [2, -3, 0], [3, 9, 1]], np.int32)

READS = [
    lambda a, t: a[t],
    lambda a, t: a[2],
    lambda a, t: a[jnp.stack([t, t + 1])].max(axis=0),
    lambda a, t: a.sum(axis=0),
    lambda a, t: a.reshape(2, -1)[1, :COLUMNS],
    lambda a, t: jaxmx.matmul(jnp.ones(ROWS), a),
]
UPDATES = [
    lambda a, row, t: lax.dynamic_update_slice(a, row[None], (t, 0)),
    lambda a, row, t: lax.dynamic_update_slice(a, row[:6].reshape(2, 3), (t - 2, t * 3)),
    lambda a, row, t: a.at[t].set(row),
    lambda a, row, t: a.at[1].set(row),
    lambda a, row, t: a.at[jnp.stack([t, t + 2]), 5].max(row[:2]),
    lambda a, row, t: lax.dynamic_update_slice(a.ravel(), row, (t * 9,)).reshape(a.shape),
]
SAME = [
    lambda a, t: a,
    lambda a, t: a * 1,
    lambda a, t: a.T.T,
    lambda a, t: a.view(jnp.int32).view(a.dtype),
    lambda a, t: lax.cond(t > 0, lambda: a, lambda: a[::-1]),
]


def wrapped(x):
    """`x % 256`, which compiles more slowly."""
    return x - 256 * jnp.floor(x / 256)


def tangled(seed, state, t, i, depth):
    """Two arrays and a row, after random reads, updates and loops. Old arrays may come back."""
    choose, (*arrays, row) = random.Random(seed), state
    seen = list(arrays)
    for _ in range(choose.randint(2, 4)):
        place, luck = choose.randrange(2), choose.random()
        if depth and luck < 0.6:
            *arrays, row = looped(choose.random(), (*arrays, row), i, depth - 1)
        elif luck < 0.1 or luck > 0.95:
            arrays[place] = choose.choice(SAME)(choose.choice(seen + arrays), t)
        else:
            before = choose.choice(READS)(choose.choice(arrays), t + i[1])
            new = wrapped(row + before + 1 if choose.randrange(2) else row + 1)
            arrays[place] = choose.choice(UPDATES)(arrays[place], new, t + choose.choice([0, i[1]]))
            after = choose.choice(READS)(choose.choice([*arrays * 3, *seen]), t)
            row = wrapped(sum(choose.sample([before, after], choose.randrange(3)), row))
        seen += arrays
    return *arrays, row


def looped(seed, state, i, depth):
    def step(t, state):
        return tangled(seed, state, t, i, depth)

    def scanned(state, t):
        return (new := step(t, state)), new[2]

    def is_unfinished(pair):
        return (pair[0] < i[2]) & (pair[1][0][0, 0] != 77)

    def along_layers(row, layer):
        updated = lax.dynamic_update_slice(layer, row[:4], (i[1],))
        return wrapped(row + updated), updated

    kind = random.Random(seed + 1).randrange(6)
    if kind == 0:
        return lax.fori_loop(-1, 2, step, state)
    if kind == 1:
        return lax.fori_loop(0, i[0], step, state)
    if kind == 2:
        return lax.while_loop(is_unfinished, lambda p: (p[0] + 1, step(*p)), (0, state))[1]
    if kind == 3:
        (a, _, row), rows = lax.scan(scanned, state, jnp.arange(ROWS), reverse=seed < 0.5)
        return a, rows, row
    if kind == 4:
        return lax.scan(scanned, state, jnp.arange(3))[0]
    row, stack = lax.scan(along_layers, state[2], state[1])
    return lax.cond(i[0] > 0, lambda: step(i[0], (state[0], stack, row)), lambda: state)


def check_random_programs(seeds, donate):
    def program(states, i):
        return [
            tangled(seed, state, i[0], i, depth=1 + (seed % 4 == 0))
            for seed, state in zip(seeds, states, strict=True)
        ]

    ours, theirs = jaxmx.jit(program, donate_argnums=[0] * donate, target="cpu"), jax.jit(program)
    expected = [(*ARRAYS[:2], ARRAYS[2, 0])] * len(seeds)
    states = jax.tree.map(jnp.array, expected)
    for i in INDICES:
        found = ours(states, i)
        if not donate:
            jax.tree.map(np.testing.assert_array_equal, states, expected)
        states, expected = found, theirs(expected, i)
        for seed, *pair in zip(seeds, jax.tree.map(jnp.copy, states), expected, strict=True):
            np.testing.assert_array_equal(*map(np.vstack, pair), err_msg=f"seed {seed}")


def test_random_loops_give_what_xla_gives(monkeypatch):
    monkeypatch.setattr(cpu, "LEAST_THREADED_WORK", 0)  # only threads can race
    check_random_programs([25, 30], donate=True)


def test_a_read_that_only_a_later_update_needs_still_sees_the_old_values():
    def step(t, state):
        a, b, row = state
        old = a[jnp.stack([t, t + 1])].max(axis=0)
        a = a.at[jnp.stack([t, t + 2]), 5].max(row[:2])
        return a, b.at[t].set(old), (row + a.sum(axis=0)) % 256

    def program(a, b, row):
        return lax.fori_loop(0, 6, step, (a, b, row))

    state = *np.uint32(ARRAYS[:2]), np.uint32(ARRAYS[2, 0])
    found = jaxmx.jit(program, target="cpu")(*state)
    jax.tree.map(np.testing.assert_array_equal, found, jax.jit(program)(*state))


def decode(layers, carried, position):
    """Both spellings of a cache, inside a loop over tokens, which stacks an output."""

    def scanned_layer(x, past):
        past = past.at[position].set(x)
        return wrapped(past.sum(axis=0)), past

    def carried_layer(number, state):
        x, cache = state
        cache = lax.dynamic_update_slice(cache, x[None, None], (number, position, 0))
        return wrapped(cache[number].sum(axis=0)), cache

    def token(state, _):
        x, layers = lax.scan(jax.checkpoint(scanned_layer), *state[:2])
        x, carried = lax.fori_loop(0, 3, carried_layer, (x, state[2]))
        return (x, layers, carried), x

    (_, *caches), outputs = lax.scan(token, (jnp.ones(COLUMNS), layers, carried), length=11)
    return *caches, outputs


def test_caches_and_stacked_outputs_stay_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMX_DUMP", str(tmp_path))
    step = jaxmx.jit(decode, donate_argnums=(0, 1), target="cpu")
    expected = [ARRAYS.copy(), ARRAYS[::-1].copy()]
    caches, addresses = list(map(jnp.array, expected)), []
    for position in (5, 2):
        *caches, outputs = step(*caches, position)
        addresses.append([cache.unsafe_buffer_pointer() for cache in caches])
        x = np.ones(COLUMNS)
        for output in outputs:
            for layer in (*expected[0], *expected[1]):
                layer[position] = x
                x = layer.sum(axis=0) % 256
            np.testing.assert_array_equal(output, x)
    np.testing.assert_array_equal(caches, expected)
    assert addresses[0] == addresses[1]

    (stream,) = tmp_path.glob("*/4-iree/*.stream.mlir")
    steps = stream.read_text().partition("^bb1(%")[2].partition("util.return")[0]
    allocated = re.findall(r"resource\.alloca.*\{%c(\d+)\}", steps)
    assert allocated
    assert max(map(int, allocated)) < loops.LEAST_BYTES
    # The host fetches the position for each loop over layers, but nothing for each layer.
    blocks = [block for block in steps.split("\n  ^bb") if "reduction" in block]
    assert len(blocks) == 2
    assert not any("resource.load" in block for block in blocks)


def layer_updates(x, caches, i):
    a, b, c, d = caches
    a = lax.dynamic_update_slice(a, x[None], (i[0], 0)).at[i, 3].add(x[:3])
    b = jax.jit(lambda b: b.at[:, i[1]].set(x[:ROWS]))(b)
    old, c = c[0], c.at[0].set(x)
    d = jax.vmap(lambda row, j: row.at[j].set(x[0]))(d, jnp.arange(ROWS) + i[2])
    return wrapped(x + a[2] + b[1] + old + d[3]), (b, a, c, d, a)


def test_autocast_carries_a_scanned_cache():
    def model(x, caches, i):
        return lax.scan(lambda x, past: layer_updates(x, past, i), x, caches, reverse=True)

    def loss(x, caches, i):
        return sum(leaf.sum() for leaf in jax.tree.leaves(model(x, caches, i)))

    arguments = ARRAYS[0, 0], [ARRAYS, ARRAYS[::-1], ARRAYS + 1, ARRAYS * 2], INDICES[2]
    equations = jaxmx.jaxprs.all_equations(jax.make_jaxpr(jaxmx.autocast(model))(*arguments))
    (body,) = [e.params["jaxpr"] for e in equations if e.primitive.name == "scan"]
    assert [aval.shape for aval in body.in_avals].count(ARRAYS.shape) == 3
    for f, change in ((model, jax.jit), (loss, lambda f: jax.jit(jax.grad(f, (0, 1))))):
        found, expected = change(jaxmx.autocast(f))(*arguments), change(f)(*arguments)
        jax.tree.map(np.testing.assert_array_equal, found, expected)
