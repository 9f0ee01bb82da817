"""The integer arithmetic, for mxint8 against mxfp4 or mxint8. Each block's sum is exact.

Where the instructions multiply unsigned bytes by signed ones, the weights get an offset that makes
them unsigned, and each sum starts from a correction that takes it out again.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmx import codec
from jaxmx.kernels.blocks import OPS
from jaxmx.kernels.builder import (
    Buffer,
    Value,
    concatenate,
    constant,
    fma,
    fold,
    minimum,
    where,
)
from jaxmx.kernels.cpu.arithmetic.interface import Column, Prepare, ReadColumns, ReadRow, Word
from jaxmx.kernels.cpu.arithmetic.lifted import SCALE_LIFT
from jaxmx.kernels.cpu.decoders import element_values
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div
from jaxmx.kernels.cpu.shuffles import interleaving, transposed, transposed_fours, zero_padded
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Matmul

BLOCK = 32
UNROLL = 2  # With more, LLVM hoists every broadcast and spills registers.

# From a place in a record, that word for each of a tile's totals.
_Words = Callable[[Any], Iterable[Value]]


def applies(problem: Matmul, isa: InstructionSet) -> bool:
    kinds_fit = problem.a.kind == "mxint8" and problem.b.kind in ("mxfp4", "mxint8")
    return kinds_fit and (isa.has_pair_products or isa.has_signed_byte_dots)


def suits_broadcasting(problem: Matmul, isa: InstructionSet) -> bool:
    """Without byte dot products, or with many lanes left empty, a panel is faster."""
    lanes = ceil_div(problem.m, isa.lanes) * isa.lanes
    return isa.has_byte_dots and 4 * problem.m >= 3 * lanes


class _Integers:
    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        assert problem.a.format and problem.b.format
        self.problem, self.isa, self.format = problem, isa, problem.b.format
        self.blocks = self.format.blocks(problem.k)
        self.is_fp4 = self.format.element.bits == 4
        fraction_bits = self.format.element.mantissa_bits
        largest = int(self.format.element.largest * 2**fraction_bits) if self.is_fp4 else 128
        self.offset = 0 if isa.has_signed_byte_dots else largest
        self.unit = -fraction_bits - problem.a.format.element.mantissa_bits  # a product's exponent
        # Half a block's products with mxfp4 sum to at most 16 × 12 × 128, which fits in 16 bits.
        self.in_halves = self.is_fp4 and isa.has_pair_products and not isa.has_byte_dots

    def _weights(self, packed: Value) -> list[Value]:
        """Weights with the offset, from i32 lanes of codes: for mxfp4, low then high nibbles."""
        if not self.is_fp4:
            return [packed ^ -0x7F7F7F80 if self.offset else packed]
        values = (element_values(self.format) * 2 + self.offset).astype(int)
        table = constant(np.tile(values, len(packed) // 4), "i8")
        return [x.view("i32") for x in self.isa.look_up_nibbles(table, packed.view("i8"))]

    def _correction(self, codes: Sequence[Value], lanes: int) -> Value:
        """Minus the sum of these activations times the offset, gathered into `lanes` lanes."""
        sums = constant(0, "i32", len(codes[0]))
        offsets = constant(np.uint8(self.offset).view(np.int8), "i8", 4 * len(sums)).view("i32")
        for words in codes:
            sums = self._add_word(sums, offsets, words)
        element = "i16" if self.in_halves else "i32"
        while len(sums) > lanes:
            low, high = sums.split(len(sums) // 2)
            sums = (low.view(element) + high.view(element)).view("i32")
        return (0 - sums.view(element)).view("i32")

    def _add_word(self, sums: Value, weights: Value, codes: Value) -> Value:
        """Add to each i32 lane the products of that lane's four bytes."""
        if self.isa.has_signed_byte_dots:
            return self.isa.add_signed_byte_products(sums, weights, codes)
        if self.isa.has_byte_dots:
            return self.isa.add_byte_products(sums, weights, codes)
        if self.in_halves:
            # These sums may wrap on the way. With the correction, the final one is in range.
            products = self.isa.byte_pair_products(weights.view("i8"), codes.view("i8"))
            return (sums.view("i16") + products).view("i32")
        w, x = weights.view("i16"), codes.view("i16")
        sums += self.isa.word_pair_products(w & 0xFF, (x << 8) >> 8)
        return sums + self.isa.word_pair_products(w.shift_right_unsigned(8), x >> 8)

    def _as_floats(self, sums: Value) -> Value:
        if self.in_halves:
            sums = self.isa.word_pair_products(sums.view("i16"), constant(1, "i16", 2 * len(sums)))
        return sums.to("f32")


