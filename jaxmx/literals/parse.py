"""From a literal to its bits."""

import re
import reprlib
from decimal import Decimal

from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.literals.float_types import FloatType, get_float_type, scaled

# The longest exact expansion of any value, f128's smallest, takes 16,496 characters.
MAX_LENGTH = 20_000

BIT_PATTERN = re.compile(r"0x[0-9a-fA-F]+")
_SPECIAL = re.compile(r"(inf|qnan|nan|snan)(?:\(0x([0-9a-fA-F]+)\))?")
_DECIMAL = re.compile(r"(?=\.?[0-9])([0-9]*+)\.?([0-9]*+)(?:[eE]([+-]?[0-9]++))?")
_HEX_FLOAT = re.compile(
    r"0[xX](?=.*[.pP])(?=\.?[0-9a-fA-F])([0-9a-fA-F]*+)\.?([0-9a-fA-F]*+)(?:[pP]([+-]?[0-9]++))?"
)


def parse_float(text: str, type: str) -> int:
    """The bits of the literal `text` in the MLIR float type named `type`.

    A literal is a decimal (`0.1`), a C hex float (`0x1.8p3`), a bit pattern (`0x7F800000`), or
    a signed special (`+inf`, `-qnan`, `+nan(0x1)`, `-snan(0x1)`). A number is rounded once, to
    nearest even, directly in the type.
    """
    float_type = get_float_type(type)
    if not isinstance(text, str):
        raise JaxmxTypeError(f"a float literal must be a str, not {text.__class__.__name__}")
    try:
        return _parse(text, float_type)
    except JaxmxValueError as error:
        raise JaxmxValueError(
            f"cannot read {reprlib.repr(text)} as {float_type.name}: {error}"
        ) from None


def _parse(text: str, type: FloatType) -> int:
    if len(text) > MAX_LENGTH:
        raise JaxmxValueError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    text = text.strip()
    sign, body = (text[0], text[1:]) if text.startswith(("+", "-")) else ("", text)
    negative = sign == "-"
    if negative and not type.signed:
        raise JaxmxValueError("the type has no sign")

    if BIT_PATTERN.fullmatch(body):
        if sign:
            raise JaxmxValueError("a bit pattern takes no sign; for a hex float, end it in p0")
        if (bits := int(body, 16)) >> type.width:
            raise JaxmxValueError(f"the bit pattern does not fit in {type.width} bits")
        return bits
    if match := _DECIMAL.fullmatch(body):
        whole, fraction, exponent = match.groups("0")
        power = _integer(exponent) - len(fraction)
        return type.round(negative, *_ratio(_integer(whole + fraction), 10, power, type))
    if match := _HEX_FLOAT.fullmatch(body):
        whole, fraction, exponent = match.groups("0")
        power = _integer(exponent) - 4 * len(fraction)
        return type.round(negative, *_ratio(int(whole + fraction, 16), 2, power, type))
    if match := _SPECIAL.fullmatch(body):
        if not sign:
            raise JaxmxValueError(f"the sign is mandatory, as in +{match[1]} or -{match[1]}")
        return _special(negative, match[1], int(match[2], 16) if match[2] else None, type)
    raise JaxmxValueError(
        "expected a literal such as 0.5, 1e-05, 0x1.8p3, 0x3C, +inf, -qnan or +nan(0x1)"
    )


def _integer(digits: str) -> int:
    # int() refuses more than 4,300 digits.
    return int(Decimal(digits))


def _ratio(digits: int, base: int, power: int, type: FloatType) -> tuple[int, int]:
    """`digits * base ** power`, with a power far outside the type's range brought near to it."""
    reach = (1 << type.exponent_bits) + type.mantissa_bits
    return scaled(digits, 1, base, max(-reach - digits.bit_length(), min(power, reach)))


def _special(negative: bool, name: str, payload: int | None, type: FloatType) -> int:
    if name == "inf" and type.nan != "ieee":
        raise JaxmxValueError("the type has no infinity")
    if type.nan == "none":
        raise JaxmxValueError("the type has no NaN")
    if type.nan == "negative_zero":
        if name == "snan" or payload is not None or not negative:
            raise JaxmxValueError("the type's only NaN is -nan")
        return type.join(True, 0)
    if type.nan == "all_ones":
        if name == "snan" or payload is not None:
            raise JaxmxValueError("the type's NaN has no payload and never signals; write +nan")
        return type.join(negative, type.all_ones)

    infinity = type.max_code + 1
    if payload is not None and name in ("inf", "qnan"):
        raise JaxmxValueError(f"{name} takes no payload; only nan and snan do")
    if name == "inf":
        return type.join(negative, infinity)
    if payload is not None and payload >= type.quiet_bit:
        raise JaxmxValueError(f"the largest payload is 0x{type.quiet_bit - 1:X}")
    if name != "snan":
        return type.join(negative, infinity | type.quiet_bit | (payload or 0))
    if not payload:
        raise JaxmxValueError("snan needs a payload above zero, as in +snan(0x1)")
    return type.join(negative, infinity | payload)
