"""A warp's share of a matmul: 32 rows of the weights against some columns, summed in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Value, constant, minimum
from jaxmx.kernels.cuda import ptx
from jaxmx.kernels.cuda.kernel import Kernel, unravel
from jaxmx.kernels.cuda.plan import MMA_COLUMNS, MMA_ROWS, WARP_ROWS, Plan
from jaxmx.kernels.cuda.rows import PIECES_IN_STEP, Matrix
from jaxmx.kernels.launch import Array
from jaxmx.kernels.problems import Tensor

# The pairs that one 16-byte load or one ldmatrix gives a thread, which feed two mma.
FRAGMENT_PAIRS = 4

# From a column tile and the number of a pair to that pair and the next three.
Fragments = Callable[[int, int], Sequence[Value]]


class Output(NamedTuple):
    """Where the sums go, as `[splits, batch, ...]`, and the factors that they take on the way."""

    tensor: Tensor
    row_stride: int
    column_stride: int
    row_factors: Array | None = None
    column_factors: Array | None = None

    @property
    def factors(self) -> list[Array]:
        return [factors for factors in (self.column_factors, self.row_factors) if factors]


def load_factor(
    kernel: Kernel, factors: Array | None, batch: Value, position: Value
) -> Value | None:
    if factors is None:
        return None
    count = factors.tensor.shape[-1]
    address = kernel.inputs[factors].at(batch * count + minimum(position, count - 1), 4)
    return ptx.load(address, 4)[0].view("f32")


def scaled(total: Value, *factors: Value | None) -> Value:
    for factor in factors:
        total = total if factor is None else total * factor
    return total


class WarpTile:
    def __init__(self, kernel: Kernel, plan: Plan, weights: Matrix) -> None:
        self.kernel, self.plan = kernel, plan
        self.batch, self.split, row_block, self.column_block = unravel(kernel.block, plan.grid)
        row_warp, self.step_warp = unravel(kernel.warp, (plan.row_warps, plan.step_warps))
        self.group, self.in_group = unravel(kernel.lane, (MMA_COLUMNS, PIECES_IN_STEP))
        first_row = (row_block * plan.row_warps + row_warp) * WARP_ROWS + self.group
        self.rows = [first_row + offset for offset in range(0, WARP_ROWS, MMA_ROWS // 2)]
        self.weights = weights.open(kernel, self.batch, plan.piece)

    def step(self, iteration: Value) -> Value:
        return (
            self.split * self.plan.iterations + iteration
        ) * self.plan.step_warps + self.step_warp

    def piece(self, iteration: Value) -> Value:
        return self.step(iteration) * PIECES_IN_STEP + self.in_group

    def multiply(self, begin_step: Callable[[Value], Fragments]) -> list[Value]:
        """Run the loop over K, with the weights loaded a step ahead. Returns the sums."""
        plan = self.plan
        # A row past the end repeats the last one, and its sums are dropped.
        rows = [minimum(row, plan.rows - 1) for row in self.rows]
        count = len(rows) * 2 * plan.column_tiles

        def load_weights(iteration: Value) -> list[Value]:
            words = self.weights.load(rows, self.piece(iteration), iteration < plan.iterations)
            return [word for row in words for word in row]

        def advance(position: Value, carried: list[Value]) -> list[Value]:
            iteration = position.to("i32")
            fragments = begin_step(iteration)
            upcoming = load_weights(iteration + 1)
            return self._accumulate(carried[:count], carried[count:], fragments) + upcoming

        initial = [constant(0, "f32")] * count + load_weights(constant(0, "i32"))
        return builder.fold(0, plan.iterations, 1, initial, advance)[:count]

    def _accumulate(
        self, sums: list[Value], words: list[Value], fragments: Fragments
    ) -> list[Value]:
        row_words = len(words) // len(self.rows)
        rows = [
            self.weights.pairs(words[at : at + row_words]) for at in range(0, len(words), row_words)
        ]
        tiles = [sums[at : at + 4] for at in range(0, len(sums), 4)]
        for first in range(0, self.plan.pairs, FRAGMENT_PAIRS):
            decoded = [[row(first + i) for i in range(FRAGMENT_PAIRS)] for row in rows]
            for column_tile in range(self.plan.column_tiles):
                columns = fragments(column_tile, first)
                for i in (0, 2):
                    for half, (top, bottom) in enumerate((decoded[:2], decoded[2:])):
                        a, tile = (
                            (top[i], bottom[i], top[i + 1], bottom[i + 1]),
                            2 * column_tile + half,
                        )
                        tiles[tile] = ptx.mma(a, columns[i : i + 2], tiles[tile])
        return [total for tile in tiles for total in tile]

    def store(self, sums: list[Value], output: Output) -> None:
        kernel, plan = self.kernel, self.plan
        first_column = self.column_block * (plan.column_tiles * MMA_COLUMNS) + 2 * self.in_group
        corner = (
            kernel.outputs[0]
            .at(self.split * plan.batch + self.batch, 4 * plan.rows * plan.columns)
            .at(self.rows[0], 4 * output.row_stride)
            .at(first_column, 4 * output.column_stride)
        )
        row_factors = [
            load_factor(kernel, output.row_factors, self.batch, row) for row in self.rows
        ]
        for column_tile in range(plan.column_tiles):
            for odd in (0, 1):
                across = column_tile * MMA_COLUMNS + odd
                column = first_column + across
                column_factor = load_factor(kernel, output.column_factors, self.batch, column)
                for i, row in enumerate(self.rows):
                    total = scaled(
                        sums[8 * column_tile + 2 * i + odd], column_factor, row_factors[i]
                    )
                    offset = i * MMA_ROWS // 2 * output.row_stride + across * output.column_stride
                    inside = (row < plan.rows) & (column < plan.columns)
                    ptx.store(corner + 4 * offset, [total], inside)
