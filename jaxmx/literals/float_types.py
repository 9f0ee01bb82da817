"""MLIR's float types as data, and rounding into them in integer arithmetic."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxmx.errors import JaxmxValueError


@dataclass(frozen=True)
class FloatType:
    """A binary float type.

    A *code* is a bit pattern without its sign, and without f80's stored leading bit. Codes count
    up in order of value, and those above `max_code` are infinity and NaN.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    # Only "ieee" types have infinities and NaN payloads. The others have at most one NaN a sign.
    nan: Literal["ieee", "all_ones", "negative_zero", "none"] = "ieee"
    signed: bool = True
    has_zero: bool = True
    stores_leading_bit: bool = False

    @cached_property
    def width(self) -> int:
        return self.signed + self.exponent_bits + self.stores_leading_bit + self.mantissa_bits

    @cached_property
    def all_ones(self) -> int:
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @cached_property
    def max_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "all_ones": 1}.get(self.nan, 0)
        return self.all_ones - reserved

    @property
    def quiet_bit(self) -> int:
        return 1 << (self.mantissa_bits - 1)

    def join(self, negative: bool, code: int) -> int:
        """The bit pattern of a sign and a code."""
        if self.stores_leading_bit:
            exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
            code = (exponent << 1 | (exponent > 0)) << self.mantissa_bits | mantissa
        return negative << (self.width - 1) | code

    def split(self, bits: int) -> tuple[bool, int]:
        """The sign and the code of a bit pattern."""
        sign, code = divmod(bits, 1 << (self.width - self.signed))
        if self.stores_leading_bit:
            upper, mantissa = divmod(code, 1 << self.mantissa_bits)
            code = upper >> 1 << self.mantissa_bits | mantissa
        return bool(sign), code

    def value(self, code: int) -> tuple[int, int]:
        """The value of a finite code, as a numerator and a denominator."""
        field, significand = divmod(code, 1 << self.mantissa_bits)
        if field or not self.has_zero:
            significand += 1 << self.mantissa_bits
        exponent = max(field, self.has_zero) - self.bias - self.mantissa_bits
        return scaled(significand, 1, 2, exponent)

    def nearest_code(self, numerator: int, denominator: int) -> int:
        """Round a magnitude to nearest even. An overflow gives a code above `max_code`."""
        if numerator == 0:
            return 0
        exponent = numerator.bit_length() - denominator.bit_length()
        top, bottom = scaled(numerator, denominator, 2, -exponent)
        exponent = max(exponent - (top < bottom), self.has_zero - self.bias)

        top, bottom = scaled(numerator, denominator, 2, self.mantissa_bits - exponent)
        significand, remainder = divmod(top, bottom)
        significand += 2 * remainder + significand % 2 > bottom
        # The significand's leading bit, and any carry out of it, add to the exponent field.
        code = ((exponent + self.bias - 1) << self.mantissa_bits) + significand
        return code if code > 0 else 0

    def round(self, negative: bool, numerator: int, denominator: int) -> int:
        """The bit pattern of a number, with overflow and underflow as LLVM's APFloat has them."""
        code = self.nearest_code(numerator, denominator)
        if self.nan == "negative_zero" and not 0 < code <= self.max_code:
            return self.join(code > 0, 0)
        # The code after the largest is infinity, or else NaN, in a type that has either.
        return self.join(negative, min(code, self.max_code + 1, self.all_ones))


def scaled(numerator: int, denominator: int, base: int, exponent: int) -> tuple[int, int]:
    """A ratio times `base ** exponent`. Fraction would spend most of its time reducing it."""
    if exponent < 0:
        return numerator, denominator * base**-exponent
    return numerator * base**exponent, denominator


FLOAT_TYPES = (
    FloatType("f4E2M1FN", 2, 1, bias=1, nan="none"),
    FloatType("f6E2M3FN", 2, 3, bias=1, nan="none"),
    FloatType("f6E3M2FN", 3, 2, bias=3, nan="none"),
    FloatType("f8E3M4", 3, 4, bias=3),
    FloatType("f8E4M3", 4, 3, bias=7),
    FloatType("f8E4M3FN", 4, 3, bias=7, nan="all_ones"),
    FloatType("f8E4M3FNUZ", 4, 3, bias=8, nan="negative_zero"),
    FloatType("f8E4M3B11FNUZ", 4, 3, bias=11, nan="negative_zero"),
    FloatType("f8E5M2", 5, 2, bias=15),
    FloatType("f8E5M2FNUZ", 5, 2, bias=16, nan="negative_zero"),
    FloatType("f8E5M3FNU", 5, 3, bias=15, nan="all_ones", signed=False),
    FloatType("f8E8M0FNU", 8, 0, bias=127, nan="all_ones", signed=False, has_zero=False),
    FloatType("bf16", 8, 7, bias=127),
    FloatType("f16", 5, 10, bias=15),
    FloatType("tf32", 8, 10, bias=127),
    FloatType("f32", 8, 23, bias=127),
    FloatType("f64", 11, 52, bias=1023),
    FloatType("f80", 15, 63, bias=16383, stores_leading_bit=True),
    FloatType("f128", 15, 112, bias=16383),
)
_BY_NAME = {type.name.lower(): type for type in FLOAT_TYPES}


def get_float_type(name: str) -> FloatType:
    """Look a type up by its MLIR name, in any case."""
    if isinstance(name, str) and name.lower() in _BY_NAME:
        return _BY_NAME[name.lower()]
    names = ", ".join(type.name for type in FLOAT_TYPES)
    raise JaxmxValueError(f"unknown float type {name!r}; the types are {names}")
