import decimal
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from iree.compiler import ir

from jaxmx.errors import JaxmxError
from jaxmx.literals import format_float, parse_float

DTYPES = {
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f6E2M3FN": ml_dtypes.float6_e2m3fn,
    "f6E3M2FN": ml_dtypes.float6_e3m2fn,
    "f8E3M4": ml_dtypes.float8_e3m4,
    "f8E4M3": ml_dtypes.float8_e4m3,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E4M3B11FNUZ": ml_dtypes.float8_e4m3b11fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
}
TINY = {name: ml_dtypes.finfo(dtype).bits for name, dtype in DTYPES.items()} | {"f8E5M3FNU": 8}
NARROW = TINY | {"f16": 16, "bf16": 16}
WIDE = {"tf32": 19, "f32": 32, "f64": 64, "f80": 80, "f128": 128}


def mlir_reads(literals, type):
    """MLIR's own reading of each literal, as it prints it."""
    with ir.Context():
        attribute = ir.Attribute.parse(f"[{', '.join(f'{each} : {type}' for each in literals)}]")
        return str(attribute).split(", ")


def test_every_float_type_of_mlir_is_tested():
    classes = [getattr(ir, name) for name in dir(ir) if name.endswith("Type")]
    with ir.Context():
        names = {str(each.get()) for each in classes if ir.FloatType in each.__bases__}
    assert names | {"f80", "f128"} == set(NARROW | WIDE)


@pytest.mark.parametrize("type", NARROW)
def test_every_pattern_survives_print_then_parse(type):
    patterns = range(1 << NARROW[type])
    assert [parse_float(format_float(bits, type), type) for bits in patterns] == list(patterns)


@pytest.mark.parametrize("type", WIDE)
def test_sampled_patterns_survive_print_then_parse(type):
    width, rng = WIDE[type], random.Random(0)
    patterns = [rng.getrandbits(width) for _ in range(300)]
    # Runs of ones and zeros reach the subnormals, the ends of binades and the specials.
    runs = [(1 << shift) - step for shift in range(width) for step in (0, 1)]
    patterns += runs + [(1 << width) - 1 - run for run in runs]
    for bits in patterns:
        assert parse_float(format_float(bits, type), type) == bits
        assert parse_float(format_float(bits, type, hex_specials=True), type) == bits


@pytest.mark.parametrize("type", DTYPES)
def test_patterns_mean_what_ml_dtypes_says(type):
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << TINY[type], dtype=np.uint8).view(DTYPES[type]).astype(np.float64)
    for bits, value in enumerate(values.tolist()):
        text = format_float(bits, type)
        assert ("nan" in text, "inf" in text) == (np.isnan(value), np.isinf(value))
        assert format_float(bits, type, hex_specials=True).startswith("0x") != np.isfinite(value)
        if np.isfinite(value):
            assert parse_float(value.hex(), type) == bits


@pytest.mark.parametrize("type", [*NARROW, "tf32", "f32"])
def test_rounding_overflow_and_underflow_match_apfloat(type):
    # These are exact as doubles, so MLIR's detour through one changes nothing.
    exponents = [*range(-20, 19), -152, -150, -149, -136, -134, -128, -127, -126, 127, 128]
    significands = [*range(32, 64), 63.875, 64 - 2**-6, 64 - 2**-19]
    values = [0.0, *(s * 2.0 ** (e - 5) for e in exponents for s in significands)]
    if not type.endswith("FNU"):
        values += [-value for value in values[::4]]
    literals = [f"{decimal.Decimal(value):.140e}" for value in values]
    ours = [hex(parse_float(literal, type)) for literal in literals]
    assert mlir_reads(ours, type) == mlir_reads(literals, type)


@pytest.mark.parametrize(("type", "dtype"), [("f16", "f2"), ("f32", "f4"), ("f64", "f8")])
def test_digits_match_numpy(type, dtype):
    values = np.frombuffer(random.Random(1).randbytes(8000), dtype)
    info = np.finfo(dtype)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)).astype(dtype)
    values = np.concatenate([values[np.isfinite(values)], powers, [info.max]])
    for value, bits in zip(values, values.view(dtype.replace("f", "u")), strict=True):
        assert Fraction(format_float(bits, type)) == Fraction(np.format_float_scientific(value))


@pytest.mark.parametrize("type", TINY)
def test_no_shorter_decimal_reads_back(type):
    fewest = {}
    for digits in (*range(1, 10), *range(11, 100)):
        for power in range(-41, 40):
            fewest.setdefault(parse_float(f"{digits}e{power}", type), len(str(digits)))
    for bits, count in fewest.items():
        if not (text := format_float(bits, type)).startswith(("+", "-")):
            assert len(decimal.Decimal(text).normalize().as_tuple().digits) == count, text


