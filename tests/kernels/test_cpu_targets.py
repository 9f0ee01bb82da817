"""Kernels compile for CPUs that this machine is not, and convert blocks on those that it can be."""

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx import targets
from jaxmx.errors import DeviceError
from jaxmx.kernels.cpu import generate
from jaxmx.kernels.problems import Matmul, Operand
from tests.kernels.operands import random_operand
from tests.reference import FORMATS, SPECS

ELF_MACHINES = {"x86-64": 62, "aarch64": 183}
EVERYTHING = targets.CPU_LEVELS["x86-64-v4"] | {"avx512bf16", "avx512vnni", "avx512vbmi"}


def layers(x, w4, w8):
    h = jaxmx.quantize(x @ w4, "mxint8") @ w4
    return (jaxmx.matmul(h[:1], jaxmx.dequantize(w8)) @ w8) @ w4


@pytest.mark.parametrize("level", ["aarch64", "x86-64", "x86-64-v4", "host"])
def test_compiles_for_any_cpu(level, monkeypatch):
    monkeypatch.setenv("JAXMX_CPU", level)
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86-64")
    monkeypatch.setattr(targets, "host_features", lambda: EVERYTHING)
    weights = [jaxmx.quantize(np.ones((32, 32)), name, axis=0) for name in ("mxfp4", "mxfp8_e4m3")]
    x = jax.ShapeDtypeStruct((5, 32), np.float32)
    vmfb = jaxmx.jit(layers, target="cpu").lower(x, *weights).compile().vmfb
    machine = vmfb[vmfb.index(b"\x7fELF") + 18]
    assert machine == ELF_MACHINES["aarch64" if level == "aarch64" else "x86-64"]


@pytest.mark.parametrize(
    ("is_intel", "rows", "expected"), [(False, 16, True), (True, 16, False), (True, 1, True)]
)
def test_bf16_dot_products_are_left_out_where_they_are_slow(is_intel, rows, expected, monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86-64")
    monkeypatch.setattr(targets, "host_features", lambda: EVERYTHING)
    monkeypatch.setattr(targets, "host_is_intel", lambda: is_intel)
    problem = Matmul(1, rows, 64, 256, Operand("f32"), Operand("mxfp4"))
    launches = generate(problem, targets.cpu_target("host")).steps
    assert any("vdpbf16ps" in launch.body for launch in launches) == expected


def test_code_for_a_better_cpu_is_refused_not_run(monkeypatch):
    monkeypatch.setenv("JAXMX_CPU", "x86-64-v3")
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86-64")
    monkeypatch.setattr(targets, "host_features", lambda: targets.CPU_LEVELS["x86-64-v2"])
    with pytest.raises(DeviceError, match="avx2"):
        jaxmx.jit(lambda x: x + 1, target="cpu")(np.ones(3))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3", "x86-64"], indirect=True)
def test_blocks_survive_a_round_trip(cpu):
    """Decoded values are on the grid, so quantizing them without clipping changes nothing."""
    rng = np.random.default_rng(0)
    formats = [name for name in FORMATS if SPECS[name].block == 32 and name != "mxint8"]
    packed = [random_operand(rng, name, 2, 150, 75) for name in formats]

    def convert(tensors):
        unit = np.full((2, 150), np.float32(1).view(np.uint32))
        plain = [jaxmx.MXTensor(t.codes, t.scales, unit, t.format, -1, t.padding) for t in tensors]
        again = [jaxmx.quantize(jaxmx.dequantize(t), t.format, scale="rceil") for t in plain]
        return list(map(jaxmx.dequantize, again))

    for operand, values in zip(packed, jaxmx.jit(convert)([p.stored for p in packed]), strict=True):
        factor = np.asarray(operand.stored.factor, np.float64)[..., None]
        np.testing.assert_array_equal(values, (operand.values / factor).astype(np.float32))
