"""Running a schedule's launches once for each of many pieces, all in one grid.

Each piece has its own layer of every array that those launches make. So any strategy can multiply
pieces whose operands are found only when the kernel runs.
"""

import dataclasses
import re
from collections.abc import Callable

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Value
from jaxmx.kernels.cpu.kernel import Kernel
from jaxmx.kernels.launch import Array, Launch, Schedule, Transpose, workgroup_number
from jaxmx.kernels.problems import Tensor

# What arrays can be numbered by: the piece's number, and that divided by `sharing`.
PIECE, SHARED = "%piece", "%shared"


class _Pieces(Schedule):
    """The steps of one piece."""

    def __init__(self, whole: Schedule, count: int) -> None:
        super().__init__(whole.name, {})
        self._whole, self._count = whole, count

    def new_array(self, tensor: Tensor) -> Array:
        stack = self._whole.new_array(tensor._replace(shape=(self._count, *tensor.shape)))
        return dataclasses.replace(stack, numbered_by=PIECE)

    def swap_last_axes(self, matrices: Array) -> Array:
        (*outer, rows, columns), element = matrices.layer
        result = self.new_array(Tensor((*outer, columns, rows), element))
        self.steps.append(Transpose(matrices.whole, result.whole))
        return result


def repeat(
    schedule: Schedule,
    count: int,
    solve: Callable[[Schedule], Array],
    *,
    sharing: int = 1,
    skipping: Array | None = None,
) -> Array:
    """The stack of what `solve` gives for each piece. One whose `skipping` is negative is unset."""
    pieces = _Pieces(schedule, count)
    result = solve(pieces)
    for step in pieces.steps:
        if isinstance(step, Launch):
            step = _repeated(schedule, step, count, sharing, skipping)
        schedule.steps.append(step)
    return result.whole


def _repeated(
    schedule: Schedule, launch: Launch, count: int, sharing: int, skipping: Array | None
) -> Launch:
    across, down = launch.grid
    with builder.body() as lines:
        kernel = Kernel(schedule, launch.name)
        piece = workgroup_number(1) // down
        _define(PIECE, piece)
        _define(SHARED, piece // sharing)
        _define("%within", workgroup_number(1) % down)
        is_wanted = kernel.read(skipping).load(piece) >= 0 if skipping else piece >= 0
        builder.write(f"scf.if {is_wanted} {{")
    # The launch's own values are numbered from zero too.
    opening = re.sub(r"%v(?=\d)", "%opening", "\n".join(lines))
    body = launch.body.replace(workgroup_number(1).name, "%within")
    return dataclasses.replace(
        launch,
        body=f"{opening}\n{body}\n}}",
        grid=(across, down * count),
        inputs=tuple(dict.fromkeys([*launch.inputs, *kernel.inputs.values()])),
    )


def _define(name: str, value: Value) -> None:
    builder.write(f"{name} = arith.addi {value}, {builder.index(0)} : index")
