"""Kernels for sm_80, sm_86 and sm_89."""

from jaxmx.kernels.cuda import blocks
from jaxmx.kernels.cuda.matmul import matmul
from jaxmx.kernels.launch import Schedule
from jaxmx.kernels.problems import Dequantize, Matmul, Problem, Quantize
from jaxmx.targets import Target


def generate(problem: Problem, target: Target) -> Schedule:
    """The same for every CUDA target, since it asks only for sm_80."""
    schedule = Schedule(problem.name, problem.operands)
    if isinstance(problem, Matmul):
        schedule.results = [matmul(schedule, problem)]
    elif isinstance(problem, Quantize):
        schedule.results = blocks.quantize(schedule, problem)
    else:
        assert isinstance(problem, Dequantize)
        schedule.results = [blocks.dequantize(schedule, problem, *schedule.matrix("x"))]
    return schedule
