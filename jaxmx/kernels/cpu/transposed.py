"""Operands that are stored transposed, as k lines that each hold one element of every row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmx import codec
from jaxmx.kernels import blocks
from jaxmx.kernels.builder import Buffer, Value, concatenate, when, where
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.decoders import GROUP, WideningDecoder, as_bf16_values
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, prefetch
from jaxmx.kernels.cpu.shuffles import zero_padded
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Operand

# Shorter pieces of a line than this defeat the hardware's prefetching.
LEAST_PIECE = 2048
# Any element times a power of two up to this far from 1 stays a normal f32.
SAFE_EXPONENT = 90


class Lines:
    """Reads pieces of lines of `rows` elements, as f32 values that bf16 holds.

    Lines are counted across the batch. A piece of a packed line starts at a multiple of GROUP.
    """

    def __init__(
        self, kernel: Kernel, isa: InstructionSet, operand: Operand, parts: Parts[Buffer], rows: int
    ) -> None:
        self._isa, self._operand, self._parts, self._rows = isa, operand, parts, rows
        if operand.format:
            self._decoder = WideningDecoder(kernel, isa, operand, parts, rows)

    def read(self, line: Value, first: Value, present: int, width: int) -> Value:
        """`width` elements from element `first`, of which `present` exist. The rest are zero."""
        if self._operand.format is None:
            stored = self._parts.values.load(line * self._rows + first, present)
            return as_bf16_values(zero_padded(stored, width))
        dequantize = self._by_widening if self._isa.widens_f16 else self._by_codec
        groups = [
            dequantize(line, first // GROUP + start // GROUP, min(present - start, GROUP))
            for start in range(0, present, GROUP)
        ]
        return zero_padded(concatenate(list(map(as_bf16_values, groups))), width)

    def prefetch(self, line: Any, first: Value, width: int) -> None:
        sizes = (operands.row_sizes(self._operand, count) for count in (self._rows, width))
        for buffer, line_size, piece_size in zip(self._parts, *sizes, strict=False):
            start = line * line_size + first // width * piece_size
            for offset in range(0, piece_size, operands.line_elements(buffer)):
                prefetch(buffer, start + offset)

    def _by_codec(self, line: Value, group: Value, length: int) -> Value:
        format, (codes, scales, factors) = self._decoder.format, self._parts
        values = [
            codec.dequantize_block(
                blocks.OPS,
                format,
                blocks.load_elements(codes, number * format.block_bytes, format),
                scales.load(number).to("i32", unsigned=True),
                factors.load(line),
            )
            for number in self._decoder.block_numbers(line, group, length)
        ]
        return zero_padded(concatenate(values), GROUP)

    def _by_widening(self, line: Value, group: Value, length: int) -> Value:
        """The codec's bits, with its work on each element cut to two multiplies."""
        format = self._decoder.format
        elements, scales = self._decoder.unscaled(line, group, length)
        in_order = elements.shuffle(np.argsort(WideningDecoder.order(self._operand)))
        fraction, exponent = codec.frexp(blocks.OPS, self._parts.factors.load(line))
        values = []
        for block, scale in zip(in_order.split(format.block), scales, strict=True):
            multiplier, shift = fraction.view("f32"), exponent
            if format.scale == "e4m3":
                multiplier *= self._decoder.multipliers.load(scale)
            else:
                scale = scale.to("i32")
                multiplier = where(scale == codec.E8M0_NAN, np.nan, multiplier)
                shift += scale + (codec.shortfall(format.element) - codec.BIAS)
            # Only the second multiply can leave f32's range, and it is exact until it does.
            safe = codec.clamp(blocks.OPS, shift, -SAFE_EXPONENT, SAFE_EXPONENT)
            rest = codec.clamp(blocks.OPS, shift - safe, 1 - codec.BIAS, codec.BIAS)
            values.append(block * (multiplier * _power_of_two(safe)) * _power_of_two(rest))
        return concatenate(values)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + codec.BIAS) << 23).view("f32")


def with_edge(first: Value, rows: int, width: int, emit: Callable[[int], None]) -> None:
    """Emit `emit(present)` for a whole piece of `width` rows from `first`, and for the last."""
    if rows % width == 0 or rows < width:
        emit(min(rows, width))
        return
    with when(first <= rows - width):
        emit(width)
    with when(first > rows - width):
        emit(rows % width)
