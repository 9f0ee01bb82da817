"""A stored call holds no size, and its types give the problem back."""

import re

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx.errors import CompileError
from jaxmx.kernels.problems import Dequantize, Matmul, Operand, Quantize
from jaxmx.kernels.stored_calls import from_call, to_call
from jaxmx.lowering.iree.compiling import compile_module
from jaxmx.lowering.iree.program import Program
from jaxmx.targets import get_target


def problems(batch, m, n, k):
    yield Quantize(m, k, "nvfp4", "mse", stochastic=True)
    yield Dequantize(m, k, "mxfp6_e2m3")
    for a in (Operand("f32"), Operand("bf16", transposed=True, layers=n)):
        for b in (Operand("f32"), Operand("nvfp4", layers=m), Operand("mxfp6_e3m2", True)):
            yield Matmul(batch, m, n, k, a, b)
    yield Matmul(batch, m, n, 32 * k, Operand("mxint8"), Operand("nvfp4"))


def test_one_call_serves_every_size():
    calls = list(map(to_call, problems(1, 1, 1, 1)))
    for sizes in np.random.default_rng(0).integers(1, 200, (20, 4)).tolist():
        for call, problem in zip(calls, problems(*sizes), strict=True):
            shapes = ([x.shape for x in xs] for xs in (problem.operands.values(), problem.results))
            assert from_call(*call, *shapes) == problem


@pytest.mark.parametrize(("old", "new"), [("1x2x64xf32", "1x3x64xf32"), ("x64xf32", "x96xf32")])
def test_types_that_do_not_fit_each_other_are_refused(old, new):
    """Kernels check no bounds."""
    w = jaxmx.quantize(np.ones((64, 8), np.float32), "mxfp4", axis=0)
    program = Program.from_jaxpr(jax.make_jaxpr(jaxmx.matmul)(np.ones((2, 64), np.float32), w))
    call = re.search(r"stablehlo.custom_call.*", program.lower(kernels=True).as_text())[0]
    operands, result = re.search(r": \((.*)\) -> (tensor<\w+>)", call.replace(old, new)).groups()
    arguments = ", ".join(f"%a{i}: {kind}" for i, kind in enumerate(operands.split(", ")))
    call = re.sub(r"\(%.*?\)", "(%a0, %a1, %a2, %a3)", call.replace(old, new), count=1)
    text = f"func.func @main({arguments}) -> {result} {{\n%y = {call}\nreturn %y : {result}\n}}"
    with pytest.raises(CompileError, match=r"jaxmx.matmul .* cannot take"):
        compile_module(text, get_target("cpu"))
