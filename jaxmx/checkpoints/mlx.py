"""MLX: `LAYER.weight` as uint32 words, `LAYER.scales`, and for nvfp4 maybe `LAYER.global_scale`."""

import dataclasses

import numpy as np

from jaxmx.checkpoints import bitstream
from jaxmx.checkpoints.entries import F32, U8, Entry, or_refused
from jaxmx.formats import E2M1, E4M3, FORMATS

# A file does not name its mode, but each has a different number of bytes to a scale.
_MODES = (FORMATS["mxfp4"], FORMATS["mxfp8_e4m3"], FORMATS["nvfp4"])


def take_layers(stored: dict[str, Entry]) -> list[Entry]:
    """Take this layout's arrays out of `stored`, and return the weights that they make."""
    layers = []
    for name in [name for name in stored if name.rpartition(".")[2] == "weight"]:
        prefix = name.removesuffix("weight")
        if stored[name].type == "uint32" and f"{prefix}scales" in stored:
            layers.append(or_refused(name, _take_layer, prefix, stored))
    return layers


def _take_layer(prefix: str, stored: dict[str, Entry]) -> Entry:
    codes, scales = stored.pop(f"{prefix}weight"), stored.pop(f"{prefix}scales")
    if scales.dtype != U8 or f"{prefix}biases" in stored:
        raise codes.error(
            "is in MLX's affine mode, which no MX format holds exactly; dequantize it with "
            "MLX first"
        )
    format = next((each for each in _MODES if bitstream.holds(codes, scales, each)), None)
    if format is None:
        raise codes.error(
            f"of shape {codes.shape}, with scales of shape {scales.shape}, is none of MLX's "
            "mxfp4, mxfp8 and nvfp4"
        )
    if (amax := stored.pop(f"{prefix}global_scale", None)) is None:
        return bitstream.join(codes.name, format, codes, scales)
    if format.name != "nvfp4":
        raise amax.error(f"does not belong with {format.name} codes")
    return _with_global_scale(codes, scales, amax)


def _with_global_scale(codes: Entry, scales: Entry, amax: Entry) -> Entry:
    """MLX's global scale is the largest magnitude of the matrix, or of each expert's."""
    if amax.dtype != F32 or amax.shape not in ((), (1,), codes.shape[:-2]) or not codes.shape[:-1]:
        raise amax.error(f"must be one float32 for each matrix, but is {amax.type} {amax.shape}")

    def read_factor() -> np.ndarray:
        factor = amax.read() / np.float32(E2M1.largest * E4M3.largest)
        return factor.reshape(() if factor.size == 1 else (*amax.shape, 1))

    layer = bitstream.join(codes.name, FORMATS["nvfp4"], codes, scales, read_factor)
    return dataclasses.replace(layer, nbytes=layer.nbytes + amax.nbytes)
