"""What this machine can do at most: bytes a second from memory, and f32 multiply-adds a second."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxmx.kernels.builder import Buffer, Value, constant, fma, fold
from jaxmx.kernels.cpu.isa import instruction_set
from jaxmx.kernels.cpu.kernel import launch, prefetch
from jaxmx.kernels.launch import Schedule
from jaxmx.kernels.problems import Tensor
from jaxmx.lowering.iree.adapter import as_function
from jaxmx.lowering.iree.compiling import compile_module
from jaxmx.runtime.choosing import device_for
from jaxmx.runtime.executable import Module
from jaxmx.runtime.stages import flat_function
from jaxmx.targets import get_target

WORKGROUPS = 64
MEMORY_VALUES = 1 << 26
CHAINS, CHAIN_LENGTH = 12, 1 << 16


def _compiled(size: int, emit: Callable[..., None]) -> Callable[[], object]:
    target = get_target("cpu")
    lanes = instruction_set(target).lanes
    schedule = Schedule("main", {"x": Tensor((size,), "f32")})
    result = Tensor((WORKGROUPS * lanes,), "f32")
    with launch(schedule, "probe") as kernel:
        x, y = kernel.read(schedule.operands["x"]), kernel.output(result)
        emit(x, y, kernel.workgroup(0, WORKGROUPS), lanes)
    schedule.results = kernel.results
    text = as_function(schedule, target).replace("func.func private @main", "func.func @main")
    module = Module(compile_module(text, target), device_for(target), work=float("inf"))
    x = jnp.ones(size, jnp.float32)
    run = flat_function(module, "main", [x.aval], [x.aval.update(shape=result.shape)])
    return lambda: run([x])


def memory_probe() -> tuple[Callable[[], object], int]:
    """A call that sums 256 MiB, and the bytes that it reads."""

    def emit(x: Buffer, y: Buffer, group: Value, lanes: int) -> None:
        each = MEMORY_VALUES // WORKGROUPS

        def add(position, totals):
            for line in range(0, 64, 16):
                prefetch(x, position + (1024 + line))
            return [total + x.load(position + i * lanes, lanes) for i, total in enumerate(totals)]

        zeros = [constant(0, "f32", lanes)] * (64 // lanes)
        totals = fold(group * each, (group + 1) * each, 64, zeros, add)
        y.store(sum(totals[1:], totals[0]), group * lanes)

    return _compiled(MEMORY_VALUES, emit), 4 * MEMORY_VALUES


def multiply_add_probe() -> tuple[Callable[[], object], int]:
    """A call that runs independent chains of multiply-adds in registers, and how many it does."""

    def emit(x: Buffer, y: Buffer, group: Value, lanes: int) -> None:
        a, *starts = (x.load(i * lanes, lanes) for i in range(CHAINS + 1))
        totals = fold(0, CHAIN_LENGTH, 1, starts, lambda _, totals: [fma(a, a, t) for t in totals])
        y.store(sum(totals[1:], totals[0]), group * lanes)

    lanes = instruction_set(get_target("cpu")).lanes
    return _compiled(256, emit), WORKGROUPS * CHAINS * CHAIN_LENGTH * lanes
