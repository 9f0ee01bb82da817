"""What a kernel is asked to compute, the same for every target and both compilers.

A problem names its operands, and `operands` lists them in the order that a call passes them.
No size is zero, and integers are signless: codes and scales are i8, and factor bits are i32.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxmx.formats import FORMATS, Format


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    element: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}>"


def packed_tensors(format: Format, rows: tuple[int, ...], length: int) -> dict[str, Tensor]:
    """The codes, scales and factor bits. Elements past `length` are zero."""
    blocks = format.blocks(length)
    return {
        "values": Tensor((*rows, blocks * format.block_bytes), "i8"),
        "scales": Tensor((*rows, blocks), "i8"),
        "factors": Tensor(rows, "i32"),
    }


@dataclass(frozen=True)
class Operand:
    """One side of a matmul: `[batch, rows, k]`, or `[batch, k, rows]` if transposed.

    Blocks run along the last axis. So a packed operand that is transposed is not contracted along
    its blocks: it enters as its dequantized values, rounded to bf16.

    With `layers`, its arrays are stacks of that many, and one more operand is the index into them.
    """

    kind: str  # a format's name, "bf16", or "f32", which the kernel must round to bf16
    transposed: bool = False
    layers: int | None = None

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.kind)

    def tensors(self, batch: int, rows: int, k: int) -> dict[str, Tensor]:
        stack = (self.layers,) if self.layers else ()
        *outer, length = (*stack, batch, k, rows) if self.transposed else (*stack, batch, rows, k)
        index = {"index": Tensor((1,), "i32")} if self.layers else {}
        if self.format:
            return packed_tensors(self.format, tuple(outer), length) | index
        return {"values": Tensor((*outer, length), self.kind)} | index

    def __str__(self) -> str:
        return self.kind + "T" * self.transposed + (f"_of{self.layers}" if self.layers else "")


@dataclass(frozen=True)
class Matmul:
    """y[batch, m, n] = Σₖ a[batch, m, k] × b[batch, n, k], then × a's and × b's row factors.

    In a call, if only one operand is packed, it is `b`. If that is transposed, `a` is dense.
    """

    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand

    @property
    def name(self) -> str:
        return f"matmul_{self.a}_{self.b}_{self.batch}x{self.m}x{self.n}x{self.k}"

    @property
    def operands(self) -> dict[str, Tensor]:
        return {
            f"{side}_{part}": tensor
            for side, operand, rows in (("a", self.a, self.m), ("b", self.b, self.n))
            for part, tensor in operand.tensors(self.batch, rows, self.k).items()
        }

    @property
    def results(self) -> list[Tensor]:
        return [Tensor((self.batch, self.m, self.n), "f32")]


@dataclass(frozen=True)
class Quantize:
    """Values, each row's tensor scale and, if stochastic, noise; to codes and scales."""

    rows: int
    length: int
    kind: str
    rule: str
    stochastic: bool

    @property
    def format(self) -> Format:
        return FORMATS[self.kind]

    @property
    def name(self) -> str:
        rule = self.rule + "_stochastic" * self.stochastic
        return f"quantize_{self.kind}_{rule}_{self.rows}x{self.length}"

    @property
    def operands(self) -> dict[str, Tensor]:
        shape = (self.rows, self.length)
        noise = {"noise": Tensor(shape, "i32")} if self.stochastic else {}
        return {"x": Tensor(shape, "f32"), "tensor_scales": Tensor((self.rows,), "f32")} | noise

    @property
    def results(self) -> list[Tensor]:
        packed = packed_tensors(self.format, (self.rows,), self.length)
        return [packed["values"], packed["scales"]]


@dataclass(frozen=True)
class Dequantize:
    """Codes, scales and factor bits to values."""

    rows: int
    length: int
    kind: str

    @property
    def format(self) -> Format:
        return FORMATS[self.kind]

    @property
    def name(self) -> str:
        return f"dequantize_{self.kind}_{self.rows}x{self.length}"

    @property
    def operands(self) -> dict[str, Tensor]:
        packed = packed_tensors(self.format, (self.rows,), self.length)
        return {f"x_{part}": tensor for part, tensor in packed.items()}

    @property
    def results(self) -> list[Tensor]:
        return [Tensor((self.rows, self.length), "f32")]


Problem = Matmul | Quantize | Dequantize
