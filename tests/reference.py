"""The numbers of docs/numerics.md in float64 NumPy. Nothing here calls jaxmx.

Element values come from ml_dtypes. Blocks run along the last axis unless a function takes an
MXTensor, of which it reads only the leaves and the static fields.
"""

import string
from typing import NamedTuple

import ml_dtypes
import numpy as np

F32_TINY = 2.0**-126
F32_ROUNDOFF = 2.0**-24


class Spec(NamedTuple):
    dtype: type
    bits: int
    mantissa_bits: int
    emax: int
    largest: float
    block: int = 32


SPECS = {
    "mxfp8_e4m3": Spec(ml_dtypes.float8_e4m3fn, 8, 3, 8, 448),
    "mxfp8_e5m2": Spec(ml_dtypes.float8_e5m2, 8, 2, 15, 57344),
    "mxfp6_e2m3": Spec(ml_dtypes.float6_e2m3fn, 6, 3, 2, 7.5),
    "mxfp6_e3m2": Spec(ml_dtypes.float6_e3m2fn, 6, 2, 4, 28),
    "mxfp4": Spec(ml_dtypes.float4_e2m1fn, 4, 1, 2, 6),
    "mxint8": Spec(np.int8, 8, 6, 0, 127 / 64),
    "nvfp4": Spec(ml_dtypes.float4_e2m1fn, 4, 1, 2, 6, block=16),
}
FORMATS = tuple(SPECS)
MX_FORMATS = FORMATS[:-1]
RULES = ("floor", "ceil", "rceil", "even", "mse")


class Parts(NamedTuple):
    """What `MXTensor.from_parts` takes, in its order."""

    elements: np.ndarray
    scales: np.ndarray
    format: str
    factor: np.ndarray | float = 1.0


def element_values(format):
    """The value of every code."""
    spec = SPECS[format]
    with np.errstate(invalid="ignore"):
        table = np.arange(1 << spec.bits).astype(np.uint8).view(spec.dtype).astype(np.float64)
    return table / 64 if format == "mxint8" else table


def scale_values(scales, format):
    if format == "nvfp4":
        return element_values("mxfp8_e4m3")[scales]
    return np.where(scales == 255, np.nan, 2.0 ** (np.asarray(scales, np.float64) - 127))


def encode(values, format):
    """The nearest code, saturating, with ties to the even one."""
    spec = SPECS[format]
    grid = element_values(format)[: 1 << (spec.bits - 1)]
    grid = grid[np.isfinite(grid)]
    midpoints = (grid[1:] + grid[:-1]) / 2
    low, high = (np.searchsorted(midpoints, abs(values), side) for side in ("left", "right"))
    codes = np.where(low % 2 == 0, low, high)
    if format == "mxint8":
        return np.where(values < 0, -codes, codes).astype(np.uint8)
    return (codes | np.signbit(values) << (spec.bits - 1)).astype(np.uint8)


def decode(elements, scales, format, factor=1.0):
    """element × scale × factor, with one factor a row."""
    scale = np.repeat(scale_values(scales, format), SPECS[format].block, axis=-1)
    with np.errstate(invalid="ignore"):
        unscaled = element_values(format)[elements] * scale[..., : elements.shape[-1]]
        return unscaled * np.asarray(factor, np.float64)[..., None]


def in_blocks(x, format):
    block = SPECS[format].block
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // block, block)


def flush(x):
    """What is subnormal in f32 becomes a zero of its sign."""
    return np.where(abs(x) < F32_TINY, np.copysign(0, x), x).astype(x.dtype)


def to_f32(x):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x).astype(np.float32)


def quantize(x, format, rule="floor", tensor_scale=None):
    """The Parts of `x`. A NaN block has zero codes, and nvfp4 takes subnormals as zeros."""
    blocks = in_blocks(flush(to_f32(x)) if format == "nvfp4" else to_f32(x), format)
    finite = np.isfinite(blocks)
    valid = finite.all(axis=-1)
    blocks = np.where(finite, blocks, np.float32(0))
    if format == "nvfp4":
        factor, options = _nvfp4_options(blocks, tensor_scale)
    else:
        factor, options = 1.0, _mx_options(blocks.astype(np.float64), format, rule)
    codes, scales = options[0]
    if rule == "mse":
        errors = [
            ((decode(c, s[..., None], format, factor) - blocks) ** 2).sum(-1) for c, s in options
        ]
        best = np.argmin(errors, axis=0)
        codes = np.choose(best[..., None], [c for c, _ in options])
        scales = np.choose(best, [s for _, s in options])
    codes = np.where(valid[..., None], codes, 0).astype(np.uint8)
    scales = np.where(valid, scales, 0x7F if format == "nvfp4" else 255).astype(np.uint8)
    rows = blocks.shape[:-2]
    elements = codes.reshape(*rows, blocks.shape[-2] * blocks.shape[-1])[..., : np.shape(x)[-1]]
    return Parts(elements, scales, format, np.full(rows, factor, np.float32))


def _mx_options(blocks, format, rule):
    """Codes and scale bytes under the rule's scale, the one below it and the one above it."""
    spec = SPECS[format]
    amax = abs(blocks).max(axis=-1)
    half_significand, exponent = np.frexp(amax)
    significand = 2 * half_significand
    step_up = {
        "ceil": significand > 1,
        "rceil": significand * 2.0**spec.emax > spec.largest,
        "even": significand >= 2 - 2.0 ** -(spec.mantissa_bits + 1),
    }.get(rule, 0)
    byte = np.where(amax == 0, 0, np.clip(exponent - 1 - spec.emax + step_up + 127, 0, 254))
    candidates = [np.clip(byte + step, 0, 254) for step in (0, -1, 1)]
    return [(encode(blocks / scale_values(s, format)[..., None], format), s) for s in candidates]


