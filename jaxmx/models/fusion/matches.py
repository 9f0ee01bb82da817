"""A match, and turning its terms into a problem's formulas."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxmx.kernels.cpu.merging import MOST_BINDINGS
from jaxmx.kernels.problems import Problem, Tensor
from jaxmx.kernels.problems.formulas import REDUCTIONS, Formula, Step
from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion.graph import Node
from jaxmx.models.fusion.reading import elements, has_plain_shape
from jaxmx.models.fusion.terms import Mismatch, Term, row_numbers

# A launch has a limit on its bindings, and needs some for a matmul's operands and for its result.
MOST_ARRAYS = MOST_BINDINGS - 10


class Match(NamedTuple):
    what: str
    problem: Problem
    operands: Sequence[Any]  # variables, in the problem's order
    results: Sequence[Any]
    nodes: Collection[Node]
    products: int


class Numbering:
    """Gives numbers to the arrays that some terms read, and after them to a match's `results`."""

    def __init__(self, terms: Iterable[Term], results: Sequence[Any] = ()) -> None:
        self.variables = [x for x in arrays_read(terms) if x not in results]
        self._numbers = {x: number for number, x in enumerate([*self.variables, *results])}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(x.aval.shape, elements(x)[0]) for x in self.variables)

    def view(self, view: View) -> View:
        shifts = tuple(shift._replace(array=self._numbers[shift.array]) for shift in view.shifts)
        return view._replace(array=self._numbers.get(view.array), shifts=shifts)

    def formula(self, term: Term) -> Formula:
        if len(arrays_read([term])) > MOST_ARRAYS:
            raise Mismatch(f"it reads more than {MOST_ARRAYS} arrays")
        numbers = {part: number for number, part in enumerate(term.parts())}
        return tuple(
            Step(
                part.operation,
                part.element,
                tuple(numbers[argument] for argument in part.arguments),
                self.view(part.views[0]) if part.operation == "read" else None,
                part.number if part.operation == "constant" else 0,
            )
            for part in numbers
        )


def arrays_read(terms: Iterable[Term]) -> list[Any]:
    views = [part.views[0] for term in terms for part in term.find("read")]
    starts = [shift.array for view in views for shift in view.shifts]
    return list(dict.fromkeys([*(view.array for view in views if view.array), *starts]))


def as_rows(term: Term, rows: int, length: int) -> Term:
    """A term as `[rows, length]`, if all of its reductions run along those rows."""
    term = term.reshape((rows, length))
    for part in term.parts():
        is_misplaced = part.operation in REDUCTIONS and (
            part.number != length or part.views != (row_numbers(rows, length),)
        )
        if is_misplaced or any(view.shape != (rows, length) for view in part.views):
            raise Mismatch("a reduction runs along other axes")
    return term


def reads_along_rows(term: Term) -> bool:
    """Whether a kernel can load whole vectors, and need not gather them."""
    views = (part.views[0] for part in term.find("read") if part.views[0].array)
    return all(view.axes[-1][-1][1] in (0, 1) for view in views if view.axes[-1])


def result_tensor(variable: Any, shape: Sequence[int]) -> Tensor:
    stored, computed = elements(variable)
    if computed != "f32":
        raise Mismatch("its result is no float")
    if not has_plain_shape(variable.aval):
        raise Mismatch("its result is too large")
    return Tensor(tuple(shape), stored)
