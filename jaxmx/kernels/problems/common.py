"""What every problem is made of."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from jaxmx.formats import Format

Shapes = Sequence[Sequence[int]]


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


class Problem(Protocol):
    """A hashable value. Equal problems have the same name, and others have different names."""

    target: ClassVar[str]  # of its custom call

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def operands(self) -> dict[str, Tensor]:
        """In the order that a call passes them."""
        ...

    @property
    def results(self) -> list[Tensor]: ...

    @property
    def settings(self) -> dict[str, Any]:
        """What a stored call holds, as JSON: all that its types do not give."""
        ...

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self: ...