def _nvfp4_options(blocks, tensor_scale):
    """As `_mx_options`. NVIDIA's rule rounds to f32 at every step."""
    amax = abs(blocks).max(axis=-1)
    if tensor_scale is None:
        tensor_scale = amax.max() / np.float32(2688) if amax.any() else 1
    t = np.float32(max(tensor_scale, F32_TINY))
    with np.errstate(over="ignore"):
        byte = encode(np.clip(amax / np.float32(6) / t, 2**-6, 448), "mxfp8_e4m3").astype(int)
        options = []
        for scales in (np.clip(byte + step, 8, 0x7E) for step in (0, -1, 1)):
            reciprocal = np.float32(1) / t / to_f32(scale_values(scales, "nvfp4"))
            options.append((encode(blocks * reciprocal[..., None], "nvfp4"), scales))
    return t, options


def fake_quantize(x, format, rule="floor", axis=-1):
    return np.moveaxis(decode(*quantize(np.moveaxis(x, axis, -1), format, rule)), -1, axis)


def unpack(codes, format):
    """One code a byte, padding included, from the stored bit order."""
    spec = SPECS[format]
    size = spec.block * spec.bits // 8
    *rows, length = codes.shape
    blocks = np.asarray(codes).reshape(*rows, length // size, size)
    if spec.bits < 8:
        low, top = blocks[..., : spec.block // 2], blocks[..., spec.block // 2 :]
        blocks = np.concatenate([low & 15, low >> 4], axis=-1)
        if spec.bits == 6:
            blocks |= np.concatenate([top >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1) << 4
    return blocks.reshape(*rows, length // size * spec.block)


def parts(t):
    """The Parts of an MXTensor, with its block axis last."""
    elements = unpack(t.codes, t.format)
    length = elements.shape[-1] - t.padding
    assert not elements[..., length:].any(), "padding must be zero codes"
    factor = np.asarray(t.factor_bits).view(np.float32)
    return Parts(elements[..., :length], np.asarray(t.scales), t.format, factor)


def values(t):
    """The exact values of an MXTensor, in its logical shape."""
    return np.moveaxis(decode(*parts(t)), -1, t.axis)


def round_bf16(x):
    with np.errstate(invalid="ignore", over="ignore"):
        return to_f32(x).astype(ml_dtypes.bfloat16).astype(np.float64)


def as_multiplied(x, contracted):
    """The values with which an array or an MXTensor enters a dot over these axes."""
    if not hasattr(x, "codes"):
        return round_bf16(x)
    is_exact = tuple(contracted) == (x.ndim + x.axis,)
    return values(x) if is_exact else round_bf16(values(x))


def contract(a, b, dimension_numbers):
    """`lax.dot_general` in float64."""
    (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
    a_axes, b_axes = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, j in zip((*a_contracted, *a_batch), (*b_contracted, *b_batch), strict=True):
        b_axes[j] = a_axes[i]
    result = [a_axes[i] for i in a_batch]
    result += [x for x in a_axes + b_axes if (x in a_axes) != (x in b_axes)]
    with np.errstate(invalid="ignore"):
        return np.einsum(f"{''.join(a_axes)},{''.join(b_axes)}->{''.join(result)}", a, b)


def dot_general(a, b, dimension_numbers):
    """The exact sum of the rounded operands, and how far f32 sums and factors may be from it."""
    contracted = dimension_numbers[0]
    a, b = map(as_multiplied, (a, b), contracted)
    terms = np.prod([a.shape[axis] for axis in contracted[0]])
    magnitude = contract(abs(a), abs(b), dimension_numbers)
    return contract(a, b, dimension_numbers), (terms + 4) * F32_ROUNDOFF * magnitude


def assert_dot(found, a, b, dimension_numbers=None):
    """`found` is the dot of `a` and `b`, by default `a @ b` for a matrix or a vector `b`."""
    expected, slack = dot_general(a, b, dimension_numbers or (((a.ndim - 1,), (0,)), ((), ())))
    assert found.dtype == np.float32
    assert_within(found, expected, slack)


def assert_within(found, expected, slack):
    """Finite values are within `slack`, and the others are the same."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    miss, slack = abs(found[finite] - expected[finite]), np.broadcast_to(slack, found.shape)[finite]
    wrong = ~(miss <= slack)
    assert not wrong.any(), (
        f"{wrong.sum()} of {found.size} are off, such as {found[finite][wrong][:4]} for "
        f"{expected[finite][wrong][:4]}"
    )


def assert_ulps(found, expected, ulps):
    """Within some f32 ulps of a float64 value. What is subnormal may be zero."""
    rounded = to_f32(expected)
    expected = np.where(np.isfinite(rounded), expected, rounded)
    slack = ulps * np.ldexp(1.0, np.frexp(expected)[1] - 24)
    assert_within(found, expected, np.where(abs(expected) < F32_TINY, F32_TINY, slack))


def assert_same_bits(found, expected):
    """The same f32 values, signs of zero included. NaNs are alike, and subnormals are zeros."""
    assert found.dtype == np.float32
    found, expected = flush(np.asarray(found)), flush(to_f32(expected))
    np.testing.assert_array_equal(found, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(expected)[numbers])
