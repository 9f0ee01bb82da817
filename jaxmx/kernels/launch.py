"""The function that stands in for a custom call, and the dispatches inside it."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmx.kernels.problems import Problem, Tensor


class Named(NamedTuple):
    """A tensor inside the function."""

    name: str
    tensor: Tensor


class Launcher:
    """Builds `func.func private @<problem.name>`, beside the executables that it dispatches."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.operands = [Named(f"%arg{i}", tensor) for i, tensor in enumerate(problem.operands)]
        self.executables: list[str] = []
        self.lines: list[str] = []

    def dispatch(
        self, name: str, executable: str, operands: Sequence[Named], results: Sequence[Tensor]
    ) -> list[Named]:
        """Run `@name::@name`, whose text is `executable`."""
        self.executables.append(executable)
        named = [Named(f"%t{len(self.lines)}_{i}", tensor) for i, tensor in enumerate(results)]
        self.lines.append(
            f"{_names(named)} = flow.dispatch @{name}::@{name}({_names(operands)}) "
            f": ({_types(operands)}) -> ({_types(named)})"
        )
        return named

    def swap_last_axes(self, matrices: Named) -> Named:
        """Transpose each matrix of a stack."""
        (batch, rows, columns), element = matrices.tensor
        result = Named(f"%t{len(self.lines)}", Tensor((batch, columns, rows), element))
        operation = f"transpose {matrices.name}, dims = [0, 2, 1]"
        if 1 in (rows, columns):
            operation = f"reshape {matrices.name}"
        types = f"({matrices.tensor}) -> {result.tensor}"
        self.lines.append(f"{result.name} = stablehlo.{operation} : {types}")
        return result

    def finish(self, results: Sequence[Named]) -> str:
        arguments = ", ".join(f"{name}: {tensor}" for name, tensor in self.operands)
        header = f"func.func private @{self.problem.name}({arguments}) -> ({_types(results)}) {{"
        footer = f"return {_names(results)} : {_types(results)}\n}}"
        return "\n".join([*self.executables, header, *self.lines, footer])


def _names(values: Sequence[Named]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Named]) -> str:
    return ", ".join(str(value.tensor) for value in values)
