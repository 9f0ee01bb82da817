"""What the matmul loops need from an arithmetic, be it floating-point or integer.

The loops walk k in steps. Operand `a` is first prepared, as one record of i32 words for each row
and step, in the form that the arithmetic likes. Operand `b` is read as it is stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jaxmx.kernels.builder import Buffer, Value
from jaxmx.kernels.cpu.kernel import Kernel
from jaxmx.kernels.launch import Parts

# Each takes a row, a step, and how many of that step's elements exist.
Prepare = Callable[[Value, Value, int], Sequence[Value]]
ReadRow = Callable[[Value, Value, int], Any]
# The same for a register's width of rows, which may reach past the last that is also given.
ReadColumns = Callable[[Value, Value, Value, int], Sequence[Value]]
# A tile's operands: `column(i)` loads word i of many rows' records, as the registers of a tile row,
# and `word(row, i)` broadcasts word i of one row's record. Its totals are in row-major order.
Column = Callable[[Any], list[Value]]
Word = Callable[[int, Any], Value]


class Arithmetic(Protocol):
    step: int  # elements
    record: int  # words

    def preparer(self, kernel: Kernel, a: Parts[Buffer]) -> Prepare:
        """A function that gives a record's words, as a few vectors."""
        ...


class StreamingArithmetic(Arithmetic, Protocol):
    """A register holds one row's partial sums."""

    lift: int  # unless 0, the sums are 2**lift times too large and may overflow: see `lifted`

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow: ...

    def accumulate(self, total: Value, weights: Any, records: Buffer, position: Value) -> Value: ...


class BroadcastArithmetic(Arithmetic, Protocol):
    """A register holds the sums of neighbouring rows of `a`, each in a run of lanes."""

    runs: tuple[int, ...]  # the lengths of run that it can work with
    tile_vectors: int
    tile_rows: int

    def reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadRow: ...

    def multiply(
        self, totals: list[Value], rows: int, column: Column, word: Word, run: int
    ) -> list[Value]:
        """Add one step to a tile's totals. The columns are of `a`, and the words of `b`."""
        ...


class PanelArithmetic(Arithmetic, Protocol):
    """A register holds the sums of neighbouring rows of `b`."""

    depth: int  # vectors of the panel for each step and register
    tile_vectors: int
    tile_rows: int

    def column_reader(self, kernel: Kernel, b: Parts[Buffer]) -> ReadColumns: ...

    def multiply(self, totals: list[Value], rows: int, column: Column, word: Word) -> list[Value]:
        """Add one step to a tile's totals. The columns are of `b`, and the words of `a`."""
        ...
