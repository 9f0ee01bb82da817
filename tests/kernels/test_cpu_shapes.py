"""The CPU's matmul kernels at ragged shapes, against float64."""

import numpy as np
import pytest

from tests.kernels.operands import check_products
from tests.reference import FORMATS

DENSE = ["f32", "bf16", "f32T", "bf16T"]


def test_each_kernel_at_each_vector_width(cpu):
    streamed = [("f32", b, 2, 2, 37, 140) for b in [*FORMATS, "bf16", "f32T"]]
    panelled = [("f32", b, 2, 35, 70, 620) for b in ("nvfp4", "mxfp8_e4m3", "bf16T")]
    broadcast = [("f32", "nvfp4", 2, 7, 70, 140), ("mxfp4", "mxfp6_e3m2", 2, 27, 70, 140)]
    others = [
        ("f32T", "f32", 1, 13, 19, 45),
        ("f32", "mxfp4", 1, 27, 11, 130),
        ("mxint8", "mxfp4", 2, 3, 37, 170),
        ("mxint8", "mxfp4", 2, 7, 70, 1700),
    ]
    check_products(np.random.default_rng(0), streamed + panelled + broadcast + others)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("f32", "mxfp4", 1, 1, 1, 1), ("f32T", "bf16T", 1, 5, 5, 1)], id="tiny"),
        pytest.param([("bf16", "nvfp4", 2, 4, 9, 5000)], id="too long for the stack"),
        pytest.param([("f32", "f32", 1, 1, 9, 8192)], id="just fills the stack"),
        pytest.param([("mxfp4", "f32", 2, 50, n, 70) for n in (1, 9)], id="packed on the left"),
        pytest.param([("mxfp4", "mxint8", 1, 50, n, 70) for n in (1, 9)], id="integers swapped"),
        pytest.param([("bf16", "f32", 1, 1100, 6, 1000)], id="large on the left"),
        pytest.param(
            [("f32", "nvfp4", 2, 131, 10, 300), ("bf16", "bf16T", 1, 50, 7, 200)]
            + [("f32", "mxfp8_e4m3", 1, 30, n, 800) for n in (2, 12)],
            id="few columns",
        ),
        pytest.param([("f32", "mxfp4", 1, 1030, 530, 32)], id="blocks of rows"),
        pytest.param([("f32", "f32", 2, 1030, 530, 8)], id="blocks of rows in a batch"),
        pytest.param(
            [("f32", b, 70_000, m, 5, 3) for b in ("f32", "f32T") for m in (2, 5)],
            id="a batch past 16 bits",
        ),
        pytest.param([("f32", "bf16T", 1, 4, 4500, 9)], id="lines longer than the stack"),
        pytest.param([("f32", "bf16", 1, m, 67, 40) for m in (9, 16, 21)], id="each tile"),
        pytest.param([("bf16", "f32", 2, 32, 2003, 20)], id="more sums than the stack holds"),
        pytest.param([("mxint8", "mxint8", 2, m, 1111, 100) for m in (1, 14)], id="workgroups"),
        pytest.param(
            [("mxint8", "mxfp4", 2, m, 70, k) for m, k in ((12, 90), (16, 190), (29, 250))],
            id="steps of one, two and four blocks",
        ),
    ],
)
def test_the_edges_of_each_strategy(cases):
    check_products(np.random.default_rng(1), cases)


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3"], indirect=True)
def test_a_streamed_row_of_integers_may_end_anywhere_in_a_step(cpu):
    rng = np.random.default_rng(len(cpu))
    lengths = [32 * blocks - rng.integers(32) for blocks in (7, 11, 16, 18, 45)]
    check_products(rng, [("mxint8", "mxfp4", 2, 1 + k % 2, 3, k) for k in lengths])


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3"], indirect=True)
def test_random_problems(cpu):
    rng = np.random.default_rng(len(cpu))
    kinds = [*FORMATS, *DENSE, *DENSE]
    sizes = np.exp2(rng.uniform(0, [1.9, 6, 8, 10], (14, 4))).astype(int).tolist()
    check_products(rng, [(*map(str, rng.choice(kinds, 2)), *shape) for shape in sizes])