@pytest.mark.parametrize(
    ("text", "type", "bits"),
    [
        ("+inf", "f32", 0x7F800000),
        ("-inf", "bf16", 0xFF80),
        ("+qnan", "f32", 0x7FC00000),
        ("-nan(0x1)", "f32", 0xFFC00001),
        ("+snan(0x3FFFFF)", "f32", 0x7FBFFFFF),
        ("+snan(0x1)", "f8E5M2", 0x7D),
        ("+inf", "tf32", 0x3FC00),
        ("+inf", "f80", 0x7FFF8000000000000000),
        ("-qnan", "f80", 0xFFFFC000000000000000),
        ("+snan(0x1)", "f80", 0x7FFF8000000000000001),
        ("0x3FFF0000000000000001", "f80", 0x3FFF0000000000000001),
        ("+nan", "f8E4M3FN", 0x7F),
        ("-nan", "f8E4M3FN", 0xFF),
        ("+nan", "f8E8M0FNU", 0xFF),
        ("-nan", "f8E5M2FNUZ", 0x80),
        ("0.1", "f128", 0x3FFB999999999999999999999999999A),
        ("0.1", "f80", 0x3FFBCCCCCCCCCCCCCCCD),
        ("6.0e-4966", "f128", 1),
        ("-0.0", "f32", 0x80000000),
        ("12.0", "f32", 0x41400000),
        ("0.0001", "f32", 0x38D1B717),
        ("1.0e-05", "f32", 0x3727C5AC),
        ("1.0e+16", "f32", 0x5A0E1BCA),
    ],
)
def test_spellings(text, type, bits):
    assert parse_float(text, type) == bits
    assert format_float(bits, type) == text


@pytest.mark.parametrize(
    ("text", "type", "bits"),
    [
        ("0x1.8p3", "f32", 0x41400000),
        ("-0X.CP+4", "F32", 0xC1400000),
        ("0x1.8", "f32", 0x3FC00000),
        ("0x1p-149", "f32", 1),
        ("0x00007F800000", "f32", 0x7F800000),
        ("+12", "f32", 0x41400000),
        (".5", "f16", 0x3800),
        ("1e-05", "f32", 0x3727C5AC),
        ("+nan", "f32", 0x7FC00000),
        ("-qnan", "f8E4M3FN", 0xFF),
        ("-qnan", "f8E4M3FNUZ", 0x80),
        # 1 + 2^-11 is a tie. A double cannot tell the second from it, and would round down.
        ("1.00048828125", "f16", 0x3C00),
        ("1.00048828125000000000000001", "f16", 0x3C01),
        pytest.param("1.00048828125" + "0" * 19_000 + "1", "f16", 0x3C01, id="long"),
        ("1e4933", "f80", 0x7FFF8000000000000000),
        ("-1e999999999999999999", "f128", 0xFFFF << 112),
        ("0x1p-99999999999999999", "f128", 0),
        ("0e999999999999", "f32", 0),
        pytest.param("1e" + "9" * 9000, "f4E2M1FN", 0x7, id="long exponent"),
        pytest.param("0." + "0" * 9000 + "1e9001", "f16", 0x3C00, id="leading zeros"),
        pytest.param("1" + "0" * 9000 + "e-9000", "f16", 0x3C00, id="trailing zeros"),
    ],
)
def test_other_forms(text, type, bits):
    assert parse_float(text, type) == bits


@pytest.mark.parametrize(
    ("text", "type", "reason"),
    [
        ("inf", "f32", "sign is mandatory"),
        ("nan(0x1)", "f32", "sign is mandatory"),
        ("+inf", "f4E2M1FN", "no infinity"),
        ("+inf", "f8E4M3FN", "no infinity"),
        ("-inf", "f8E4M3FNUZ", "no infinity"),
        ("+qnan", "f6E2M3FN", "no NaN"),
        ("+snan(0x1)", "f8E4M3FN", "never signals"),
        ("+nan(0x0)", "f8E8M0FNU", "no payload"),
        ("-nan", "f8E8M0FNU", "no sign"),
        ("-1.0", "f8E5M3FNU", "no sign"),
        ("+nan", "f8E4M3FNUZ", "only NaN is -nan"),
        ("-nan(0x1)", "f8E4M3B11FNUZ", "only NaN is -nan"),
        ("-snan", "f8E5M2FNUZ", "only NaN is -nan"),
        ("+snan(0x0)", "f32", "above zero"),
        ("+nan(0x400000)", "f32", "largest payload is 0x3FFFFF"),
        ("+qnan(0x1)", "f32", "takes no payload"),
        ("0x10", "f4E2M1FN", "fit in 4 bits"),
        ("0x80000", "tf32", "fit in 19 bits"),
        ("-0x3C00", "f16", "takes no sign"),
        *((text, "f32", "expected") for text in ("", ".", "1e", "--1", "1_0", "0x.p1", "١")),
        pytest.param("1" * 20_001, "f32", "limit is 20,000", id="too long"),
        ("1.0", "f24", "unknown float type"),
    ],
)
def test_refusals(text, type, reason):
    with pytest.raises(ValueError, match=reason) as error:
        parse_float(text, type)
    assert isinstance(error.value, JaxmxError)
    assert len(str(error.value)) < 250


def test_bad_arguments():
    for bits in (-1, 1 << 16, 1.0):
        with pytest.raises(JaxmxError, match="bits must"):
            format_float(bits, "f16")
    with pytest.raises(JaxmxError, match="must be a str"):
        parse_float(1.0, "f16")


PIECES = [*"+-.0189eEpPx() ", "0x", "inf", "nan", "snan", "qnan", "(0x1)", "99999999999"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.sampled_from([*TINY, *WIDE]))
def test_any_text_gives_bits_or_a_jaxmx_error(text, type):
    try:
        bits = parse_float(text, type)
    except JaxmxError:
        return
    assert parse_float(format_float(bits, type), type) == bits
