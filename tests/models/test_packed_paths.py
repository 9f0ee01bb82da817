"""MXTensors through unmodified code. The data are small integers, so results must be exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxmx
from tests.models.reference import decoded_sizes, dot_formats, equations, integers, normal, pack

X = integers(0, 3, 64)
PICKS = np.array([2, 0, 2], np.int32)


def heads(x):
    return x.reshape(3, 2, 32)


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


with_jvp.defjvp(lambda p, t: (with_jvp(*p), 3 * (t[0] @ p[1]) + p[0] @ t[1]))


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (3 * (g @ r[1].T), r[0].T @ g))


def scanned(w, x):
    return lax.scan(lambda h, layer: (jnp.sign(h @ layer), h.sum()), x, w, reverse=True)


def carried(w, x):
    def step(state):
        i, w, h = state
        return i + 1, w, jnp.sign(h @ w[i])

    return lax.while_loop(lambda state: state[0] < 3, step, (0, w, x))[2]


def ragged_loops(w, x):
    def one(row, turns):
        return lax.fori_loop(0, turns, lambda _, h: jnp.sign(h @ w), row)

    return jax.vmap(one)(x, PICKS)


def sharded(spec, x_spec, out_spec, body):
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    return jax.shard_map(body, mesh=mesh, in_specs=(spec, x_spec), out_specs=out_spec)


# The weight's shape, its block axis, and a function of the weight and X.
STAYS_PACKED = {
    "matmul": ((64, 5), 0, lambda w, x: x @ w),
    "transposed": ((5, 64), 1, lambda w, x: x @ w.T),
    "on the left": ((5, 64), 1, lambda w, x: (w @ x.T).T),
    "padded": ((40, 5), 0, lambda w, x: x[:, :40] @ w),
    "both packed": ((5, 64), 1, lambda w, x: w @ w.T),
    "bf16": ((64, 5), 0, lambda w, x: x.astype("bfloat16") @ w.astype("bfloat16")),
    "highest": ((64, 5), 0, lambda w, x: jnp.dot(x, w, precision="highest")),
    "constant multiple": ((64, 5), 0, lambda w, x: x @ (2 * w / 8)),
    "frozen": ((64, 5), 0, lambda w, x: x @ lax.stop_gradient(jnp.array(w))),
    "jaxmx.linear": ((64, 5), 0, lambda w, x: jaxmx.linear(x, w)),
    "heads out": ((64, 2, 5), 0, lambda w, x: jnp.einsum("bd,dhk->bhk", x, w)),
    "heads in": ((2, 32, 5), 1, lambda w, x: jnp.einsum("bhk,hkd->bd", heads(x), w)),
    "short heads": ((8, 8, 5), 1, lambda w, x: jnp.tensordot(x.reshape(3, 8, 8), w, 2)),
    "heads as batch": ((2, 32, 5), 1, lambda w, x: jnp.einsum("bhk,hkd->hbd", heads(x), w)),
    "rows reshaped": ((64, 6), 0, lambda w, x: jnp.einsum("bd,dhk->bkh", x, w.reshape(64, 2, 3))),
    "heads merged": ((2, 32, 5), 1, lambda w, x: x @ w.reshape(64, 5)),
    "merged, then sliced": ((2, 32, 5), 1, lambda w, x: w.reshape(64, 5).T[1:4] @ x.T),
    "heads split": ((64, 5), 0, lambda w, x: jnp.tensordot(heads(x), w.reshape(2, 32, 5), 2)),
    "fused, then split": ((64, 6), 0, lambda w, x: [x @ part for part in jnp.split(w, 3, 1)]),
    "unstacked": ((3, 64, 5), 1, lambda w, x: [x @ layer for layer in jnp.unstack(w)]),
    "strided": ((4, 64, 6), 1, lambda w, x: x @ w[1, :, ::2]),
    "broadcast": ((64, 5), 0, lambda w, x: x[:, None] @ jnp.broadcast_to(w, (3, 64, 5))),
    "one expert": ((4, 64, 5), 1, lambda w, x: x @ w[jnp.argmax(x[0, :4])]),
    "experts": ((4, 64, 5), 1, lambda w, x: jnp.einsum("td,tdf->tf", x, w[PICKS])),
    "merged experts": (
        (4, 2, 32, 5),
        2,
        lambda w, x: jnp.einsum("td,tdf->tf", x, w.reshape(4, 64, 5)[PICKS]),
    ),
    "missing expert": ((2, 5, 64), 2, lambda w, x: jnp.take(w, PICKS, axis=0) @ x.T),
    "experts last": (
        (64, 5, 4),
        0,
        lambda w, x: jnp.einsum("td,dft->tf", x, jnp.take(w, PICKS, axis=2)),
    ),
    "vmapped experts": ((4, 64, 5), 1, lambda w, x: jax.vmap(lambda i, r: r @ w[i])(PICKS, x)),
    "all experts": ((4, 64, 5), 1, lambda w, x: jax.vmap(lambda e: x @ e)(w)),
    "ragged": ((3, 64, 5), 1, lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 0, 1]))),
    "jit": ((5, 64), 1, lambda w, x: jax.jit(jnp.matmul)(x, jax.jit(jnp.transpose)(w))),
    "scan": ((3, 64, 64), 1, scanned),
    "while": ((3, 64, 64), 1, carried),
    "vmapped while": ((64, 64), 0, ragged_loops),
    "cond": ((64, 5), 0, lambda w, x: lax.cond(x[0, 0] > 9, lambda: x[:, :5], lambda: x @ w)),
    "remat": ((64, 5), 0, lambda w, x: jax.checkpoint(jnp.matmul)(x, w)),
    "custom_jvp": ((64, 5), 0, lambda w, x: with_jvp(x, w)),
    "custom_vjp": ((64, 5), 0, lambda w, x: with_vjp(x, w)),
    "shard_map by rows": (
        (64, 6),
        0,
        lambda w, x: sharded(P(None, "d"), P(), P(None, "d"), lambda w, x: x @ w)(w, x),
    ),
    "shard_map by blocks": (
        (64, 6),
        0,
        lambda w, x: sharded(P("d"), P(None, "d"), P(), lambda w, x: lax.psum(x @ w, "d"))(w, x),
    ),
}

IS_DECODED = {
    "other axis": ((64, 5), 1, lambda w, x: x @ w),
    "elementwise": ((64, 5), 0, lambda w, x: x @ abs(w) + w.sum()),
    "blocks broken": ((64, 5), 0, lambda w, x: x[:, :16] @ w.reshape(16, 20)),
    "part of the block axis": ((64, 5), 0, lambda w, x: x[:, 3:20] @ w[3:20]),
    "gather along the blocks": ((64, 5), 0, lambda w, x: w[PICKS]),
    "scan along the blocks": ((3, 64), 0, lambda w, x: lax.map(lambda row: x @ row, w)),
    "changed by a loop": ((3, 64), 1, lambda w, x: lax.fori_loop(0, 2, lambda _, w: w + x, w)),
    "from a branch": ((3, 64), 1, lambda w, x: lax.cond(x[0, 0] > 9, lambda: x, lambda: w)),
    "returned": ((64, 5), 0, lambda w, x: w.T.astype("bfloat16")),
    "to integers": ((64, 5), 0, lambda w, x: x.astype("int32") @ w.astype("int32")),
    "convolution along taps": ((4, 3, 5), 2, lambda w, x: lax.conv(x[None], w, (1,), "SAME")),
}


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def packed_formats(fn, *args):
    return [formats for formats in dot_formats(fn, *args) if any(formats)]


@pytest.mark.parametrize("case", STAYS_PACKED)
def test_a_tensor_reaches_the_matmul_packed(case):
    shape, axis, fn = STAYS_PACKED[case]
    w = integers(1, *shape)
    cast, t = jaxmx.autocast(fn), pack(w, axis)
    assert_same(jax.jit(cast)(t, X), jax.jit(fn)(w, X))
    assert packed_formats(cast, t, X)
    assert not decoded_sizes(cast, t, X)


@pytest.mark.parametrize("case", IS_DECODED)
def test_any_other_use_decodes_and_is_right(case):
    shape, axis, fn = IS_DECODED[case]
    w = integers(1, *shape)
    assert_same(jax.jit(jaxmx.autocast(fn))(pack(w, axis), X), jax.jit(fn)(w, X))


@pytest.mark.parametrize(
    "case", ["heads in", "heads merged", "experts", "ragged", "remat", "custom_jvp", "custom_vjp"]
)
def test_gradients_and_vmap_pass_packed_weights(case):
    shape, axis, fn = STAYS_PACKED[case]
    w, batch = integers(1, *shape), integers(2, 2, *X.shape)

    def gradients(fn, w):
        gradient = jax.grad(lambda x, w: fn(w, x).sum())
        return jax.jit(jax.vmap(gradient, (0, None)))(batch, w)

    expected = [jax.grad(lambda x: fn(w, x).sum())(x) for x in batch]
    assert_same(gradients(jaxmx.autocast(fn), pack(w, axis)), np.stack(expected))


def test_sharded_tensors_keep_their_types():
    w = integers(1, 64, 6)
    t, cast = pack(w, 0), jaxmx.autocast(lambda w, x: x @ w)
    specs = t.partition_spec(P(None, "d"))
    assert_same(jax.jit(sharded(specs, P(), P(None, "d"), cast))(t, X), X @ w)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        total = jaxmx.autocast(lambda w, x: (x @ w.T.T).reshape(3, 2, 3) + w.reshape(64, 2, 3)[:3])
        result = jax.jit(total)(jax.device_put(t, specs), X)
    assert result.sharding.spec[1] == "d"
    assert_same(result, (X @ w + w[:3]).reshape(3, 2, 3))


@pytest.mark.parametrize("case", ["heads split", "heads merged", "experts", "constant multiple"])
def test_each_row_keeps_its_own_factor(case):
    shape, axis, fn = STAYS_PACKED[case]
    t = pack(integers(1, *shape), axis)
    t.factor_bits = jnp.exp2(integers(2, *t.factor.shape)).round(2).view(jnp.uint32)
    assert_same(jax.jit(jaxmx.autocast(fn))(t, X), fn(jaxmx.dequantize(t), X))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table[ids],
        lambda table, ids: table[ids[0, 1]],
        lambda table, ids: jnp.take(table, ids, axis=0),
        lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0),
        lambda table, ids: jnp.take(table, ids, axis=0, fill_value=7),
        lambda table, ids: jnp.take(table.astype("bfloat16"), ids, axis=0, mode="clip"),
    ],
)
def test_an_embedding_look_up_decodes_only_its_rows(look_up):
    t, ids = pack(normal(0, 50, 40), format="nvfp4"), np.array([[3, -2], [49, 77]], np.int32)
    cast = jaxmx.autocast(look_up)
    assert_same(jax.jit(cast)(t, ids), look_up(jaxmx.dequantize(t), ids))
    assert sum(decoded_sizes(cast, t, ids)) <= ids.size * 40


@pytest.mark.parametrize("route", ["gather", "ragged_dot"])
def test_a_mixture_of_experts_reads_only_the_experts_that_it_picks(route):
    def mixture(experts, x):
        if route == "gather":
            return jnp.einsum("td,tdf->tf", x, experts[jnp.array([1, 1, 6])])
        return lax.ragged_dot(x, experts, jnp.array([0, 2, 0, 0, 0, 0, 1, 0]))

    experts = integers(1, 8, 64, 5)
    poisoned = np.full_like(experts, np.nan)
    poisoned[[1, 6]] = experts[[1, 6]]
    cast, t = jaxmx.autocast(mixture), pack(poisoned, 1)
    assert_same(jax.jit(cast)(t, X), mixture(experts, X))
    assert not decoded_sizes(cast, t, X)
    (dot,) = equations(cast, t, X, named="mx_dot_general")
    assert [operand.aval.shape[0] for operand in dot.invars[:4]] == [3] * 4


_ragged = jax.jit(jaxmx.autocast(lambda w, x, sizes: lax.ragged_dot(x, w, sizes)))


@given(st.sampled_from([2, 11]), st.lists(st.integers(0, 11), min_size=4, max_size=4))
def test_ragged_dot_for_any_group_sizes(rows, cuts):
    ends = np.minimum(sorted(cuts), rows)
    x, w = integers(0, rows, 32), integers(1, 4, 32, 3)
    expected = np.zeros((rows, 3), np.float32)
    for expert, start, end in zip(w, [0, *ends], ends, strict=False):
        expected[start:end] = x[start:end] @ expert
    assert_same(_ragged(pack(w, 1), x, np.diff(ends, prepend=0).astype(np.int32)), expected)


@given(
    st.integers(0, 2),
    st.permutations([2, 3, 2, 32]),
    st.sets(st.integers(1, 3)),
    st.randoms(use_true_random=False),
)
def test_any_reshape_and_transpose_keeps_the_values(axis, sizes, cuts, random):
    shape = [int(part.prod()) for part in np.split(np.array(sizes), sorted(cuts))]
    order = random.sample(range(len(shape)), len(shape))
    w = integers(0, 2, 64, 3)

    def view(w):
        return w.reshape(shape).transpose(order).reshape(-1, 32)

    assert_same(jax.jit(jaxmx.autocast(view))(pack(w, axis)), view(w))