class _Blocks(NamedTuple):
    """Neighbouring blocks of a row. A lane has words of the same block in every vector."""

    codes: list[Value]  # a word of the blocks' first 16 elements, that of their last 16, and so on
    scales: Value


class StreamingIntegers(_Integers):
    """A step of mxfp4 has a block in each lane, so one multiplication applies all their scales.

    That takes a transposition, which neither a row's last few blocks nor mxint8's longer ones
    repay. Those get four lanes each.
    """

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa)
        self.step_blocks = isa.lanes if self.is_fp4 else isa.lanes // 4
        self.step = self.step_blocks * BLOCK
        self.record = self.step // 4 + 2 * isa.lanes  # the codes, corrections and scales
        self.lift = codec.VALUE_LIFT + 2 * SCALE_LIFT - self.unit

    def _load(
        self, buffers: Parts[Buffer], block_bytes: int, row: Value, step: Value, length: int
    ) -> list[_Blocks]:
        lanes, each = self.isa.lanes, self.isa.lanes // 4
        first, count = row * self.blocks + step * self.step_blocks, ceil_div(length, BLOCK)

        def halves(start: int) -> list[Value]:
            """For each 16 bytes of a block, a register that has them for `each` blocks."""
            present = min(count - start, each)
            if present <= 0:
                return [constant(0, "i32", lanes)] * (block_bytes // 16)
            codes = buffers.values.load((first + start) * block_bytes, present * block_bytes)
            words = zero_padded(codes, each * block_bytes).view("i32")
            picks = np.arange(len(words)).reshape(each, -1, 4).swapaxes(0, 1)
            return [words.shuffle(half.ravel()) for half in picks]

        def scales(start: int, picks: np.ndarray) -> Value:
            size = picks.max() + 1
            stored = zero_padded(buffers.scales.load(first + start, min(count - start, size)), size)
            biased = stored.shuffle(picks).to("i32", unsigned=True)
            # The largest scale and NaN both become infinity, so the sum is then worked out anew.
            return (minimum(biased + SCALE_LIFT, 255) << 23).view("f32")

        quarter, place = np.divmod(np.arange(lanes), 4)
        if count <= 2 * each:
            return [_Blocks(halves(i), scales(i, quarter)) for i in range(0, count, each)]
        registers = zip(*map(halves, range(0, lanes, each)), strict=True)
        words = zip(*map(transposed_fours, registers), strict=True)
        return [_Blocks([*itertools.chain(*words)], scales(0, place * each + quarter))]

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        def prepare(row: Value, step: Value, length: int) -> list[Value]:
            record = []
            for codes, scales in self._load(a, BLOCK, row, step, length):
                lifted = (scales * 2.0**codec.VALUE_LIFT).view("i32")
                record += [*codes, self._correction(codes, self.isa.lanes), lifted]
            return record

        return prepare

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow:
        def read(row: Value, step: Value, length: int) -> list[_Blocks]:
            loaded = self._load(b, self.format.block_bytes, row, step, length)
            return [
                _Blocks([w for packed in codes for w in self._weights(packed)], scales)
                for codes, scales in loaded
            ]

        return read

    def accumulate(self, total: Value, weights: Any, records: Buffer, position: Value) -> Value:
        lanes = self.isa.lanes
        words = (records.load(position + start, lanes) for start in itertools.count(0, lanes))
        for vectors, b_scales in weights:
            *codes, correction, a_scales = itertools.islice(words, len(vectors) + 2)
            sums = correction if self.offset else constant(0, "i32", lanes)
            for pair in zip(vectors, codes, strict=True):
                sums = self._add_word(sums, *pair)
            total = fma(self._as_floats(sums), a_scales.view("f32") * b_scales, total)
        return total


class _TileIntegers(_Integers):
    """A record is a block's eight words of codes, its scale and, for `a`, any correction."""

    step = BLOCK
    tile_vectors = 2

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa)
        self.tile_rows = 6 if isa.registers > 16 else 4
        self.scale_words = 1 if isa.has_exponent_scaling else 2
        self.depth = 8 + self.scale_words
        self.record = self.depth + bool(self.offset)

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        def prepare(row: Value, block: Value, length: int) -> list[Value]:
            number = row * self.blocks + block
            codes = a.values.load(number * BLOCK, BLOCK).view("i32")
            scale = self._scale(a.scales.load(number).to("i32", unsigned=True), self.unit)
            if not self.offset:
                return [codes, *scale]
            return [codes, *scale, self._correction([codes], 1)]

        return prepare

    def _add_block(self, totals: list[Value], a: _Words, b: _Words, b_scale: _Words) -> list[Value]:
        def add_words(first: Value, sums: list[Value]) -> list[Value]:
            for offset in range(UNROLL):
                sums = list(map(self._add_word, sums, b(first + offset), a(first + offset)))
            return sums

        zeros = [constant(0, "i32", self.isa.lanes)] * len(totals)
        sums = fold(0, 8, UNROLL, list(a(self.depth)) if self.offset else zeros, add_words)
        return self._add_sums(totals, sums, a, b_scale)

    def _add_sums(
        self, totals: list[Value], sums: list[Value], a_scale: _Words, b_scale: _Words
    ) -> list[Value]:
        scales = (zip(*map(side, range(8, self.depth)), strict=True) for side in (a_scale, b_scale))
        return list(map(self._add_scaled, totals, sums, *scales))

    def _scale(self, scale_bytes: Value, shift: int = 0) -> list[Value]:
        """2**(byte - 127 + shift), in a form whose product with another stays within range."""
        if self.scale_words == 2:
            return codec.scale_halves(OPS, scale_bytes, shift)
        exponent = (scale_bytes + (shift - codec.BIAS)).to("f32").view("i32")
        return [where(scale_bytes == codec.E8M0_NAN, codec.NAN, exponent)]

    def _add_scaled(self, total: Value, sums: Value, a: Any, b: Any) -> Value:
        a, b = ([part.view("f32") for part in scale] for scale in (a, b))
        if self.scale_words == 1:
            return total + self.isa.times_power_of_two(self._as_floats(sums), a[0] + b[0])
        return fma(self._as_floats(sums) * (a[0] * b[0]), a[1] * b[1], total)


