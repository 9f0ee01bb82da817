"""Arm's kernels under qemu-user, and choosing a level on an Arm host."""

import os

import numpy as np
import pytest

from jaxmx import targets
from jaxmx.errors import DeviceError
from tests.kernels.emulator import QEMU, Emulator
from tests.kernels.operands import (
    assert_exact,
    assert_summed,
    every_weight,
    from_codes,
    multiply_all,
    probing_rows,
    random_operand,
)

needs_qemu = pytest.mark.skipif(
    not QEMU and not os.environ.get("CI"), reason="qemu-aarch64, from qemu-user, is not installed"
)


@needs_qemu
@pytest.mark.parametrize(
    ("level", "instruction"), [("aarch64-dotprod", "sdot"), ("aarch64-i8mm", "smmla")]
)
def test_integer_kernels(level, instruction, tmp_path):
    rng = np.random.default_rng(len(level))
    formats = ("mxfp4", "mxint8")
    # With i8mm, few rows take the same kernel as without.
    streamed = [(2, 3, 13, 300)] if instruction == "sdot" else []
    shapes = [*streamed, (2, 2 * rng.integers(3, 8) + 1, rng.integers(16, 40), 2500)]
    ragged = [
        (random_operand(rng, "mxint8", batch, m, k), random_operand(rng, format, batch, n, k))
        for format in formats
        for batch, m, n, k in shapes
    ]
    codes = np.resize(np.int8([127, -128, 1, -1, 64, -77, 3]), (1, 5, 32)).view(np.uint8)
    scales = np.uint8([127, 253, 255, 200, 30]).reshape(1, 5, 1)
    extreme = [
        (from_codes(codes[:, :m], scales[:, :m], "mxint8"), every_weight(format))
        for format in formats
        for m in [1] * len(streamed) + [5]
    ]
    emulator = Emulator(level, tmp_path)
    results = multiply_all(ragged + extreme, emulator.jit)
    for pair in ragged:
        assert_summed(results.pop(0), *pair)
    for a, b in extreme:
        assert_exact(results.pop(0), a, b, (a.stored, b.stored))
    products = [x for name, x in emulator.launches.items() if not name.endswith("prepare")]
    assert all(instruction in launch.body for launch in products)


@needs_qemu
def test_float_kernels_need_no_extension(tmp_path):
    pairs = [(probing_rows(3), every_weight("mxfp4")), (probing_rows(5), every_weight("nvfp4"))]
    results = multiply_all(pairs, Emulator("aarch64", tmp_path).jit)
    for (a, b), result in zip(pairs, results, strict=True):
        assert_exact(result, a, b, b.stored)


@pytest.mark.parametrize(
    ("features", "level", "refused"),
    [
        ({"lse"}, "aarch64", "aarch64-dotprod"),
        ({"lse", "dotprod"}, "aarch64-dotprod", "aarch64-i8mm"),
        ({"dotprod", "i8mm", "sve"}, "aarch64-i8mm", "x86-64"),
    ],
)
def test_an_arm_host_takes_the_best_level_that_it_runs(features, level, refused, monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "aarch64")
    monkeypatch.setattr(targets, "host_features", lambda: frozenset(features))
    assert targets.cpu_target("host") == targets.cpu_target(level)
    for runnable in ("aarch64", level):
        targets.check_runs_here(targets.cpu_target(runnable))
    with pytest.raises(DeviceError):
        targets.check_runs_here(targets.cpu_target(refused))
