"""Floating-point arithmetic: f32 multiply-adds, or bf16 pair products where the CPU has them."""

from typing import Any

import numpy as np

from jaxmx.kernels.builder import (
    Buffer,
    Value,
    concatenate,
    fma,
    fold,
    minimum,
)
from jaxmx.kernels.cpu.arithmetic.interface import Column, Prepare, ReadColumns, ReadRow, Word
from jaxmx.kernels.cpu.decoders import GROUP, BlockDecoder, Decoder, choose_decoder
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel
from jaxmx.kernels.cpu.shuffles import transposed
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Matmul

UNROLL = 4


def unpair(pairs: Value) -> list[Value]:
    """The low and the high bf16 of each i32 lane, as the bits of f32 values."""
    return [pairs << 16, pairs & -0x10000]


def pair(low: Value, high: Value) -> Value:
    return low.view("i32").shift_right_unsigned(16) | high.view("i32")


class _Floats:
    step = GROUP

    def __init__(self, problem: Matmul, isa: InstructionSet, *, paired: bool) -> None:
        self.problem, self.isa, self.paired = problem, isa, paired
        self.decoder = choose_decoder(isa, problem.b)
        self.order = self.decoder.order(problem.b)  # of a record's values
        self.record = GROUP // 2 if paired else GROUP

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        operand = self.problem.a
        in_order = BlockDecoder if operand.format else choose_decoder(self.isa, operand)
        decoder = in_order(kernel, self.isa, operand, a, self.problem.k)

        def prepare(row: Value, group: Value, length: int) -> list[Value]:
            values = decoder.decode(row, group, length)
            if decoder.gives_bf16:
                values = values.shuffle(self.order)
                return [values.view("i32") if self.paired else values.to("i32") << 16]
            if self.paired:
                return [values.view("i16").shuffle(2 * self.order + 1).view("i32")]
            return [values.view("i32").shuffle(self.order)]

        return prepare

    def _b_decoder(self, kernel: Kernel, b: Parts[Buffer]) -> Decoder:
        return self.decoder(kernel, self.isa, self.problem.b, b, self.problem.k)

    def _add_products(self, total: Value, a: Value, b: Value) -> Value:
        if self.paired:
            return self.isa.add_bf16_products(total, a, b)
        return fma(a.view("f32"), b.view("f32"), total)


class _RowFloats(_Floats):
    """Decodes a row of `b` to vectors of words, each an f32 or a pair of bf16."""

    def __init__(self, problem: Matmul, isa: InstructionSet, *, paired: bool) -> None:
        super().__init__(problem, isa, paired=paired)
        if self.decoder.gives_bf16 != paired:
            shape = (-1, 2, isa.lanes) if paired else (-1, isa.lanes, 2)
            self.order = self.order.reshape(shape).swapaxes(1, 2).ravel()

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow:
        decoder = self._b_decoder(kernel, b)

        def read(row: Value, group: Value, length: int) -> list[Value]:
            vectors = decoder.decode(row, group, length).view("i32").split(self.isa.lanes)
            if decoder.gives_bf16 == self.paired:
                return vectors
            if self.paired:
                return list(map(pair, vectors[::2], vectors[1::2]))
            return [half for pairs in vectors for half in unpair(pairs)]

        return read


class StreamingFloats(_RowFloats):
    lift = 0

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        gives_bf16 = choose_decoder(isa, problem.b).gives_bf16
        super().__init__(problem, isa, paired=gives_bf16 and isa.has_bf16_dots)

    def accumulate(self, total: Value, weights: Any, records: Buffer, position: Value) -> Value:
        lanes = self.isa.lanes
        for place, vector in enumerate(weights):
            total = self._add_products(total, vector, records.load(position + place * lanes, lanes))
        return total


class _TileFloats(_Floats):
    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa, paired=isa.has_bf16_dots)
        # Sums take three quarters of the registers, and operands the rest.
        self.tile_vectors = isa.registers // 8
        self.tile_rows = 6

    def multiply(
        self, totals: list[Value], rows: int, column: Column, word: Word, run: int = 1
    ) -> list[Value]:
        stride = min(UNROLL * run, self.record)

        def advance(first: Value, totals: list[Value]) -> list[Value]:
            for offset in range(0, stride, run):
                weights = column(first + offset)
                for row in range(rows):
                    value = word(row, first + offset)
                    for place, vector in enumerate(weights, row * len(weights)):
                        totals[place] = self._add_products(totals[place], vector, value)
            return totals

        return fold(0, self.record, stride, totals, advance)


class BroadcastFloats(_TileFloats, _RowFloats):
    """Tiles whose broadcast words are those of a row of `b`."""

    runs: tuple[int, ...] = (1, 2, 4)


class PanelFloats(_TileFloats):
    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa)
        self.depth = self.record
        if problem.b.transposed:
            self.order = np.arange(GROUP)
        elif not self.decoder.gives_bf16:
            self.order = self.order.reshape(-1, 2, isa.lanes).swapaxes(1, 2).ravel()

    def column_reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadColumns:
        decoder, lanes = self._b_decoder(kernel, b), self.isa.lanes

        def read_pairs(row: Value, group: Value, length: int) -> Value:
            values = decoder.decode(row, group, length)
            if decoder.gives_bf16:
                return values.view("i32")
            parts = values.split(lanes)
            return concatenate(list(map(pair, parts[::2], parts[1::2])))

        def read(first: Value, last: Value, group: Value, length: int) -> list[Value]:
            # As pairs of bf16, there is half as much to transpose.
            is_ragged = self.problem.n % lanes
            rows = [minimum(first + i, last) if is_ragged else first + i for i in range(lanes)]
            columns = transposed([read_pairs(row, group, length) for row in rows])
            return columns if self.paired else [half for c in columns for half in unpair(c)]

        return read

    def as_words(self, elements: list[Value]) -> Value:
        """One word of each row, from the one or two vectors of elements that go into it."""
        return pair(*elements) if self.paired else elements[0].view("i32")