class BroadcastIntegers(_TileIntegers):
    """A step is a few blocks. That of `b` is decoded to all their codes, then all their scales."""

    runs: tuple[int, ...] = (1,)

    def __init__(self, problem: Matmul, isa: InstructionSet) -> None:
        super().__init__(problem, isa)
        self.step_blocks = math.gcd(self.blocks, isa.lanes // 4)
        self.step, self.record = self.step_blocks * BLOCK, self.step_blocks * self.record

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        prepare, count = super().preparer(kernel, a), self.step_blocks
        return lambda row, step, length: [
            part for block in range(count) for part in prepare(row, step * count + block, BLOCK)
        ]

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow:
        size, count = self.format.block_bytes, self.step_blocks

        def read(row: Value, step: Value, length: int) -> list[Value]:
            first = row * self.blocks + step * count
            packed = b.values.load(first * size, count * size).view("i32")
            parts = self._weights(zero_padded(packed, max(len(packed), 8)))
            starts = np.arange(len(parts))[:, None] * len(parts[0])
            picks = starts + np.arange(len(packed)).reshape(count, 1, -1)
            scales = b.scales.load(first, count).to("i32", unsigned=True)
            return [concatenate(parts).shuffle(picks.ravel()), *self._scale(scales)]

        return read

    def multiply(
        self, totals: list[Value], rows: int, column: Column, word: Word, run: int = 1
    ) -> list[Value]:
        a, b = _for_each_total(len(totals), rows, column, word)
        count = self.step_blocks

        def advance(block: Value, totals: list[Value]) -> list[Value]:
            return self._add_block(
                totals,
                lambda place: a(block * (self.record // count) + place),
                lambda place: b(block * 8 + place),
                lambda place: b(place * count + block),
            )

        return fold(0, count, 1, totals, advance)


class PanelIntegers(_TileIntegers):
    def column_reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadColumns:
        lanes, size = self.isa.lanes, self.format.block_bytes

        def read(first: Value, last: Value, block: Value, length: int) -> list[Value]:
            is_ragged = self.problem.n % lanes
            rows = [minimum(first + i, last) if is_ragged else first + i for i in range(lanes)]
            numbers = [row * self.blocks + block for row in rows]
            packed = transposed(
                [b.values.load(number * size, size).view("i32") for number in numbers]
            )
            if self.isa.has_byte_matrices:
                packed = _as_matrices(packed)
            halves = zip(*map(self._weights, packed), strict=True)
            scales = concatenate([b.scales.load(number, 1) for number in numbers])
            scale = self._scale(scales.to("i32", unsigned=True))
            return [*(vector for half in halves for vector in half), *scale]

        return read

    def multiply(self, totals: list[Value], rows: int, column: Column, word: Word) -> list[Value]:
        b, a = _for_each_total(len(totals), rows, column, word)
        if not self.isa.has_byte_matrices:
            return self._add_block(totals, a, b, b)
        sums = self._matrix_sums(len(totals) // rows, rows, column, word)
        return self._add_sums(totals, sums, a, b)

    def _matrix_sums(self, vectors: int, rows: int, column: Column, word: Word) -> list[Value]:
        """Two rows of `a` at a time, against the two halves of each register's rows of `b`."""
        pairs = [(row, min(row + 1, rows - 1)) for row in range(0, rows, 2)]

        def add_words(first: Value, squares: list[Value]) -> list[Value]:
            b = [
                half for both in zip(column(first), column(first + 1), strict=True) for half in both
            ]
            a = [concatenate([_two_words(word, row, first) for row in pair]) for pair in pairs]
            operands = zip(squares, itertools.product(a, b), strict=True)
            return [self.isa.add_byte_matrix_product(total, *ab) for total, ab in operands]

        squares = fold(0, 8, 2, [constant(0, "i32", 4)] * (len(pairs) * vectors * 2), add_words)
        sums = []
        for row, vector in np.ndindex(rows, vectors):
            left = 2 * (row // 2 * vectors + vector)
            sums.append(squares[left].shuffle(interleaving(4, 2, 4, row % 2), squares[left + 1]))
        return sums


def _as_matrices(words: list[Value]) -> list[Value]:
    """From four rows' word i in each vector, to two words of rows 0 and 1, then of rows 2 and 3."""
    pairs = zip(words[::2], words[1::2], strict=True)
    return [a.shuffle(interleaving(4, 1, 4, half), b) for a, b in pairs for half in (0, 1)]


def _two_words(word: Word, row: int, place: Value) -> Value:
    """Joined as one integer, they take a single load."""
    low, high = (word(row, place + offset)[0].to("i64", unsigned=True) for offset in (0, 1))
    return (low | (high << 32)).broadcast(1)


def _for_each_total(count: int, rows: int, column: Column, word: Word) -> tuple[_Words, _Words]:
    """Broadcasts are made as they are needed, since all at once they would not fit in registers."""

    def broadcasts(place: Any) -> Iterator[Value]:
        for row in range(rows):
            yield from [word(row, place)] * (count // rows)

    return lambda place: column(place) * rows, broadcasts
