"""How attention is cut up: into workgroups, and into blocks that fit on the stack."""

from typing import NamedTuple

from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import ceil_div
from jaxmx.kernels.problems.attention import Attention
from jaxmx.targets import MOST_STACK_BYTES

# Up to this many queries cannot pay for laying out a block of keys anew.
FEW_ROWS = 6
TILE_ROWS = 6
MOST_ROWS = 96
# With fewer workgroups than this, the keys are shared out too.
ENOUGH_WORKGROUPS = 6


class Plan(NamedTuple):
    problem: Attention
    isa: InstructionSet
    rows: int  # in a workgroup
    block: int  # keys
    parts: int  # workgroups that take turns with the blocks of the same rows
    depth: int  # of a query and a key, and `width` of a value, padded to whole registers
    width: int

    @classmethod
    def choose(cls, problem: Attention, isa: InstructionSet) -> "Plan":
        (heads, rows, _), (_, keys, _) = problem.queries.shape, problem.keys.shape
        depth, width = (padded(x.shape[2], isa.lanes) for x in (problem.keys, problem.values))
        block = min(64 if max(depth, width) <= 128 else 32, padded(keys, isa.lanes))
        if rows > FEW_ROWS:
            room = MOST_STACK_BYTES // 4 - block * max(depth, width) - 32 * isa.lanes
            most = min(room // (depth + width + block + 2 * isa.lanes + 2), MOST_ROWS)
            groups = ceil_div(rows, most // TILE_ROWS * TILE_ROWS)
            each = padded(ceil_div(rows, groups), TILE_ROWS)
        else:
            each = rows
        wanted = ceil_div(ENOUGH_WORKGROUPS, heads * ceil_div(rows, each))
        parts = min(1 << (wanted - 1).bit_length(), max(keys // (2 * block), 1))
        return cls(problem, isa, each, block, parts, depth, width)

    @property
    def keys(self) -> int:
        return self.problem.keys.shape[1]

    @property
    def part_size(self) -> int:
        """What a part leaves for each row: its sums, then a register each of peak and total."""
        return self.width + 2 * self.isa.lanes


def padded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
