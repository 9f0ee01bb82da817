"""One CPU dispatch: its buffers, its grid of workgroups, its stack and its constant tables."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxmx.kernels import builder
from jaxmx.kernels.builder import Buffer, Value, fresh_name, index, write
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Tensor

CACHE_LINE = 64
# IREE's worker threads have 128 KiB of stack, and it refuses a kernel that takes over 32 KiB.
STACK_BYTES = 32 * 1024
# Enough workgroups to balance many cores, but none so small that starting it shows.
MOST_WORKGROUPS = 64
# IREE's threads claim this many workgroups at a time from a grid of at least twice as many.
CLAIMED_TOGETHER = 8
_ELEMENTS = {"uint8": "i8", "uint16": "i16", "float32": "f32"}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def share(items: int, least: int) -> int:
    """How many of `items` each workgroup takes: `least` or more, and all nearly the same."""
    workgroups = max(1, min(items // max(least, 1), MOST_WORKGROUPS))
    # An odd count would leave one of two, four or eight cores waiting for the last.
    return ceil_div(items, 1 << workgroups.bit_length() - 1)


class Kernel:
    """The body being written. `inputs` and `outputs` are flat views of the dispatch's tensors."""

    def __init__(self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.name = name
        buffers = [self._bind(place, t) for place, t in enumerate([*operands, *results])]
        self.inputs, self.outputs = buffers[: len(operands)], buffers[len(operands) :]
        self.grid = [1, 1]  # IREE counts a third axis in only 16 bits, so there is none
        self.globals: list[str] = []
        self.results: list[Named] = []  # set once the kernel is dispatched

    @staticmethod
    def _bind(place: int, tensor: Tensor) -> Buffer:
        element = "i16" if tensor.element == "bf16" else tensor.element
        buffer = Buffer(fresh_name(), element, math.prod(tensor.shape))
        source = f"%binding{place}[{index(0)}] : !stream.binding"
        write(f"{buffer.name} = stream.binding.subspan {source} -> {buffer.type}")
        return buffer

    def workgroup(self, axis: int, count: int) -> Value:
        """Run `count` workgroups along a grid axis, and return this one's number."""
        self.grid[axis] = count
        return Value(f"%workgroup{axis}", "index")

    def spread(self, axis: int, items: int, least: int) -> tuple[Value, Value]:
        """Share a range among the workgroups along an axis. Returns this one's start and stop."""
        each = share(items, least)
        start = self.workgroup(axis, ceil_div(items, each)) * each
        return start, builder.minimum(start + each, items)

    def stack(self, element: str, size: int) -> Buffer:
        buffer = Buffer(fresh_name(), element, size)
        write(f"{buffer.name} = memref.alloca() alignment = {CACHE_LINE} : {buffer.type}")
        return buffer

    def table(self, values: np.ndarray) -> Buffer:
        buffer = Buffer(fresh_name(), _ELEMENTS[values.dtype.name], values.size)
        symbol = f"@{self.name}_table{len(self.globals)}"
        self.globals.append(
            f'memref.global "private" constant {symbol} : {buffer.type} = '
            f'dense<"0x{values.tobytes().hex()}"> alignment = {CACHE_LINE}'
        )
        write(f"{buffer.name} = memref.get_global {symbol} : {buffer.type}")
        return buffer


def prefetch(buffer: Buffer, position: Any) -> None:
    """Ask for a line in L2. This is only a hint, so it may point past the end."""
    place = f"{buffer.name}[{index(position)}]"
    write(f"memref.prefetch {place}, read, locality<2>, data : {buffer.type}")


@contextlib.contextmanager
def dispatch(
    launcher: Launcher, stage: str, operands: Sequence[Named], results: Sequence[Tensor]
) -> Iterator[Kernel]:
    """Write a kernel inside the block, and dispatch it at the end."""
    name = f"{launcher.problem.name}_{stage}"
    with builder.body() as lines:
        kernel = Kernel(name, [operand.tensor for operand in operands], results)
        yield kernel
    bindings = (f"%binding{i}: !stream.binding" for i in range(len(operands) + len(results)))
    # With empty workgroups in between, a claim holds one real one, and a late thread gets less.
    spacing = CLAIMED_TOGETHER if math.prod(kernel.grid) >= 2 * CLAIMED_TOGETHER else 1
    grid = [kernel.grid[0] * spacing, kernel.grid[1], 1]
    executable = [
        f"stream.executable private @{name} {{",
        f"stream.executable.export public @{name} workgroups() -> (index, index, index) {{",
        *(f"%count{axis} = arith.constant {n} : index" for axis, n in enumerate(grid)),
        "stream.return %count0, %count1, %count2 : index, index, index\n}",
        "builtin.module {",
        *kernel.globals,
        f"func.func @{name}({', '.join(bindings)}) {{",
        "%place = stream.dispatch.workgroup.id[0] : index",
        "%workgroup1 = stream.dispatch.workgroup.id[1] : index",
        f"%spacing = arith.constant {spacing} : index",
        "%workgroup0 = arith.divui %place, %spacing : index",
        "%start = arith.muli %workgroup0, %spacing : index",
        "%is_real = arith.cmpi eq, %place, %start : index",
        "scf.if %is_real {",
        *lines,
        "}\nreturn\n}\n}\n}",
    ]
    kernel.results = launcher.dispatch(name, "\n".join(executable), operands, results)
