"""How a matmul is shared out among blocks and warps.

The *weights* are the operand that is packed, or else the larger one. They are mma's A operand, so
their rows are a tile's rows, and each is read by one warp. The other operand's rows are *columns*.
"""

from dataclasses import dataclass

from jaxmx.kernels.cuda.kernel import ceil_div
from jaxmx.kernels.cuda.ptx import WARP
from jaxmx.kernels.cuda.rows import PIECES_IN_STEP

MMA_ROWS, MMA_COLUMNS = 16, 8
WARP_ROWS = 2 * MMA_ROWS

# Up to here a matmul is bound by memory, and the columns' fragments come through the cache.
FEW_COLUMNS = 16
# Column tiles in a block. With 16, some operands make ptxas spill.
NARROW_TILES, WIDE_TILES = 8, 12
# About the multiprocessors of the largest card: an RTX 4090 has 128.
FULL_GRID = 128
# A split costs another launch, so each part must keep this many steps for every warp.
LEAST_ITERATIONS = 4


@dataclass(frozen=True)
class Plan:
    batch: int
    rows: int
    columns: int
    piece: int
    row_warps: int  # warps of a block with different rows
    step_warps: int  # warps of a block with the same rows, which take steps in turn
    column_tiles: int  # mma tiles across a block
    splits: int  # blocks that share one sum
    iterations: int  # steps that a warp takes

    @property
    def has_few_columns(self) -> bool:
        return self.columns <= FEW_COLUMNS

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.step_warps

    @property
    def pairs(self) -> int:
        """The registers that a decoded piece fills."""
        return self.piece // 2

    @property
    def steps(self) -> int:
        return self.splits * self.iterations * self.step_warps

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.columns, self.column_tiles * MMA_COLUMNS)

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """Column blocks vary fastest, so that blocks that run together share weights in L2."""
        row_blocks = ceil_div(self.rows, self.row_warps * WARP_ROWS)
        return self.batch, self.splits, row_blocks, self.column_blocks


def plan_matmul(batch: int, rows: int, columns: int, length: int, piece: int) -> Plan:
    steps = ceil_div(length, piece * PIECES_IN_STEP)
    row_groups, tiles = ceil_div(rows, WARP_ROWS), ceil_div(columns, MMA_COLUMNS)
    if columns <= FEW_COLUMNS:
        # Two warps on one step share the columns in L1, which halves what they ask of L2.
        row_warps = 2 if columns > 4 and row_groups >= 2 * FULL_GRID else 1
        step_warps = min(8 // row_warps, steps)
        column_blocks = 1
    else:
        row_warps, step_warps = min(4, row_groups), 1
        # A wide block needs the registers that a long piece takes, and a grid that stays full.
        wide_blocks = batch * row_groups // row_warps * (tiles // WIDE_TILES)
        is_wide = piece <= 16 and wide_blocks >= 2 * FULL_GRID
        column_blocks = ceil_div(tiles, WIDE_TILES if is_wide else NARROW_TILES)

    blocks = batch * ceil_div(row_groups, row_warps) * column_blocks
    blocks_wanted = FULL_GRID * 8 // (row_warps * step_warps)
    splits = 1 if blocks >= FULL_GRID else blocks_wanted // blocks
    iterations = ceil_div(steps, step_warps)
    iterations = ceil_div(iterations, max(1, min(splits, iterations // LEAST_ITERATIONS)))
    splits = ceil_div(steps, iterations * step_warps)
    column_tiles = ceil_div(tiles, column_blocks)
    return Plan(
        batch, rows, columns, piece, row_warps, step_warps, column_tiles, splits, iterations
    )
