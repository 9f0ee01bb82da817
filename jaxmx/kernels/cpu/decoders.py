"""Reading an operand's rows, GROUP elements at a time, as the exact values that enter the sum.

A decoder gives the elements in whichever `order` is cheapest. The sum does not care, as long as
the other operand is put in the same order.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jaxmx import codec
from jaxmx.formats import Format
from jaxmx.kernels import blocks
from jaxmx.kernels.builder import Buffer, Value, amend, concatenate, constant, where
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel
from jaxmx.kernels.cpu.shuffles import interleaving, repeated, zero_padded
from jaxmx.kernels.launch import Parts
from jaxmx.kernels.problems import Operand

GROUP = 32


@dataclass
class Decoder:
    """The rows of `[rows, k]` values, stored in `buffers`."""

    kernel: Kernel
    isa: InstructionSet
    operand: Operand
    buffers: Parts[Buffer]
    k: int

    gives_bf16 = False  # whether `decode` gives i16 lanes of bf16 bits, or f32 lanes

    @classmethod
    def order(cls, operand: Operand) -> np.ndarray:
        """Which element of the group each lane of `decode` holds."""
        return np.arange(GROUP)

    def __post_init__(self) -> None:
        """Make any tables. This runs at the top of the kernel, outside every loop."""

    def decode(self, row: Value, group: Value, length: int) -> Value:
        """A group of which `length` elements exist. The others come out as zero."""
        raise NotImplementedError


class DenseDecoder(Decoder):
    def decode(self, row: Value, group: Value, length: int) -> Value:
        values = self.buffers.values.load(row * self.k + group * GROUP, length)
        return as_bf16_values(zero_padded(values, GROUP))


class BF16Decoder(Decoder):
    gives_bf16 = True

    def decode(self, row: Value, group: Value, length: int) -> Value:
        return zero_padded(self.buffers.values.load(row * self.k + group * GROUP, length), GROUP)


def as_bf16_values(stored: Value) -> Value:
    """Dense f32 values, or bf16 bits, as f32 values that bf16 holds."""
    if stored.element == "i16":
        return (stored.to("i32", unsigned=True) << 16).view("f32")
    return codec.round_to_bf16(blocks.OPS, stored.view("i32")).view("f32")


class BlockDecoder(Decoder):
    """Any format on any machine, by the codec. The faster decoders build on its addressing."""

    @property
    def format(self) -> Format:
        assert self.operand.format
        return self.operand.format

    def block_numbers(self, row: Value, group: Value, length: int) -> list[Value]:
        first = row * self.format.blocks(self.k) + group * (GROUP // self.format.block)
        return [first + block for block in range(self.format.blocks(length))]

    def scale_bytes(self, row: Value, group: Value, length: int) -> list[Value]:
        """One for each block of the group. A missing block, whose codes read as zero, repeats."""
        numbers = self.block_numbers(row, group, length)
        scales = [self.buffers.scales.load(number).to("index", unsigned=True) for number in numbers]
        return scales + scales[:1] * (GROUP // self.format.block - len(scales))

    def code_bytes(self, row: Value, group: Value, length: int, start: int, count: int) -> Value:
        numbers = self.block_numbers(row, group, length)
        present = min(count, len(numbers) * self.format.block_bytes - start)
        position = numbers[0] * self.format.block_bytes + start
        return zero_padded(self.buffers.values.load(position, present), count)

    def decode(self, row: Value, group: Value, length: int) -> Value:
        codes, scales, _ = self.buffers
        values = [
            codec.dequantize_block(
                blocks.OPS,
                self.format,
                blocks.load_elements(codes, number * self.format.block_bytes, self.format),
                scales.load(number).to("i32", unsigned=True),
            )
            for number in self.block_numbers(row, group, length)
        ]
        return zero_padded(concatenate(values), GROUP)


class WordTableDecoder(BlockDecoder):
    """4 and 6 bits: the scale picks a table of finished bf16, and each code a word."""

    gives_bf16 = True
    # Word i of 128-bit lane q takes nibble q of word i of the group's 16 nibble bytes.
    _LANE, _WORD = np.divmod(np.arange(GROUP), 8)
    _BYTE, _IS_HIGH = 2 * _WORD + _LANE // 2, _LANE % 2

    @classmethod
    def order(cls, operand: Operand) -> np.ndarray:
        assert operand.format
        half = operand.format.block // 2
        return cls._BYTE // half * 2 * half + cls._BYTE % half + cls._IS_HIGH * half

    def __post_init__(self) -> None:
        self.table = self.kernel.table(scaled_bf16(self.format))

    def decode(self, row: Value, group: Value, length: int) -> Value:
        scales, order = self.scale_bytes(row, group, length), self.order(self.operand)
        nibbles = repeated(self.code_bytes(row, group, length, 0, 16).view("i16"), 4)
        indices = nibbles.shift_right_unsigned(constant(4 * self._LANE, "i16"))
        if self.format.element.bits == 6:
            tops = repeated(self.code_bytes(row, group, length, 16, 8).view("i16"), 8)
            top_bit = order % 2 * 8 + order // 8 * 2
            # A multiply is the cheapest way to shift each word left by its own amount.
            tops = (tops * constant(1 << (14 - top_bit), "i16")).shift_right_unsigned(10)
            tables = [self.table.load(scales[0] * 64 + start, 32) for start in (0, 32)]
            return self.isa.look_up_words(tables, (indices & 0x0F) | (tops & ~0x0F))
        tables = [self.table.load(scale * 16, 16) for scale in scales]
        if len(tables) == 1:
            return self.isa.look_up_words([repeated(tables[0], 2)], indices)
        second_block = constant(order // 16 * 16, "i16")
        return self.isa.look_up_words([concatenate(tables)], (indices & 0x0F) | second_block)


class MagnitudeTableDecoder(BlockDecoder):
    """8-bit floats: as WordTableDecoder, but a table has only the 128 magnitudes."""

    gives_bf16 = True

    def __post_init__(self) -> None:
        self.table = self.kernel.table(scaled_bf16(self.format)[:, :128])

    def decode(self, row: Value, group: Value, length: int) -> Value:
        (scale,) = self.scale_bytes(row, group, length)
        codes = self.code_bytes(row, group, length, 0, GROUP).to("i16")
        tables = [self.table.load(scale * 128 + start, 32) for start in range(0, 128, 32)]
        small, large = (self.isa.look_up_words(pair, codes) for pair in (tables[:2], tables[2:]))
        return where((codes & 0x40) == 0, small, large) | (codes & -0x8000)


class ByteTableDecoder(BlockDecoder):
    """4 bits, by byte tables: as WordTableDecoder, but a bf16's two bytes are looked up apart."""

    gives_bf16 = True
    _JOINS = tuple(interleaving(GROUP, 1, 16, half) for half in (0, 1))

    @classmethod
    def order(cls, operand: Operand) -> np.ndarray:
        return np.concatenate([picks[::2] for picks in cls._JOINS])

    def __post_init__(self) -> None:
        low_then_high = scaled_bf16(self.format).view(np.uint8).reshape(256, 16, 2).swapaxes(1, 2)
        self.table = self.kernel.table(low_then_high)

    def decode(self, row: Value, group: Value, length: int) -> Value:
        scales = self.scale_bytes(row, group, length)
        codes = _nibbles(self.code_bytes(row, group, length, 0, 16), self.format)
        halves = []
        for start in (0, 16):
            tables = [self.table.load(scale * 32 + start, 16) for scale in scales]
            halves.append(self.isa.look_up_bytes(concatenate(tables * (2 // len(tables))), codes))
        return concatenate([halves[0].shuffle(picks, halves[1]) for picks in self._JOINS]).view(
            "i16"
        )


def _nibbles(plane: Value, format: Format) -> Value:
    """A group's 16 nibble bytes as 32 bytes, one an element, in order."""
    halves = plane.view("i64")
    picks, shifts = (
        ([0, 1, 0, 1], [0, 0, 4, 4]) if format.block == 32 else ([0, 0, 1, 1], [0, 4] * 2)
    )
    return halves.shuffle(picks).shift_right_unsigned(constant(shifts, "i64")).view("i8") & 0x0F


class WideningDecoder(BlockDecoder):
    """Moves a code's bits into an f16, whose hardware widening handles subnormals; or an int8."""

    @classmethod
    def order(cls, operand: Operand) -> np.ndarray:
        assert operand.format
        if operand.format.element.is_integer:
            return np.arange(GROUP)
        return np.arange(GROUP).reshape(-1, operand.format.block // 2, 2).swapaxes(1, 2).ravel()

    def __post_init__(self) -> None:
        multipliers = scale_values(self.format) * 2.0 ** codec.shortfall(self.format.element)
        # A few extreme multipliers are out of f32's range, and need a second step.
        in_range = np.clip(multipliers, 2.0**-126, 2.0**127)
        if self.format.scale == "e4m3":
            self.multipliers, self.rests = self.kernel.table(multipliers.astype(np.float32)), None
            return
        self.multipliers = self.kernel.table(in_range.astype(np.float32))
        self.rests = self.kernel.table((multipliers / in_range).astype(np.float32))

    def decode(self, row: Value, group: Value, length: int) -> Value:
        elements, scales = self.unscaled(row, group, length)
        parts = elements.split(self.isa.lanes)
        values = [
            part * self.multipliers.load(scales[place * len(scales) // len(parts)])
            for place, part in enumerate(parts)
        ]
        if self.rests:
            rest = self.rests.load(scales[0])
            values = amend(rest.view("i32") != codec.ONE, values, lambda part: part * rest)
        return concatenate(values)

    def _codes(self, row: Value, group: Value, length: int) -> Value:
        """One code a byte, in order, with its sign in the top bit."""
        bits = self.format.element.bits
        if bits == 8:
            return self.code_bytes(row, group, length, 0, GROUP)
        codes = _nibbles(self.code_bytes(row, group, length, 0, 16), self.format).view("i64")
        if bits == 4:
            return (codes << 4).view("i8")
        tops = repeated(self.code_bytes(row, group, length, 16, 8).view("i64"), 4)
        tops = (tops << constant([6, 4, 2, 0], "i64")).view("i8") & -0x40
        return (codes << 2).view("i8") | tops

    def unscaled(self, row: Value, group: Value, length: int) -> tuple[Value, list[Value]]:
        """The elements' values times 2**-shortfall, and the blocks' scale bytes."""
        element, codes = self.format.element, self._codes(row, group, length)
        scales = self.scale_bytes(row, group, length)
        if element.is_integer:
            return codes.to("i32").to("f32"), scales
        if element.has_nan and not element.has_infinity:
            # One NaN makes the sum NaN, so it may as well be in the scale, which is cheaper.
            has_nan = ((codes | -0x80) == -1).reduce("or")
            scales = [where(has_nan, codec.E8M0_NAN, scale) for scale in scales]
            element = dataclasses.replace(element, max_code=element.sign_bit - 1)
        words = codes.view("i16")
        even, odd = (codec.as_f16_bits(element, part) for part in (words << 8, words & -0x100))
        places = np.arange(GROUP).reshape(2, -1, self.format.block // 2).swapaxes(0, 1)
        return even.shuffle(places.ravel(), odd).view("f16").to("f32"), scales


def choose_decoder(isa: InstructionSet, operand: Operand) -> type[Decoder]:
    if operand.format is None:
        return BF16Decoder if operand.kind == "bf16" else DenseDecoder
    bits = operand.format.element.bits
    if isa.has_word_tables and not operand.format.element.is_integer:
        return WordTableDecoder if bits < 8 else MagnitudeTableDecoder
    # With 128-bit vectors, widening takes fewer instructions than byte tables.
    if bits == 4 and isa.has_byte_tables and isa.lanes > 4:
        return ByteTableDecoder
    return WideningDecoder if isa.widens_f16 else BlockDecoder


def plain_decoder(
    kernel: Kernel, isa: InstructionSet, operand: Operand, buffers: Parts[Buffer], k: int
) -> Callable[[Value, Value, int], Value]:
    """A `decode` that gives f32 values in order, for an operand that is read only once."""
    kind = BlockDecoder if operand.format else DenseDecoder
    return kind(kernel, isa, operand, buffers, k).decode


def scale_values(format: Format) -> np.ndarray:
    """The float64 value of each scale byte."""
    dtype = ml_dtypes.float8_e8m0fnu if format.scale == "e8m0" else ml_dtypes.float8_e4m3fn
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)


def element_values(format: Format) -> np.ndarray:
    """The float64 value of each code of a floating-point format."""
    element = format.element
    binade, step = np.divmod(np.arange(element.sign_bit), 1 << element.mantissa_bits)
    whole = np.where(binade, step + (1 << element.mantissa_bits), step).astype(np.float64)
    magnitudes = np.ldexp(whole, np.maximum(binade - 1, 0) + element.emin - element.mantissa_bits)
    magnitudes[element.max_code + 1 :] = np.nan
    if element.has_infinity:
        magnitudes[element.max_code + 1] = np.inf
    return np.concatenate([magnitudes, -magnitudes])


@functools.cache
def scaled_bf16(format: Format) -> np.ndarray:
    """The bf16 bits of element × scale, by scale byte and code."""
    with np.errstate(over="ignore"):
        values = np.outer(scale_values(format), element_values(format)).astype(np.float32)
    return values.astype(ml_dtypes.bfloat16).view(np.uint16)
