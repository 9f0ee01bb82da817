"""CPU kernels."""

from jaxmx.kernels.cpu import conversions, strategies
from jaxmx.kernels.cpu.isa import instruction_set
from jaxmx.kernels.launch import Schedule
from jaxmx.kernels.problems import Matmul, Problem, Quantize
from jaxmx.targets import Target


def generate(problem: Problem, target: Target) -> Schedule:
    schedule = Schedule(problem.name, problem.operands)
    if isinstance(problem, Matmul):
        schedule.results = [strategies.multiply(schedule, problem, instruction_set(target))]
    elif isinstance(problem, Quantize):
        schedule.results = conversions.quantize(schedule, problem)
    else:
        schedule.results = conversions.dequantize(schedule, problem)
    return schedule
