"""One dispatch: per-thread code, wrapped as an executable that IREE only lowers."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxmx.kernels import builder
from jaxmx.kernels.builder import WIDTHS, Buffer, Value, emit
from jaxmx.kernels.cuda.ptx import WARP, Pointer
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Tensor

FLAT_THREADS = 128

EXECUTABLE = """hal.executable.source private @{name} {{
hal.executable.export public @{name} ordinal(0) layout({layout})
    count(%device: !hal.device) -> (index, index, index) {{
  %blocks = arith.constant {blocks} : index
  %one = arith.constant 1 : index
  hal.return %blocks, %one, %one : index, index, index
}}
builtin.module {{
func.func @{name}() attributes {{translation_info = #iree_codegen.translation_info<
    pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1] subgroup_size = 32>}} {{
{body}
return
}}
}}
}}"""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unravel(number: Value, shape: Sequence[int]) -> list[Value]:
    """`number` as a row-major position in `shape`. The first part is not wrapped."""
    position = []
    for size in reversed(shape[1:]):
        position.append(number % size)
        number = number // size
    return [number, *reversed(position)]


class Kernel:
    """What a thread knows: where it is, and where the operands and results are."""

    results: list[Named]  # set when the kernel ends

    def __init__(self, operands: Sequence[Named], results: Sequence[Tensor], threads: int) -> None:
        binding = "#hal.pipeline.binding<storage_buffer{}>"
        bindings = [binding.format(", ReadOnly")] * len(operands) + [binding.format("")] * len(
            results
        )
        self.layout = f"#hal.pipeline.layout<bindings = [{', '.join(bindings)}]>"
        tensors = [operand.tensor for operand in operands] + list(results)
        pointers = [self._bind(number, tensor) for number, tensor in enumerate(tensors)]
        self.inputs = dict(zip(operands, pointers, strict=False))
        self.outputs = pointers[len(operands) :]
        self.block = emit("hal.interface.workgroup.id[0] : index", "index").to("i32")
        self.thread = emit("gpu.thread_id x", "index").to("i32")
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        self.thread_in_grid = self.block * threads + self.thread

    def _bind(self, number: int, tensor: Tensor) -> Pointer:
        size = math.prod(tensor.shape) * WIDTHS[tensor.element] // 8
        memref = Buffer("", "i8", size, "#gpu.address_space<global>").type
        operation = f"hal.interface.binding.subspan layout({self.layout}) binding({number}) : $T"
        return _address(emit(operation, memref), "i64")

    def shared(self, size: int) -> Pointer:
        memref = Buffer("", "i8", size, "#gpu.address_space<workgroup>").type
        return _address(emit("memref.alloc() alignment = 128 : $T", memref), "i32")


def _address(memref: Value, width: str) -> Pointer:
    operation = f"memref.extract_aligned_pointer_as_index {memref} : {memref.type} -> index"
    return Pointer(emit(operation, "index").to(width, unsigned=True))


@contextlib.contextmanager
def dispatch(
    launcher: Launcher,
    role: str,
    operands: Sequence[Named],
    results: Sequence[Tensor],
    blocks: int,
    threads: int,
) -> Iterator[Kernel]:
    """Write a kernel's body inside the `with`; its `results` are there afterwards."""
    name = f"{launcher.problem.name}_{role}"
    with builder.body() as lines:
        kernel = Kernel(operands, results, threads)
        yield kernel
    executable = EXECUTABLE.format(
        name=name, layout=kernel.layout, blocks=blocks, threads=threads, body="\n".join(lines)
    )
    kernel.results = launcher.dispatch(name, executable, operands, results)


def flat_dispatch(
    launcher: Launcher, role: str, operands: Sequence[Named], results: Sequence[Tensor], count: int
) -> contextlib.AbstractContextManager[Kernel]:
    """A dispatch of at least `count` threads that share nothing beyond their warp."""
    return dispatch(launcher, role, operands, results, ceil_div(count, FLAT_THREADS), FLAT_THREADS)
