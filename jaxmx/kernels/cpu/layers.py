"""Matmuls that share an input, with the formulas before and after them."""

from collections.abc import Sequence

from jaxmx.formats import FORMATS
from jaxmx.kernels.cpu import rows, strategies
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.merging import merge_launches
from jaxmx.kernels.cpu.results import Finish
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Matmul, Operand, Tensor
from jaxmx.kernels.problems.layers import Layer


def solve(schedule: Schedule, problem: Layer, isa: InstructionSet) -> list[Array]:
    arrays = list(schedule.operands.values())[: len(problem.arrays)]
    side, a = _input(schedule, problem, isa, arrays)
    results: list[Array] = []
    for number, (weights, formula, result) in enumerate(problem.products):
        matmul = Matmul(1, problem.m, result.shape[1], problem.k, side, weights)
        finish = Finish(formula, arrays + results, result)
        b = schedule.matrix(f"weights{number}")
        results.append(strategies.multiply(schedule, matmul, isa, a, b, finish))
    merge_launches(schedule, results)
    return results


def _input(
    schedule: Schedule, problem: Layer, isa: InstructionSet, arrays: Sequence[Array]
) -> tuple[Operand, Parts[Array]]:
    source, shape = problem.source, (problem.m, problem.k)
    if problem.rounding:
        kind, rule = problem.rounding
        return Operand(kind), rows.quantize(
            schedule, isa, source, arrays, shape, FORMATS[kind], rule
        )
    view = source[-1].view
    if view and view.is_in_order and arrays[view.array].tensor.element in ("f32", "bf16"):
        values = arrays[view.array]
    else:
        values = rows.write(schedule, isa, source, arrays, Tensor(shape, "f32"))
    return Operand(values.tensor.element), Parts(values)
