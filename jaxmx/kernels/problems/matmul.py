"""The matmul, and its operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jaxmx.formats import FORMATS, Format
from jaxmx.kernels.problems.common import Shapes, Tensor, packed_tensors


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

    def length(self, values: Sequence[int]) -> int:
        """k, from the shape of its values. Packed rows count with their padding."""
        if self.transposed:
            return values[-2]
        return values[-1] * 8 // self.format.element.bits if self.format else values[-1]

    def __str__(self) -> str:
        return self.kind + "T" * self.transposed + (f"_of{self.layers}" if self.layers else "")


@dataclass(frozen=True)
class Matmul:
    """y[batch, m, n] = Σₖ a[batch, m, k] × b[batch, n, k], then × a's and × b's row factors.

    In a call, if only one operand is packed, it is `b`. If that is transposed, `a` is dense.
    """

    target: ClassVar[str] = "jaxmx.matmul"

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

    @property
    def settings(self) -> dict[str, Any]:
        return {
            name: {"kind": side.kind, "transposed": side.transposed, "stacked": bool(side.layers)}
            for name, side in (("a", self.a), ("b", self.b))
        }

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        sides, lengths = [], []
        for name in ("a", "b"):
            stored, values = settings[name], operands[0]
            layers = values[0] if stored.get("stacked") else None
            side = Operand(stored["kind"], stored["transposed"], layers)
            sides.append(side)
            lengths.append(side.length(values))
            operands = operands[len(side.tensors(1, 1, 1)) :]
        batch, m, n = results[0]
        # A packed row is padded with zeros to whole blocks, so the shorter length loses nothing.
        return cls(batch, m, n, min(lengths), *sides)
