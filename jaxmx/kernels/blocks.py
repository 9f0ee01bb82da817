"""Quantizing and dequantizing one block inside a kernel, on any target, with the shared codec."""

import functools
import operator
from collections.abc import Sequence

from jaxmx import codec
from jaxmx.formats import Format
from jaxmx.kernels import builder
from jaxmx.kernels.builder import Buffer, Value, concatenate, first_lanes
from jaxmx.kernels.problems import Dequantize, Quantize
from jaxmx.packing import planes


class KernelOps:
    """The codec's operations, where a block is a vector and a per-block value is a scalar."""

    where = staticmethod(builder.where)
    minimum = staticmethod(builder.minimum)
    maximum = staticmethod(builder.maximum)

    def quotient(self, a: Value, b: Value) -> Value:
        return a // b

    def to_bits(self, value: Value) -> Value:
        return value.view("i32")

    def from_bits(self, bits: Value) -> Value:
        return bits.view("f32")

    def to_float(self, integer: Value) -> Value:
        return integer.to("f32")

    def to_int(self, value: Value) -> Value:
        return value.to("i32")

    def block_max(self, value: Value) -> Value:
        return value.reduce("max")

    def block_sum(self, value: Value) -> Value:
        return value.reduce("add")


OPS = KernelOps()


def pack(elements: Value, format: Format) -> list[Value]:
    """A block's i32 codes as the bytes of each of its planes."""
    packed, low_bit = [], 0
    for width in planes(format):
        fields = ((elements >> low_bit) & ((1 << width) - 1)).split(format.block * width // 8)
        shifted = (field << (position * width) for position, field in enumerate(fields))
        packed.append(functools.reduce(operator.or_, shifted).to("i8"))
        low_bit += width
    return packed


def load_elements(codes: Buffer, start: Value, format: Format, element: str = "i32") -> Value:
    """The codes of the block whose first byte is at `start`, one a lane, in order."""
    parts, low_bit = [], 0
    for width in planes(format):
        plane = codes.load(start + low_bit * format.block // 8, format.block * width // 8)
        plane = plane.to(element, unsigned=True)
        fields = [(plane >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
        parts.append(concatenate(fields) << low_bit)
        low_bit += width
    return functools.reduce(operator.or_, parts)


def quantize_block(
    problem: Quantize, buffers: Sequence[Buffer], row: Value, block: Value, *, whole: bool
) -> None:
    """Emit one block's work. `whole` promises that the block has no padding."""
    x, tensor_scales, *noise, codes, scales = buffers
    format = problem.format
    start, mask = _span(problem, row, block, whole)
    elements, scale = codec.quantize_block(
        OPS,
        format,
        problem.rule,
        x.load(start, format.block, mask).view("i32"),
        tensor_scales.load(row).view("i32"),
        noise[0].load(start, format.block, mask) if noise else None,
    )
    number = row * format.blocks(problem.length) + block
    scales.store(scale.to("i8"), number)
    position = number * format.block_bytes
    for plane in pack(elements, format):
        codes.store(plane, position)
        position += len(plane)


def dequantize_block(
    problem: Dequantize, buffers: Sequence[Buffer], row: Value, block: Value, *, whole: bool
) -> None:
    """Emit one block's work. `whole` promises that the block has no padding."""
    codes, scales, factors, y = buffers
    format = problem.format
    number = row * format.blocks(problem.length) + block
    values = codec.dequantize_block(
        OPS,
        format,
        load_elements(codes, number * format.block_bytes, format),
        scales.load(number).to("i32", unsigned=True),
        factors.load(row),
    )
    y.store(values, *_span(problem, row, block, whole))


def _span(
    problem: Quantize | Dequantize, row: Value, block: Value, whole: bool
) -> tuple[Value, Value | None]:
    """Where a block's dense values start, and which of them exist."""
    column = block * problem.format.block
    mask = None if whole else first_lanes(problem.length - column, problem.format.block)
    return row * problem.length + column, mask
