"""What the shared codec needs inside a kernel on any target: operations, and a block's bits."""

import functools
import operator

from jaxmx.formats import Format
from jaxmx.kernels import builder
from jaxmx.kernels.builder import Buffer, Value, concatenate
from jaxmx.packing import planes


class KernelOps:
    """The codec's operations, where a block is a vector and a per-block value is a scalar."""

    where = staticmethod(builder.where)
    minimum = staticmethod(builder.minimum)
    maximum = staticmethod(builder.maximum)

    def quotient(self, a: Value, b: Value) -> Value:
        return a // b

    def to_bits(self, value: Value) -> Value:
        return value.view("i32")

    def from_bits(self, bits: Value) -> Value:
        return bits.view("f32")

    def to_float(self, integer: Value) -> Value:
        return integer.to("f32")

    def to_int(self, value: Value) -> Value:
        return value.to("i32")

    def block_max(self, value: Value) -> Value:
        return value.reduce("max")

    def block_sum(self, value: Value) -> Value:
        return value.reduce("add")


OPS = KernelOps()


def pack(elements: Value, format: Format) -> list[Value]:
    """A block's i32 codes as the bytes of each of its planes."""
    packed, low_bit = [], 0
    for width in planes(format):
        fields = ((elements >> low_bit) & ((1 << width) - 1)).split(format.block * width // 8)
        shifted = (field << (position * width) for position, field in enumerate(fields))
        packed.append(functools.reduce(operator.or_, shifted).to("i8"))
        low_bit += width
    return packed


def load_elements(codes: Buffer, start: Value, format: Format, element: str = "i32") -> Value:
    """The codes of the block whose first byte is at `start`, one a lane, in order."""
    parts, low_bit = [], 0
    for width in planes(format):
        plane = codes.load(start + low_bit * format.block // 8, format.block * width // 8)
        plane = plane.to(element, unsigned=True)
        fields = [(plane >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
        parts.append(concatenate(fields) << low_bit)
        low_bit += width
    return functools.reduce(operator.or_, parts)
