"""MXTensors on a mesh of two devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmx
from jaxmx import dequantize, fold_scale, quantize
from tests import reference
from tests.reference import assert_dot

ROWS, BLOCKS = P(None, "d"), P("d", None)  # of [in, out] weights, blocked along `in`


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(request.param,))
    with jax.set_mesh(mesh):
        yield mesh


def place(x, mesh, spec):
    specs = x.partition_spec(spec) if isinstance(x, jaxmx.MXTensor) else spec
    return jax.device_put(x, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def weights(normal, format="mxfp4"):
    parts = reference.quantize(normal(6, 128), format)
    return jaxmx.MXTensor.from_parts(*parts._replace(factor=normal(6))).T


def run_and_list_collectives(f, *args):
    compiled = jax.jit(f).lower(*args).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return compiled(*args), set(re.findall(pattern, compiled.as_text()))


def shard_shape(x):
    return x.addressable_shards[0].data.shape


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "collectives"),
    [(P(), ROWS, set()), (P(None, "d"), BLOCKS, {"all-reduce"}), (P("d"), P(), set())],
)
def test_a_matmul_gathers_no_weights(mesh, normal, format, x_spec, w_spec, collectives):
    x, t, b = normal(4, 128), weights(normal, format), np.zeros(6, np.float32)
    placed = place(x, mesh, x_spec), place(t, mesh, w_spec)
    y, found = run_and_list_collectives(jaxmx.linear, *placed, b)
    assert found == collectives
    assert_dot(y, x, t)


@pytest.mark.parametrize(
    ("spec", "half", "format"),
    [(ROWS, (128, 3), "mxfp4"), (BLOCKS, (64, 6), "mxfp4"), (BLOCKS, (64, 6), "nvfp4")],
)
def test_quantize_fold_and_dequantize_stay_sharded(mesh, normal, spec, half, format):
    def f(w):
        t = fold_scale(quantize(w, format, 0), 4)
        return t, dequantize(t), jaxmx.round_bf16(w)

    w = normal(128, 6)
    compiled, collectives = run_and_list_collectives(f, place(w, mesh, spec))
    assert collectives <= {"all-reduce"}
    for t, values, rounded in (compiled, f(place(w, mesh, spec))):
        assert shard_shape(t.codes) == (half[1], half[0] // 2)
        assert shard_shape(values) == shard_shape(rounded) == half
        expected = 4 * reference.fake_quantize(w, format, axis=0)
        np.testing.assert_array_equal(reference.values(t), expected)
        reference.assert_ulps(values, expected, 2)


def test_stochastic_rounding_does_not_depend_on_the_sharding(mesh, normal):
    f, w = jax.jit(lambda w: quantize(w, "mxfp4", 0, key=jax.random.key(0))), normal(128, 6)
    for spec in (ROWS, BLOCKS):
        np.testing.assert_array_equal(f(place(w, mesh, spec)).codes, f(w).codes)


@pytest.mark.parametrize(
    ("x_spec", "w_spec"), [(P(), ROWS), (P(None, "d"), BLOCKS), (P("d"), P()), (P("d"), ROWS)]
)
def test_gradients(mesh, normal, x_spec, w_spec):
    def f(x, w, t, g):
        def pull_back(f, *args):
            return jax.grad(lambda args: (f(*args) * g).sum())(args)

        return *pull_back(jaxmx.matmul, x, w), *pull_back(lambda x: x @ t, x)

    x, w, t, g = normal(4, 128), normal(128, 6), weights(normal), normal(4, 6)
    placed = place(x, mesh, x_spec), place(w, mesh, w_spec), place(t, mesh, w_spec)
    (dx, dw, packed), collectives = run_and_list_collectives(f, *placed, g)
    assert collectives <= {"all-reduce"} or (x_spec, w_spec) == (P("d"), ROWS)
    assert_dot(dx, g, w.T)
    assert_dot(dw, x.T, g)
    assert_dot(packed, g, t.T)


def test_vmap_over_a_sharded_axis(mesh, normal):
    x, w, t = normal(2, 128), normal(2, 128, 6), weights(normal)
    f = jax.vmap(lambda x, w: (x @ fold_scale(quantize(w, "mxfp4", 0), 2), x @ t))
    (own, shared), collectives = run_and_list_collectives(f, *place((x, w), mesh, P("d")))
    assert not collectives
    expected = 2 * reference.fake_quantize(w, "mxfp4", axis=1)
    assert_dot(own, x, expected, (((1,), (1,)), ((0,), (0,))))
    assert_dot(shared, x, t)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_and_gradients_through_it(mesh, normal, check_vma):
    x, w, t, g = normal(4, 128), normal(128, 6), weights(normal), normal(4, 6)

    def mapped(f, x_spec, w_spec, out_spec):
        specs = {"in_specs": (x_spec, w_spec), "out_specs": out_spec}
        return jax.shard_map(f, mesh=mesh, check_vma=check_vma, **specs)

    def partial_sums(x, t):
        return jax.lax.psum(x @ fold_scale(fold_scale(t, 4), 0.25), "d")

    cases = [
        (jaxmx.matmul, P(), ROWS, P(None, "d")),
        (partial_sums, P(None, "d"), BLOCKS, P()),
        (jaxmx.matmul, P("d"), P(), P("d")),
    ]
    for body, x_spec, w_spec, out_spec in cases:
        f = jaxmx.canonicalize(mapped(body, x_spec, t.partition_spec(w_spec), out_spec))

        def both(x, t, f=f):
            return f(x, t), jax.grad(lambda x: (f(x, t) * g).sum())(x)

        placed = place(x, mesh, x_spec), place(t, mesh, w_spec)
        (y, dx), collectives = run_and_list_collectives(both, *placed)
        assert collectives <= {"all-reduce"}
        assert_dot(y, x, t)
        assert_dot(dx, g, t.T)

    data_parallel = mapped(jaxmx.matmul, P("d"), P(), P("d"))
    gradient = jax.jit(jax.grad(lambda w, x: (data_parallel(x, w) * g).sum()))
    assert_dot(gradient(w, place(x, mesh, P("d"))), x.T, g)


def test_quantizing_inside_shard_map(mesh, normal):
    def f(w, alphas):
        t = fold_scale(quantize(w, "mxfp4", 0), alphas[0])
        return t, dequantize(t), jaxmx.fake_quantize(w, "mxint8", 0)

    w, alphas = normal(128, 6), np.float32([3, -0.5])
    specs = (weights(normal).partition_spec(ROWS), ROWS, ROWS)
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(ROWS, P("d")), out_specs=specs)
    t, values, fake = jax.jit(mapped)(place(w, mesh, ROWS), place(alphas, mesh, P("d")))
    expected = reference.fake_quantize(w, "mxfp4", axis=0) * np.repeat(alphas, 3)
    np.testing.assert_array_equal(reference.values(t), expected)
    np.testing.assert_array_equal(values, expected)
    reference.assert_same_bits(fake, reference.fake_quantize(w, "mxint8", axis=0))


def test_each_shard_may_round_shared_weights_with_its_own_key(mesh, normal):
    def loss(w, keys):
        return jax.lax.psum(jaxmx.fake_quantize(w, "mxfp4", key=keys[0]).sum(), "d")

    mapped = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    keys = place(np.uint32([[0, 1], [0, 2]]), mesh, P("d"))
    np.testing.assert_array_equal(jax.jit(jax.grad(mapped))(normal(32), keys), np.full(32, 2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_need_no_mesh_in_context(normal, kind):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    x, w = normal(4, 128), normal(128, 6)

    def f(w):
        t = fold_scale(quantize(w, "mxfp4", 0), 2)
        return t, jaxmx.linear(x, t, np.zeros(6)), jaxmx.linear_error_bound(x, t)

    expected = 2 * reference.fake_quantize(w, "mxfp4", axis=0)
    for spec in (ROWS, BLOCKS):
        for t, y, bound in (g(place(w, mesh, spec)) for g in (f, jax.jit(f))):
            np.testing.assert_array_equal(reference.values(t), expected)
            assert_dot(y, x, t)
            reference.assert_within(y, x @ expected, np.asarray(bound))


@pytest.mark.parametrize("kinds", [(AxisType.Explicit, AxisType.Auto), (AxisType.Explicit,) * 2])
def test_a_mesh_of_two_axes(normal, kinds):
    mesh = jax.make_mesh((2, 1), ("d", "e"), axis_types=kinds)
    x, t = normal(4, 128), weights(normal)
    with jax.set_mesh(mesh):
        placed = place(x, mesh, P(("d", "e"))), place(t, mesh, ROWS)
        assert_dot(jax.jit(jaxmx.matmul)(*placed), x, t)
        partly_manual = jax.shard_map(
            jaxmx.matmul, in_specs=P(), out_specs=P(), axis_names={"e"}, mesh=mesh
        )
        y, collectives = run_and_list_collectives(partly_manual, x, placed[1])
    assert not collectives
    assert_dot(y, x, t)


def test_partition_spec(normal):
    t = quantize(normal(2, 64, 3), "mxfp4", 1)
    specs = t.partition_spec(P("e", "k"))
    assert jax.tree.structure(specs) == jax.tree.structure(t)
    assert jax.tree.leaves(specs) == [P("e", None, "k"), P("e", None, "k"), P("e", None)]
    with pytest.raises(ValueError, match="more entries"):
        t.partition_spec(P(None, None, None, "k"))
    with pytest.raises(ValueError, match="length 40, ends in a partial block"):
        quantize(normal(40), "mxfp4").partition_spec(P("k"))


def test_shards_that_would_split_a_block_are_refused(mesh, normal):
    with pytest.raises(ValueError, match="evenly divide"):
        place(quantize(normal(96, 2), "mxfp4", 0), mesh, BLOCKS)
