"""Multiplying by a block's elements first, and by its scale once, after their sum.

That is cheaper than scaling each element, but an unscaled product may leave f32's range where the
real one does not. So `a` is lifted by a power of two that rules out underflow, and the result is
lowered again. An overflow leaves a sum that is not finite, and such a sum is worked out anew.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxmx import codec
from jaxmx.kernels.builder import (
    Buffer,
    Value,
    concatenate,
    constant,
    fma,
    maximum,
    when,
)
from jaxmx.kernels.cpu.arithmetic.interface import Prepare, ReadRow, StreamingArithmetic
from jaxmx.kernels.cpu.decoders import (
    GROUP,
    WideningDecoder,
    choose_decoder,
    element_values,
    plain_decoder,
    scale_values,
)
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div
from jaxmx.kernels.cpu.shuffles import interleaving, zero_padded
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Matmul

# Makes the smallest scale, 2**-127, a normal number.
SCALE_LIFT = 1


def arithmetic(problem: Matmul, isa: InstructionSet) -> StreamingArithmetic | None:
    """Nothing for formats whose scaled values come from a table, which is cheaper still."""
    format = problem.b.format
    if format is None or format.scale != "e8m0":
        return None
    is_float8 = format.element.bits == 8 and not format.element.is_integer
    if is_float8 and isa.has_wide_byte_tables and isa.has_bf16_dots:
        return LookedUpElements(problem, isa)
    is_widened = choose_decoder(isa, problem.b) is WideningDecoder
    return WidenedElements(problem, isa) if is_widened else None


@contextlib.contextmanager
def when_overflowed(sums: Sequence[Value]) -> Iterator[None]:
    magnitudes = (vector.view("i32") & codec.MAGNITUDE for vector in sums)
    with when(functools.reduce(maximum, magnitudes).reduce("max") >= codec.INFINITY):
        yield


class _Lifted:
    step = record = GROUP
    lift = codec.VALUE_LIFT + SCALE_LIFT

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        assert problem.b.format
        self.problem, self.isa, self.format = problem, isa, problem.b.format

    def _lifted_rows(self, kernel: Kernel, a: Parts[Buffer]) -> Callable[..., Value]:
        decode = plain_decoder(kernel, self.isa, self.problem.a, a, self.problem.k)

        def read(row: Value, step: Value, length: int) -> Value:
            groups = [
                decode(
                    row, step * (self.step // GROUP) + start // GROUP, min(length - start, GROUP)
                )
                for start in range(0, length, GROUP)
            ]
            return zero_padded(concatenate(groups), self.step) * 2.0**codec.VALUE_LIFT

        return read

    def _scale_table(self, kernel: Kernel) -> Buffer:
        with np.errstate(over="ignore"):
            return kernel.table((scale_values(self.format) * 2**SCALE_LIFT).astype(np.float32))


class WidenedElements(_Lifted):
    """f32 multiply-adds, on any machine that widens f16."""

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa)
        self.lift -= codec.shortfall(self.format.element)

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        read, order = self._lifted_rows(kernel, a), WideningDecoder.order(self.problem.b)
        return lambda *place: [read(*place).view("i32").shuffle(order)]

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow:
        decoder = WideningDecoder(kernel, self.isa, self.problem.b, b, self.problem.k)
        table, lanes = self._scale_table(kernel), self.isa.lanes

        def read(row: Value, group: Value, length: int) -> tuple[list[Value], Value]:
            elements, (scale,) = decoder.unscaled(row, group, length)
            return elements.split(lanes), table.load(scale)

        return read

    def accumulate(self, total: Value, weights: Any, records: Buffer, position: Value) -> Value:
        (first, *rest), scale = weights
        lanes = self.isa.lanes
        values = [records.load(position + i, lanes).view("f32") for i in range(0, GROUP, lanes)]
        sums = first * values[0]
        for elements, vector in zip(rest, values[1:], strict=True):
            sums = fma(elements, vector, sums)
        return fma(sums, scale, total)


class LookedUpElements(_Lifted):
    """8-bit floats by byte tables and bf16 dot products, two blocks to a register."""

    step = 2 * GROUP
    _JOINS = tuple(interleaving(2 * GROUP, 1, 16, half) for half in (0, 1))

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        read = self._lifted_rows(kernel, a)
        order = np.concatenate([picks[::2] for picks in self._JOINS])
        return lambda *place: [read(*place).view("i16").shuffle(2 * order + 1).view("i32")]

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow:
        magnitudes = element_values(self.format)[:128].astype(ml_dtypes.bfloat16)
        planes = magnitudes.view(np.int8).reshape(2, 64, 2)
        tables = [[constant(half[:, byte], "i8") for half in planes] for byte in (0, 1)]
        scale_table, blocks = self._scale_table(kernel), self.format.blocks(self.problem.k)

        def read(row: Value, step: Value, length: int) -> tuple[list[Value], Value]:
            first, count = row * blocks + step * 2, ceil_div(length, GROUP)
            codes = zero_padded(b.values.load(first * GROUP, count * GROUP), self.step)
            low, high = (self.isa.look_up_among_128(pair, codes) for pair in tables)
            high |= codes & -0x80
            scales = [
                scale_table.load(b.scales.load(first + block).to("index", unsigned=True)).broadcast(
                    16
                )
                for block in (0, count - 1)
            ]
            pairs = [low.shuffle(picks, high).view("i32") for picks in self._JOINS]
            return pairs, scales[0].shuffle([*range(8), *range(24, 32)], scales[1])

        return read

    def accumulate(self, total: Value, weights: Any, records: Buffer, position: Value) -> Value:
        sums = constant(0, "f32", 16)
        for place, pairs in enumerate(weights[0]):
            sums = self.isa.add_bf16_products(sums, pairs, records.load(position + 16 * place, 16))
        return fma(sums, weights[1], total)
