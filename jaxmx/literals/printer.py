"""From bits to a literal."""

import math
import operator
from typing import SupportsIndex

from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.literals.float_types import FloatType, get_float_type, scaled


def format_float(bits: SupportsIndex, type: str, hex_specials: bool = False) -> str:
    """A literal that `parse_float` reads back as `bits`, in the MLIR float type named `type`.

    A finite value is the shortest such decimal. Infinities and NaNs are `+inf`, `-qnan` and so
    on, or bit patterns with `hex_specials`.
    """
    float_type = get_float_type(type)
    try:
        pattern = operator.index(bits)
    except TypeError:
        raise JaxmxTypeError(
            f"bits must be an integer, the value's bit pattern, not {bits.__class__.__name__}"
        ) from None
    if pattern >> float_type.width:
        raise JaxmxValueError(
            f"bits must lie in 0..0x{(1 << float_type.width) - 1:X} for {float_type.name}, "
            f"but is {pattern:#x}"
        )

    negative, code = float_type.split(pattern)
    if float_type.join(negative, code) != pattern:
        # An f80 whose leading bit contradicts its exponent has no other spelling.
        return bit_pattern(pattern, float_type)
    special = _special_name(negative, code, float_type)
    if special is None:
        return "-" * negative + _spell(*_shortest(code, float_type))
    return bit_pattern(pattern, float_type) if hex_specials else "+-"[negative] + special


def bit_pattern(bits: int, type: FloatType) -> str:
    return f"0x{bits:0{-(-type.width // 4)}X}"


def _special_name(negative: bool, code: int, type: FloatType) -> str | None:
    if code <= type.max_code:
        return "nan" if type.nan == "negative_zero" and negative and code == 0 else None
    if type.nan == "all_ones":
        return "nan"
    quiet, payload = divmod(code - type.max_code - 1, type.quiet_bit)
    if payload == 0:
        return "qnan" if quiet else "inf"
    return f"{'nan' if quiet else 'snan'}(0x{payload:X})"


def _shortest(code: int, type: FloatType) -> tuple[int, int]:
    """The fewest digits that read back as `code`, the nearest of those, and their power of ten."""
    numerator, denominator = type.value(code)
    if numerator == 0:
        return 0, 0

    def digits_at(power: int) -> int | None:
        top, bottom = scaled(numerator, denominator, 10, -power)
        below, remainder = divmod(top, bottom)
        above_is_nearer = 2 * remainder + below % 2 > bottom
        for digits in (below + 1, below) if above_is_nearer else (below, below + 1):
            if type.split(type.round(False, *scaled(digits, 1, 10, power))) == (False, code):
                return digits
        return None

    leading = round(math.log10(numerator) - math.log10(denominator))
    leading -= operator.lt(*scaled(numerator, denominator, 10, -leading))
    # Whatever reads back with n digits also does with more, so the count can be bisected.
    finest, coarsest = leading - 2 - type.mantissa_bits // 3, leading
    best = (0, 0)
    while finest <= coarsest:
        power = (finest + coarsest) // 2
        if (digits := digits_at(power)) is None:
            coarsest = power - 1
        else:
            best, finest = (digits, power), power + 1
    return best


def _spell(digits: int, power: int) -> str:
    """Lay digits out as Python does, but always with the point that MLIR's lexer needs."""
    leading = power + len(str(digits)) - 1
    text = str(digits).rstrip("0")
    if not -4 <= leading < 16:
        return f"{text[0]}.{text[1:] or 0}e{leading:+03d}"
    if leading < 0:
        return "0." + "0" * (-leading - 1) + text
    return f"{text[: leading + 1].ljust(leading + 1, '0')}.{text[leading + 1 :] or 0}"
