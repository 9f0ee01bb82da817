"""Kernels for sm_80, sm_86 and sm_89."""

from jaxmx.kernels.cuda import blocks
from jaxmx.kernels.cuda.matmul import matmul
from jaxmx.kernels.launch import Launcher
from jaxmx.kernels.problems import Matmul, Problem, Quantize
from jaxmx.targets import Target


def generate(problem: Problem, target: Target) -> str:
    """The MLIR for `problem`. It is the same for every CUDA target, since it asks only sm_80."""
    launcher = Launcher(problem)
    if isinstance(problem, Matmul):
        results = [matmul(launcher, problem)]
    elif isinstance(problem, Quantize):
        results = blocks.quantize(launcher, problem)
    else:
        results = [blocks.dequantize(launcher, problem, *launcher.operands)]
    return launcher.finish(results)
