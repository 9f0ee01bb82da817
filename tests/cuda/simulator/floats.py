"""Floating-point instructions, and comparisons. Each works in float64 and rounds once."""

import operator

import numpy as np

from tests.cuda.simulator.opcodes import FLOAT, INTEGER, instruction
from tests.cuda.simulator.threads import TYPES

REAL = rf"{FLOAT}|bf16|bf16x2|f16x2"
MODIFIERS = r"(?:\.(?P<mode>r[nzmp])|\.approx|\.full)?(?P<ftz>\.ftz)?(?P<saturate>\.sat)?"
SMALLEST_NORMAL = 2.0**-126


def from_bf16(halves):
    return (halves.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values):
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), np.uint32(0x7FFF), rounded).astype(np.uint16)


def flushed(values):
    return np.where(np.abs(values) < SMALLEST_NORMAL, values * 0, values)


def read_real(threads, operand, kind, ftz=None):
    """A packed pair comes back as two entries a thread."""
    if kind.startswith("bf16"):
        values = from_bf16(threads.read(operand, kind).view(np.uint16))
    elif kind == "f16x2":
        values = threads.read(operand, "b32").view(np.float16)
    else:
        values = threads.read(operand, kind)
    return (flushed(values) if ftz else values).astype(np.float64)


def narrow(exact, dtype, mode):
    nearest = exact.astype(dtype)
    if mode in (None, "rn"):
        return nearest
    toward = {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode]
    overshot = {"rz": abs(nearest) > abs(exact), "rm": nearest > exact, "rp": nearest < exact}[mode]
    return np.where(overshot, np.nextafter(nearest, dtype.type(toward)), nearest)


def rounded(exact, kind, mode=None, ftz=None, saturate=None):
    if saturate:
        exact = np.fmin(np.fmax(exact, 0), 1)
    if kind.startswith("bf16"):
        assert mode in (None, "rn"), mode
        values = to_bf16(exact.astype(np.float32))
    else:
        values = narrow(flushed(exact) if ftz else exact, TYPES[kind.removesuffix("x2")], mode)
    return values.view(np.uint32) if kind.endswith("x2") else values


def sticky_sum(a, b):
    """a + b, with an odd last bit if inexact, so that a second rounding is as good as one."""
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    nudge = np.isfinite(error) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total) if nudge.any() else total


OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@instruction(rf"(?P<name>{'|'.join(OPERATIONS)}){MODIFIERS}\.(?P<kind>{REAL})")
def operate(threads, target, *sources, name, kind, mode, ftz, saturate):
    values = [read_real(threads, source, kind, ftz) for source in sources]
    if (name, kind) == ("fma", "f32"):
        exact = sticky_sum(values[0] * values[1], values[2])
    else:
        exact = OPERATIONS[name](*values)
    threads.write(target, rounded(exact, kind, mode, ftz, saturate))


@instruction(rf"cvt{MODIFIERS}\.(?P<to>{FLOAT}|bf16)\.(?P<kind>{FLOAT}|bf16|{INTEGER})")
def convert(threads, target, source, *, to, kind, mode, ftz, saturate):
    threads.write(target, rounded(read_real(threads, source, kind, ftz), to, mode, ftz, saturate))


@instruction(r"cvt\.rn\.(?P<to>bf16x2|f16x2)\.f32")
def convert_pair(threads, target, high, low, *, to):
    pairs = np.stack([read_real(threads, name, "f32") for name in (low, high)], axis=1)
    threads.write(target, rounded(pairs.ravel(), to))


@instruction(
    rf"cvt\.(?P<mode>r[nzmp])i(?P<ftz>\.ftz)?\.(?P<to>{FLOAT}|{INTEGER})\.(?P<kind>{FLOAT})"
)
def round_to_integer(threads, target, source, *, to, kind, mode, ftz):
    function = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[mode]
    values = function(read_real(threads, source, kind, ftz))
    if to[0] != "f":
        limits = np.iinfo(TYPES[to])
        values = np.clip(np.nan_to_num(values).astype(np.longdouble), limits.min, limits.max)
    threads.write(target, values.astype(TYPES[to]))


COMPARISONS = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@instruction(
    rf"setp\.(?P<name>{'|'.join(COMPARISONS)})(?P<unordered>u)?(?:\.(?P<combine>and|or|xor))?"
    rf"(?P<ftz>\.ftz)?\.(?P<kind>{INTEGER}|{FLOAT})"
)
def compare(threads, target, a, b, other=None, *, name, unordered, combine, ftz, kind):
    a, b = threads.read(a, kind), threads.read(b, kind)
    if ftz:
        a, b = flushed(a), flushed(b)
    result = COMPARISONS[name](a, b)
    if unordered:
        result |= COMPARISONS["nan"](a, b)
    if combine:
        result = getattr(np, f"logical_{combine}")(result, threads.read(other, "pred"))
    threads.write(target, result)
