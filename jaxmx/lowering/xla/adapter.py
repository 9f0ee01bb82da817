"""Kernels under XLA: a problem's schedule as custom calls, on one device."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxmx.kernels.launch import Transpose
from jaxmx.kernels.problems import Problem
from jaxmx.lowering import calls
from jaxmx.lowering.xla import loading, schedules
from jaxmx.targets import get_target

# Kernels see only addresses, so codes stay unsigned. XLA would copy an array to bitcast it.
_DTYPES = calls.DTYPES | {"i8": jnp.uint8}


def solve(problem: Problem, operands: Mapping[str, jax.Array]) -> list[jax.Array]:
    description = schedules.describe(problem)
    schedule, steps = schedules.generate(description, get_target("cpu"))
    # Nor do shapes matter to a kernel, and XLA would take bf16 through f32 to reshape it.
    arrays = {x: operands[name] for name, x in schedule.operands.items()}
    assert all(value.size == x.tensor.size for x, value in arrays.items())
    for step in steps:
        if isinstance(step, Transpose):
            arrays[step.result] = arrays[step.source].reshape(step.source.tensor.shape).mT
            continue
        loading.expect(step)
        tensors = [array.tensor for array in step.results]
        types = [jax.ShapeDtypeStruct(x.shape, _DTYPES[x.element]) for x in tensors]
        aliases = {
            step.arguments.index(schedule.overwritten[result]): place
            for place, result in enumerate(step.results)
            if result in schedule.overwritten
        }
        call = jax.ffi.ffi_call(schedules.TARGET_NAME, types, input_output_aliases=aliases)
        results = call(*map(arrays.get, step.arguments), kernel=step.name, problem=description)
        arrays.update(zip(step.results, results, strict=True))
    return [arrays[result] for result in schedule.results]
