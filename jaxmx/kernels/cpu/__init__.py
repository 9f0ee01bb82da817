"""CPU kernels: which one serves a problem."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxmx.kernels import blocks
from jaxmx.kernels.builder import loop
from jaxmx.kernels.cpu import (
    broadcasting,
    floats,
    integers,
    lifted,
    lines,
    operands,
    panel,
    streaming,
)
from jaxmx.kernels.cpu.arithmetic import StreamingArithmetic
from jaxmx.kernels.cpu.kernel import dispatch, prefetch
from jaxmx.kernels.cpu.machine import Machine
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Dequantize, Matmul, Operand, Problem, Quantize
from jaxmx.targets import Target

PREFETCH_VALUES = 1024
# Up to here even slow bf16 dot products win, since they spare widening each weight.
MOST_DECODE_BOUND_ROWS = 1


def generate(problem: Problem, target: Target) -> str:
    """The MLIR of `func.func @<problem.name>` and the executables that it dispatches."""
    launcher = Launcher(problem)
    if not isinstance(problem, Matmul):
        return launcher.finish(_convert_blocks(launcher, problem))
    if target.slow_bf16_dots and min(problem.m, problem.n) > MOST_DECODE_BOUND_ROWS:
        target = dataclasses.replace(target, features=target.features - {"avx512bf16"})
    count = 3 if problem.a.format else 1
    a, b = launcher.operands[:count], launcher.operands[count:]
    return launcher.finish([_multiply(launcher, problem, Machine.of(target), a, b)])


def _convert_blocks(launcher: Launcher, problem: Quantize | Dequantize) -> list[Named]:
    convert = blocks.quantize_block if isinstance(problem, Quantize) else blocks.dequantize_block
    size = problem.format.block
    with dispatch(launcher, "blocks", launcher.operands, problem.results) as kernel:
        emit = functools.partial(convert, problem, [*kernel.inputs, *kernel.outputs])  # type: ignore[arg-type]
        least = operands.LEAST_ELEMENTS // problem.length
        for row in loop(*kernel.spread(0, problem.rows, least)):
            for block, length in operands.steps(problem.length, size):
                if isinstance(problem, Quantize):
                    for line in range(0, size, operands.line_elements(kernel.inputs[0])):
                        ahead = row * problem.length + block * size + (PREFETCH_VALUES + line)
                        prefetch(kernel.inputs[0], ahead)
                emit(row, block, whole=length == size)
    return kernel.results


def _multiply(
    launcher: Launcher, problem: Matmul, machine: Machine, a: Sequence[Named], b: Sequence[Named]
) -> Named:
    if _is_better_swapped(problem, machine):
        return launcher.swap_last_axes(_multiply(launcher, _swapped(problem), machine, b, a))
    is_integer = integers.applies(problem, machine)
    if problem.m > streaming.MOST_ROWS:
        suits = not is_integer or integers.suits_broadcasting(problem, machine)
        if suits and broadcasting.applies(problem, machine):
            tiles = integers.BroadcastIntegers if is_integer else floats.BroadcastFloats
            return broadcasting.multiply(launcher, problem, machine, tiles(problem, machine), a, b)
        panel_arithmetic = integers.PanelIntegers if is_integer else floats.PanelFloats
        return panel.multiply(launcher, problem, machine, panel_arithmetic(problem, machine), a, b)
    if problem.b.transposed:
        return lines.multiply(launcher, problem, machine, a, b)
    if problem.a.transposed:
        problem = dataclasses.replace(problem, a=Operand(problem.a.kind))
        a = [launcher.swap_last_axes(a[0])]
    arithmetic: StreamingArithmetic
    if is_integer:
        arithmetic = integers.StreamingIntegers(problem, machine)
    else:
        arithmetic = lifted.arithmetic(problem, machine) or floats.StreamingFloats(problem, machine)
    return streaming.multiply(launcher, problem, machine, arithmetic, a, b)


def _swapped(problem: Matmul) -> Matmul:
    return dataclasses.replace(problem, m=problem.n, n=problem.m, a=problem.b, b=problem.a)


def _is_better_swapped(problem: Matmul, machine: Machine) -> bool:
    """Kernels copy `a` and stream `b`, so `a` should not be a large matrix beside a small one."""
    if bool(problem.a.format) != bool(problem.b.format):
        return False
    fits, fits_swapped = (integers.applies(p, machine) for p in (problem, _swapped(problem)))
    if fits != fits_swapped:
        return fits_swapped
    is_large = problem.m * problem.k >= 1 << 20 and problem.k >= 2 * problem.n
    return problem.m > problem.n and (problem.n <= streaming.MOST_ROWS or is_large)
