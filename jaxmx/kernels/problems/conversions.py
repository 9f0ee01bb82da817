"""From values to blocks, and back."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jaxmx.formats import FORMATS, Format
from jaxmx.kernels.problems.common import Shapes, Tensor, packed_tensors


@dataclass(frozen=True)
class Quantize:
    """Values, each row's tensor scale and, if stochastic, noise; to codes and scales."""

    target: ClassVar[str] = "jaxmx.quantize"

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

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "rule": self.rule, "stochastic": self.stochastic}

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        rows, length = operands[0]
        return cls(rows, length, settings["kind"], settings["rule"], settings["stochastic"])


@dataclass(frozen=True)
class Dequantize:
    """Codes, scales and factor bits to values."""

    target: ClassVar[str] = "jaxmx.dequantize"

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

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind}

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        rows, length = results[0]
        return cls(rows, length, settings["kind"])
