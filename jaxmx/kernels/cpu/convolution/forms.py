"""The forms in which a convolution's operands meet: f32, pairs of bf16, or bytes.

A *run* is a stretch of the image that a window reads in order: the inputs of one tap, or of all
taps along the last axis. The loops walk it in steps.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from jaxmx import codec
from jaxmx.formats import FORMATS
from jaxmx.kernels.blocks import OPS
from jaxmx.kernels.builder import Buffer, Value, fma, index
from jaxmx.kernels.cpu.arithmetic import floats, integers
from jaxmx.kernels.cpu.arithmetic.interface import Column, ReadColumns, Word
from jaxmx.kernels.cpu.conversions import store_block
from jaxmx.kernels.cpu.decoders import GROUP, as_bf16_values
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div
from jaxmx.kernels.cpu.shuffles import zero_padded
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Convolution, Matmul, Operand

# A block of bytes takes about as many instructions as this many floats do, however few it holds.
FLOATS_IN_A_BLOCK = 12


class Form(Protocol):
    isa: InstructionSet
    merged_taps: int  # in a run
    steps: int  # in a run
    words: int  # of the image for one group of a pixel; all zeros stand for zero
    record: int  # words of the image in a step
    spread: int  # neighbouring lanes that share an output, and take neighbouring words
    depth: int  # vectors of the panel for each step and register
    group_steps: int  # that GROUP inputs take
    takes_factors: bool  # whether weights may enter the panel times their factors
    tile_rows: int
    tile_vectors: int

    def converter(self, kernel: Kernel) -> Callable[[Value], list[Value]]:
        """A function from at most GROUP inputs to their words."""
        ...

    def column_reader(self, kernel: Kernel, w: Parts[Buffer], matrix: Matmul) -> ReadColumns:
        """Reads the panel's vectors for GROUP inputs of packed weights."""
        ...

    def multiply(self, totals: list[Value], rows: int, column: Column, word: Word) -> list[Value]:
        """Add one step to a tile's totals. The columns are weights, and the words the image's."""
        ...


def choose_form(problem: Convolution, isa: InstructionSet) -> Form:
    fills_blocks = problem.inputs > FLOATS_IN_A_BLOCK * ceil_div(problem.inputs, GROUP)
    if fills_blocks and integers.applies(as_matmul(problem, problem.inputs), isa):
        return _Bytes(problem, isa)
    return _Floats(problem, isa)


def as_matmul(problem: Convolution, k: int) -> Matmul:
    """The matmul of one tap and one group, where rows of weights lie `k` elements apart."""
    n = problem.groups if problem.is_depthwise else problem.outputs
    return Matmul(1, problem.pixels, n, k, Operand(problem.activations), Operand(problem.weights))


class _Floats:
    def __init__(self, problem: Convolution, isa: InstructionSet) -> None:
        self.problem, self.isa = problem, isa
        has_fast_pairs = isa.has_bf16_dots and not isa.bf16_dots_are_slow
        is_bf16 = problem.activations != "f32" and problem.inputs % 2 == 0
        self.paired = has_fast_pairs and is_bf16
        self.takes_factors = not self.paired
        last = problem.axes[-1]
        # So that a few channels, as of colours, still make a long loop.
        merges = not problem.format and problem.groups == last.dilation == last.spacing == 1
        self.merged_taps = last.window if merges else 1
        in_word = 2 if self.paired else 1
        self.words = problem.inputs // in_word
        run = self.merged_taps * self.words
        # Lanes that a few outputs would leave empty can work on other inputs.
        spare = 1 if problem.format else max(isa.lanes >> (problem.outputs - 1).bit_length(), 1)
        self.spread = math.gcd(run, spare)
        self.depth = math.gcd(run // self.spread, floats.UNROLL, GROUP // self.spread)
        self.record = self.depth * self.spread
        self.steps, self.group_steps = run // self.record, GROUP // in_word // self.record
        self.tile_rows, self.tile_vectors = 6, isa.registers // 8

    def converter(self, kernel: Kernel) -> Callable[[Value], list[Value]]:
        def convert(values: Value) -> list[Value]:
            if format := FORMATS.get(self.problem.activations):
                bits = zero_padded(values, GROUP).view("i32")
                codes, scale = codec.quantize_block(OPS, format, self.problem.rule, bits, None)
                values = codec.dequantize_block(OPS, format, codes, scale)[: len(values)]
            if self.problem.activations != "f32":
                values = as_bf16_values(values)
            return [floats.pair(values[::2], values[1::2]) if self.paired else values.view("i32")]

        return convert

    def column_reader(self, kernel: Kernel, w: Parts[Buffer], matrix: Matmul) -> ReadColumns:
        unpaired = floats.PanelFloats(matrix, dataclasses.replace(self.isa, has_bf16_dots=False))
        read_shuffled = unpaired.column_reader(kernel, w)

        def read(first: Value, last: Value, group: Value, length: int) -> list[Value]:
            shuffled = read_shuffled(first, last, group, length)
            columns = [shuffled[place] for place in np.argsort(unpaired.order)[:length]]
            return list(map(floats.pair, columns[::2], columns[1::2])) if self.paired else columns

        return read

    def multiply(self, totals: list[Value], rows: int, column: Column, word: Word) -> list[Value]:
        for place in range(self.depth):
            weights = column(place)
            for row in range(rows):
                value = word(row, place)
                for number, vector in enumerate(weights, row * len(weights)):
                    totals[number] = self._add_products(totals[number], vector, value)
        return totals

    def _add_products(self, total: Value, a: Value, b: Value) -> Value:
        if self.paired:
            return self.isa.add_bf16_products(total, a, b)
        return fma(a.view("f32"), b.view("f32"), total)


class _Bytes:
    """The matmul's integer arithmetic. A step is a block."""

    merged_taps = group_steps = spread = 1
    takes_factors = False

    def __init__(self, problem: Convolution, isa: InstructionSet) -> None:
        self.problem, self.isa = problem, isa
        self._arithmetic = arithmetic = integers.PanelIntegers(as_matmul(problem, GROUP), isa)
        self.record, self.depth = arithmetic.record, arithmetic.depth
        self.tile_rows, self.tile_vectors = arithmetic.tile_rows, arithmetic.tile_vectors
        self.steps = ceil_div(problem.inputs, GROUP)
        self.words = self.steps * self.record

    def converter(self, kernel: Kernel) -> Callable[[Value], list[Value]]:
        block = Parts(kernel.stack("i8", GROUP), kernel.stack("i8", 1))
        prepare = self._arithmetic.preparer(kernel, block)

        def convert(values: Value) -> list[Value]:
            format, rule = FORMATS[self.problem.activations], self.problem.rule
            store_block(block, index(0), format, rule, zero_padded(values, GROUP))
            return list(prepare(index(0), index(0), GROUP))

        return convert

    def column_reader(self, kernel: Kernel, w: Parts[Buffer], matrix: Matmul) -> ReadColumns:
        return integers.PanelIntegers(matrix, self.isa).column_reader(kernel, w)

    def multiply(self, totals: list[Value], rows: int, column: Column, word: Word) -> list[Value]:
        return self._arithmetic.multiply(totals, rows, column, word)
