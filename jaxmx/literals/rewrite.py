"""Converting the float literals of MLIR text, with a tokenizer.

MLIR's own parser cannot do this, since it rejects the readable forms. Every repetition in the
patterns is possessive, and whatever is not a literal is consumed whole, so the time is linear.
"""

import math
import re
from collections.abc import Callable

from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.literals.float_types import FLOAT_TYPES, FloatType, get_float_type
from jaxmx.literals.parse import BIT_PATTERN, parse_float
from jaxmx.literals.printer import bit_pattern, format_float

_COMMENT = r"//[^\n]*+"
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_WORD = r"[%@^\#!][\w$.-]*+|[\w$.]++"
_GAP = rf"(?:\s++|{_COMMENT})*+"
_FLOAT = rf"(?:{'|'.join(type.name for type in FLOAT_TYPES)})(?![\w$.])"
_ALIAS = r"![\w$-]++(?![.<])"
# A float type, or a shaped type as far as its element. The float's name is its last word.
_TYPE = rf"(?:(?:tensor|vector|memref)\s*+<[\d\s?x\[\]]*+)?(?:complex\s*+<\s*+)?{_FLOAT}|{_ALIAS}"
_LITERAL = r"""(?>
    [+-](?:inf|[qs]?nan)(?:\(\w*+\))?
  | (?:-\s*+|\+)?(?:0[xX][\da-fA-F.]++(?:[pP][+-]?\d++)?|(?=\.?\d)[\d.]++(?:[eE][+-]?\d++)?)
)(?![\w$.])"""
_LIST = rf'(?:[^<>"/]++|{_COMMENT})*+'
_INDICES = rf"(?:\[(?:[\d\s,]++|\[[\d\s,]*+\])*+\]|\d++|{_STRING})"

_FLAGS = re.VERBOSE | re.ASCII
_TOKEN = re.compile(
    rf"""
    (?:dense\s*+<|sparse\s*+<\s*+{_INDICES}\s*+,)
        (?P<elements>{_LIST})>{_GAP}:{_GAP}(?P<elements_type>{_TYPE})
  | (?:array\s*+<\s*+|\#complex\.number\s*+<\s*+:\s*+)
        (?P<array_type>{_FLOAT}|{_ALIAS})(?P<array>{_LIST})
  | (?P<alias>{_ALIAS}){_GAP}={_GAP}(?P<alias_type>{_TYPE})
  | (?P<scalar>{_LITERAL}){_GAP}:{_GAP}(?P<scalar_type>{_FLOAT}|{_ALIAS})
  | ={_GAP}(?P<untyped>{_LITERAL})(?={_GAP}[,}}])
  | {_COMMENT} | {_STRING} | {_WORD}
    """,
    _FLAGS,
)
_ELEMENT = re.compile(rf"(?P<literal>{_LITERAL})|{_COMMENT}|{_WORD}", _FLAGS)
_TYPE_NAME = re.compile(rf"(?:.*[<x\s])?({_FLOAT})", re.DOTALL)
_INTEGER = re.compile(r"[+-]?\s*+(?:\d++|0x[\da-fA-F]++)")
_MLIR_DECIMAL = re.compile(r"-?\d++\.\d*+(?:[eE][+-]?\d++)?")


def rewrite_mlir(text: str, literals: str = "hex") -> str:
    """Convert the float literals in MLIR `text`, and change nothing else.

    `"readable"` spells each as `format_float` does. `"hex"` gives text that any MLIR reads: a
    literal that MLIR would reject or round differently becomes a bit pattern.
    """
    if literals not in ("hex", "readable"):
        raise JaxmxValueError(f"literals must be 'hex' or 'readable', not {literals!r}")
    if not isinstance(text, str):
        raise JaxmxTypeError(f"the MLIR text must be a str, not {text.__class__.__name__}")
    convert: Callable[[str, FloatType], str] = _hex if literals == "hex" else _readable
    pieces: list[str] = []
    copied = 0
    for start, end, type, suffix in _find_literals(text):
        literal = "".join(text[start:end].split())
        try:
            converted = convert(literal, type)
        except JaxmxValueError as error:
            line = text.count("\n", 0, start) + 1
            raise JaxmxValueError(f"line {line}: {error}") from None
        if converted != literal:
            pieces += text[copied:start], converted, suffix * converted.startswith("0x")
            copied = end
    return "".join([*pieces, text[copied:]])


def _find_literals(text: str) -> list[tuple[int, int, FloatType, str]]:
    """Each float literal's span and type, and what must follow it to make a bit pattern a float."""
    found = []
    aliases: dict[str, FloatType | None] = {}

    def resolve(spelling: str) -> FloatType | None:
        if spelling.startswith("!"):
            return aliases.get(spelling)
        match = _TYPE_NAME.fullmatch(spelling)
        return match and get_float_type(match[1])

    for token in _TOKEN.finditer(text):
        if token.lastgroup is None:
            continue
        if token["alias"]:
            aliases[token["alias"]] = resolve(token["alias_type"])
        elif token["untyped"]:
            if not _INTEGER.fullmatch(token["untyped"]):
                found.append((*token.span("untyped"), get_float_type("f64"), " : f64"))
        elif token["scalar"]:
            # An integer before a type may be an operand, as in `gpu.rotate %0, 1, 32 : f32`.
            type = resolve(token["scalar_type"])
            if type and not token["scalar"].lstrip("+-").strip().isdigit():
                found.append((*token.span("scalar"), type, ""))
        else:
            kind = "array" if token["array_type"] else "elements"
            if type := resolve(token[f"{kind}_type"]):
                elements = _ELEMENT.finditer(text, *token.span(kind))
                found += [(*each.span(), type, "") for each in elements if each["literal"]]
    return found


def _readable(literal: str, type: FloatType) -> str:
    return format_float(parse_float(literal, type.name), type.name)


def _hex(literal: str, type: FloatType) -> str:
    bits = parse_float(literal, type.name)
    if BIT_PATTERN.fullmatch(literal):
        return literal
    # MLIR reads a decimal as a double and then rounds that to the type.
    if _MLIR_DECIMAL.fullmatch(literal) and math.isfinite(double := abs(float(literal))):
        mlir_reads = type.round(literal.startswith("-"), *double.as_integer_ratio())
        if mlir_reads == bits:
            return literal
    return bit_pattern(bits, type)
