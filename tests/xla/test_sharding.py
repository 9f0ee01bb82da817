"""Each device runs the kernel on its own share."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmx
from tests import reference
from tests.xla.programs import assert_product, kernels_in, rounded, weights

K, N = 512, 160


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(request.param,))
    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def layer():
    rng = np.random.default_rng(0)
    return rng.standard_normal((2, K), np.float32), *weights(rng, K, N)


def place(x, mesh, spec):
    specs = x.partition_spec(spec) if isinstance(x, jaxmx.MXTensor) else spec
    return jax.device_put(x, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def run(f, *args):
    compiled = jax.jit(f).lower(*args).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    sizes = [name.rpartition("_")[2] for name in kernels_in(compiled)]
    return compiled(*args), sorted(sizes), re.findall(pattern, compiled.as_text())


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "share", "sums"),
    [
        (P("d"), P(), (1, N, K), 0),
        (P(), P(None, "d"), (2, N // 2, K), 1),
        (P(None, "d"), P("d"), (2, N, K // 2), 1),
    ],
    ids=["data", "columns", "blocks"],
)
def test_forward_and_backward(mesh, layer, x_spec, w_spec, share, sums):
    def both_ways(x, w):
        y, pull_back = jax.vjp(lambda x: x @ w, x)
        return y, pull_back(y)[0]

    x, w, values = layer
    (y, gradient), sizes, collectives = run(
        both_ways, place(x, mesh, x_spec), place(w, mesh, w_spec)
    )
    m, n, k = share
    assert sizes == sorted([f"1x{m}x{n}x{k}", f"1x{m}x{k}x{n}"])
    assert collectives == ["all-reduce"] * sums
    assert_product(y, rounded(x), values)
    assert_product(gradient, rounded(y), rounded(values).T)


def test_in_shard_map(mesh, layer):
    x, w, values = layer
    specs = P(None, "d"), w.partition_spec(P("d"))
    product = jax.shard_map(lambda x, w: jax.lax.psum(x @ w, "d"), in_specs=specs, out_specs=P())
    y, sizes, _ = run(product, place(x, mesh, specs[0]), place(w, mesh, P("d")))
    assert sizes == [f"1x2x{N}x{K // 2}"]
    assert_product(y, rounded(x), values)


@pytest.mark.parametrize(("spec", "share"), [(P("d"), f"80x{K}"), (P(None, "d"), "160x256")])
def test_quantize_and_dequantize(mesh, spec, share):
    x = np.random.default_rng(0).standard_normal((N, K), np.float32)
    y, sizes, collectives = run(lambda x: jaxmx.fake_quantize(x, "mxfp4"), place(x, mesh, spec))
    assert (sizes, collectives) == ([share] * 2, [])
    np.testing.assert_array_equal(y, reference.fake_quantize(x, "mxfp4"))


@pytest.mark.parametrize("length", [K - 32, K - 2], ids=["odd blocks", "padding"])
def test_a_sum_that_does_not_split_between_blocks(length):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
    rng = np.random.default_rng(0)
    x, (w, values) = rng.standard_normal((2, length), np.float32), weights(rng, length, N)
    y, sizes, _ = run(jaxmx.matmul, place(x, mesh, P(None, "d")), w)
    assert sizes == [f"1x2x{N}x{length}"]
    assert_product(y, rounded(x), values)


def test_random_shardings_on_four_devices():
    command = [sys.executable, "-m", "tests.xla.sharded_cases", "0", "16"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
