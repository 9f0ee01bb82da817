"""What each custom call asks for, the same for every target.

Exports store these fields as JSON, so they are a stored format: add fields only with defaults.
No size is zero, and integers are signless: codes and scales are i8, and factor bits are i32.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import NamedTuple

from jaxmx.formats import FORMATS, Format


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    element: str

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}>"


def mx_tensors(format: Format, rows: tuple[int, ...], length: int) -> list[Tensor]:
    """The codes, scales and factor bits. Elements past `length` are zero."""
    blocks = format.blocks(length)
    return [
        Tensor((*rows, blocks * format.block_bytes), "i8"),
        Tensor((*rows, blocks), "i8"),
        Tensor(rows, "i32"),
    ]


@dataclass(frozen=True)
class Operand:
    """One side of a matmul: `[batch, rows, k]`, or `[batch, k, rows]` if dense and transposed."""

    kind: str  # a format's name, "bf16", or "f32", which the kernel must round to bf16
    transposed: bool = False

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.kind)

    def tensors(self, batch: int, rows: int, k: int) -> list[Tensor]:
        if self.format:
            return mx_tensors(self.format, (batch, rows), k)
        return [Tensor((batch, k, rows) if self.transposed else (batch, rows, k), self.kind)]

    def __str__(self) -> str:
        return self.kind + "T" * self.transposed


@dataclass(frozen=True)
class Matmul:
    """y[batch, m, n] = Σₖ a[batch, m, k] × b[batch, n, k], then × a's and × b's row factors.

    If only one operand is MX, it is `b`.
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
    def operands(self) -> list[Tensor]:
        a = self.a.tensors(self.batch, self.m, self.k)
        return a + self.b.tensors(self.batch, self.n, self.k)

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
    def operands(self) -> list[Tensor]:
        shape = (self.rows, self.length)
        noise = [Tensor(shape, "i32")] * self.stochastic
        return [Tensor(shape, "f32"), Tensor((self.rows,), "f32"), *noise]

    @property
    def results(self) -> list[Tensor]:
        return mx_tensors(self.format, (self.rows,), self.length)[:2]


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
    def operands(self) -> list[Tensor]:
        return mx_tensors(self.format, (self.rows,), self.length)

    @property
    def results(self) -> list[Tensor]:
        return [Tensor((self.rows, self.length), "f32")]


Problem = Matmul | Quantize | Dequantize
CALL_TARGETS: dict[str, type[Problem]] = {
    "jaxmx.matmul": Matmul,
    "jaxmx.quantize": Quantize,
    "jaxmx.dequantize": Dequantize,
}


def to_call(problem: Problem) -> tuple[str, str]:
    """The custom call's target and its configuration."""
    target = next(name for name, kind in CALL_TARGETS.items() if isinstance(problem, kind))
    return target, json.dumps(dataclasses.asdict(problem))


def from_call(target: str, configuration: str) -> Problem:
    fields = json.loads(configuration)
    for name, value in fields.items():
        if isinstance(value, dict):
            fields[name] = Operand(**value)
    return CALL_TARGETS[target](**fields)
