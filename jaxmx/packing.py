"""The order of bits inside a block of `codes`. This is a stored format: see docs/checkpoints.md.

With B elements in a block:
- 8 bits: byte j is element j.
- 4 bits: byte j holds element j in its low nibble and element j + B/2 in its high nibble.
- 6 bits: the low four bits of each element, laid out as above, then B/4 bytes in which byte j
  holds the top two bits of elements j, j + B/4, j + B/2 and j + 3B/4, lowest first.

The functions take NumPy or JAX arrays, and return the same kind.
"""

from typing import Any

import numpy as np

from jaxmx.formats import Format

PACKING_VERSION = 1


def planes(format: Format) -> tuple[int, ...]:
    """The widths of the bit fields that a block stores one after another, low bits first."""
    return (4, 2) if format.element.bits == 6 else (format.element.bits,)


def pack(elements: Any, format: Format) -> Any:
    """Turn uint8 `[..., blocks, block]`, one code a byte, into `[..., blocks * block_bytes]`."""
    xp = elements.__array_namespace__()
    *rows, blocks, _ = elements.shape
    if format.element.bits == 8:
        return elements.reshape(*rows, blocks * format.block_bytes)
    packed, low_bit = [], 0
    for width in planes(format):
        fields = (elements >> np.uint8(low_bit)) & np.uint8((1 << width) - 1)
        first, *rest = xp.split(fields, 8 // width, axis=-1)
        for position, part in enumerate(rest, 1):
            first = first | (part << np.uint8(position * width))
        packed.append(first)
        low_bit += width
    return xp.concatenate(packed, axis=-1).reshape(*rows, blocks * format.block_bytes)


def unpack(codes: Any, format: Format) -> Any:
    """The inverse of `pack`."""
    *rows, length = codes.shape
    blocks = codes.reshape(*rows, length // format.block_bytes, format.block_bytes)
    elements, low_bit = None, 0
    for width in planes(format):
        start = low_bit * format.block // 8
        plane = blocks[..., None, start : start + width * format.block // 8]
        shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(*[1] * (len(rows) + 1), -1, 1)
        fields = ((plane >> shifts) & np.uint8((1 << width) - 1)) << np.uint8(low_bit)
        fields = fields.reshape(*blocks.shape[:-1], format.block)
        elements = fields if elements is None else elements | fields
        low_bit += width
    return elements
