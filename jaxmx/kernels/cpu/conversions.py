"""Quantize and dequantize: one pass over the blocks, with the shared codec."""

from collections.abc import Iterator

from jaxmx import codec
from jaxmx.kernels import blocks
from jaxmx.kernels.builder import Value, first_lanes, loop
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, launch, prefetch
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems import Dequantize, Quantize

PREFETCH_VALUES = 1024


def quantize(schedule: Schedule, problem: Quantize, isa: InstructionSet) -> list[Array]:
    format = problem.format
    with launch(schedule, "blocks") as kernel:
        x = kernel.read(schedule.operands["x"])
        tensor_scales = kernel.read(schedule.operands["tensor_scales"])
        noise = kernel.read(schedule.operands["noise"]) if problem.stochastic else None
        codes, scales = map(kernel.output, problem.results)
        for row, number, start, mask in _each_block(kernel, problem):
            for line in range(0, format.block, operands.line_elements(x)):
                prefetch(x, start + (PREFETCH_VALUES + line))
            elements, scale = codec.quantize_block(
                blocks.OPS,
                format,
                problem.rule,
                x.load(start, format.block, mask).view("i32"),
                tensor_scales.load(row).view("i32"),
                noise.load(start, format.block, mask) if noise else None,
            )
            scales.store(scale.to("i8"), number)
            position = number * format.block_bytes
            for plane in blocks.pack(elements, format):
                codes.store(plane, position)
                position += len(plane)
    return kernel.results


def dequantize(schedule: Schedule, problem: Dequantize, isa: InstructionSet) -> list[Array]:
    format = problem.format
    with launch(schedule, "blocks") as kernel:
        x = kernel.read_matrix(schedule.matrix("x"))
        y = kernel.output(*problem.results)
        for row, number, start, mask in _each_block(kernel, problem):
            values = codec.dequantize_block(
                blocks.OPS,
                format,
                blocks.load_elements(x.values, number * format.block_bytes, format),
                x.scales.load(number).to("i32", unsigned=True),
                x.factors.load(row),
            )
            y.store(values, start, mask)
    return kernel.results


def _each_block(
    kernel: Kernel, problem: Quantize | Dequantize
) -> Iterator[tuple[Value, Value, Value, Value | None]]:
    """Each block's row and number, where its dense values start, and which of them exist."""
    format, length = problem.format, problem.length
    for row in loop(*kernel.spread(0, problem.rows, operands.LEAST_ELEMENTS // length)):
        for block, present in operands.steps(length, format.block):
            mask = None if present == format.block else first_lanes(present, format.block)
            number = row * format.blocks(length) + block
            yield row, number, row * length + block * format.block, mask
