"""A schedule, cut into the custom calls that XLA makes: one for each unbroken run of launches."""

import functools
import itertools
import json
from typing import Any, NamedTuple

from jaxmx.compiler.libraries import Library
from jaxmx.kernels import cpu, stored_calls
from jaxmx.kernels.launch import Array, Launch, Schedule, Transpose
from jaxmx.kernels.problems import Problem
from jaxmx.targets import Target

TARGET_NAME = "jaxmx.kernel"


class Call(NamedTuple):
    """XLA allocates all `results`, which include what one launch leaves for the next."""

    name: str  # the last launch's, and a digest of the code
    library: Library
    launches: list[Launch]
    arguments: list[Array]
    results: list[Array]


def describe(problem: Problem) -> str:
    """What another process needs in order to generate the same kernel."""
    operands, results = problem.operands.values(), problem.results
    shapes = ([tensor.shape for tensor in tensors] for tensors in (operands, results))
    return json.dumps([*stored_calls.to_call(problem), *shapes])


@functools.lru_cache(maxsize=256)
def generate(description: str, target: Target) -> tuple[Schedule, list[Call | Transpose]]:
    schedule = cpu.generate(stored_calls.from_call(*json.loads(description)), target)
    steps: list[Call | Transpose] = []
    for is_launch, group in itertools.groupby(schedule.steps, lambda x: isinstance(x, Launch)):
        run: list[Any] = list(group)
        steps += [_as_call(run, target)] if is_launch else run
    return schedule, steps


def _as_call(launches: list[Launch], target: Target) -> Call:
    results = [binding.array for launch in launches for binding in launch.outputs]
    read = dict.fromkeys(binding.array for launch in launches for binding in launch.inputs)
    arguments = [array for array in read if array not in results]
    library = Library(launches, target)
    return Call(f"{launches[-1].name}_{library.digest[:32]}", library, launches, arguments, results)
