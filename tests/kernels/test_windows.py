"""The CPU's convolutions and pools, against float64."""

import jax
import numpy as np
import pytest

from jaxmx.kernels import problems
from jaxmx.kernels.problems import Axis
from jaxmx.kernels.stored_calls import from_call, to_call
from jaxmx.lowering import windows
from tests.kernels.windows import Convolution, Pool, check, random_convolution, random_pool

LAST, FIRST = "N01C 01IO N01C", "NC01 OI01 NC01"
SAME, HALVING = Axis(7, 3, 1, 1, 1), Axis(41, 3, 2, 1, 1)


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setattr(windows, "LEAST_PRODUCTS", 0)


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3", "aarch64-vectors"], indirect=True)
def test_each_kind_of_cpu(cpu):
    cases = [
        Convolution("mxfp4", "mxint8", LAST, (SAME, Axis(6, 2)), 64, 16),
        Convolution("mxfp4", None, "N0C 0IO N0C", (Axis(6, 3, 1, 1, 1),), 32, 7),
        Pool("max", (Axis(2), HALVING)),
    ]
    check(np.random.default_rng(0), cases)


def test_under_jax_jit():
    """Each has more weights than a panel holds, and the first has several blocks of pixels."""
    cases = [
        Convolution("mxfp4", "mxint8", FIRST, (HALVING, HALVING), 130, 40, 1, 2, is_finished=True),
        Convolution("nvfp4", None, "NC0 OI0 N0C", (Axis(12, 4, 1, 0, 2, 2, 3),), 300, 64, groups=2),
    ]
    check(np.random.default_rng(1), cases, jax.jit)


def test_dense_convolutions():
    cases = [
        Convolution("f32", None, FIRST, (Axis(20, 7, 2, 3, 3),) * 2, 3, 70),
        Convolution("f32", None, LAST, (SAME, Axis(5, 3, 1, 2, -1, 1, 2)), 1, 1, groups=70),
        Convolution("f32", None, LAST, (Axis(5, 1, 2),) * 2, 150, 64, is_finished=True),
        Convolution(
            "f32", None, LAST, (Axis(5, 3, 1, 1, 1, 1, 2), SAME), 8, 3, 2, is_finished=True
        ),
    ]
    check(np.random.default_rng(2), cases)


def test_random_shapes():
    rng = np.random.default_rng(3)
    cases = [random_convolution(rng) for _ in range(2)] + [random_pool(rng) for _ in range(8)]
    whole = Pool("add", (Axis(5), Axis(7, 7, 7), Axis(11, 11)))
    check(rng, [*cases, whole, Pool("max", (Axis(3, 2), Axis(50, 20, 17, 25, 3)))])


def test_one_stored_call_serves_every_size():
    def each_problem(batch, length, window, inputs, outputs):
        axes = (Axis(length, window, 2, 9, -1, 3, 2), Axis(window, 1))
        for weights, first in np.ndindex(2, 2):
            kinds = ("f32", "f32", "") if weights else ("nvfp4", "mxint8", "rceil")
            layout = bool(first), bool(first)
            yield problems.Convolution(batch, axes, 3, inputs, outputs, *kinds, *layout)
        yield problems.Pool("max", (Axis(batch), Axis(length, 3, 2, 9, -1, 2)))

    calls = list(map(to_call, each_problem(1, 1, 1, 1, 1)))
    for sizes in np.random.default_rng(0).integers(1, 99, (20, 5)).tolist():
        for call, problem in zip(calls, each_problem(*sizes), strict=True):
            shapes = ([x.shape for x in xs] for xs in (problem.operands.values(), problem.results))
            assert from_call(*call, *shapes) == problem
