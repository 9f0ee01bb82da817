"""What the kernels should give, by NumPy and ml_dtypes. Nothing here uses the codec."""

import ml_dtypes
import numpy as np

from jaxmx.formats import Format

_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def as_bf16(x: np.ndarray) -> np.ndarray:
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def values(elements: np.ndarray, scales: np.ndarray, format: Format) -> np.ndarray:
    """element × scale in float64, from one code a byte."""
    if format.element.is_integer:
        decoded = elements.view(np.int8) / 64
    else:
        decoded = elements.view(_DTYPES[format.element.name]).astype(np.float64)
    steps = np.repeat(scales.view(_DTYPES[format.scale]).astype(np.float64), format.block, axis=-1)
    with np.errstate(invalid="ignore"):
        return decoded * steps[..., : elements.shape[-1]]


def quantize(x: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scale bytes of finite f32 `x`, by `floor` and with a tensor scale of 1."""
    element, length = format.element, x.shape[-1]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % format.block)])
    blocks = padded.reshape(*x.shape[:-1], -1, format.block)
    amax = np.abs(blocks).max(axis=-1, keepdims=True)
    if format.scale == "e4m3":
        scales = np.clip(amax / np.float32(element.largest), 2.0**-6, 448).astype(_DTYPES["e4m3"])
    else:
        exponents = np.where(amax > 0, np.frexp(amax)[1] - 1 - element.emax, -127)
        scales = (exponents.clip(-127, 127) + 127).astype(np.uint8).view(_DTYPES["e8m0"])
    scaled = (blocks * (1 / scales.astype(np.float32))).clip(-element.largest, element.largest)
    if element.is_integer:
        codes = np.rint(scaled * 64).astype(np.int8)
    else:
        codes = scaled.astype(_DTYPES[element.name])
    return codes.view(np.uint8).reshape(padded.shape)[..., :length], scales.view(np.uint8)[..., 0]


def matmul(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """a · bᵀ for float64 operands, and how far a sound f32 sum of it may stray.

    Tensor cores truncate where f32 rounds, so a term may cost 2^-23 of the sum of magnitudes; the
    limit allows one such loss for each 8 terms, which is far below one rounding to bf16.
    """
    b = b.swapaxes(-1, -2)
    return a @ b, (np.abs(a) @ np.abs(b)) * (8 + a.shape[-1] / 8) * 2.0**-23
