"""Expressions over views of arrays: a formula while it is being matched.

A reshape, transpose or broadcast leaves no term of its own. It changes the views beneath it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmx.kernels.problems.formulas import REDUCTIONS
from jaxmx.kernels.problems.views import View

ROUNDINGS = ("to_bf16", "to_f16")


class Mismatch(Exception):
    """A candidate cannot be fused. The message says why, for `explain`."""


@dataclasses.dataclass(frozen=True)
class Term:
    """As a formula's step, except that a view's array is a variable of the jaxpr.

    A reduction's argument is always `[rows, length]`, and its view gives each element's row.
    """

    operation: str
    element: str
    arguments: tuple["Term", ...] = ()
    views: tuple[View, ...] = ()
    number: int = 0

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        # Terms share their parts, so hashing them anew would take exponential time.
        return hash((self.operation, self.arguments, self.views, self.number))

    @functools.cached_property
    def size(self) -> int:
        """Counting a shared part each time that it is used."""
        return 1 + sum(argument.size for argument in self.arguments)

    @property
    def unrounded(self) -> "Term":
        return self.arguments[0].unrounded if self.operation in ROUNDINGS else self

    def parts(self) -> list["Term"]:
        """Each distinct term in it, after that term's arguments."""
        found: dict[Term, None] = {}

        def visit(term: Term) -> None:
            if term not in found:
                for argument in term.arguments:
                    visit(argument)
                found[term] = None

        visit(self)
        return list(found)

    def find(self, *operations: str) -> Iterator["Term"]:
        return (part for part in self.parts() if part.operation in operations)

    def map_views(self, change: Callable[[View], View | None]) -> "Term":
        changed: dict[int, Term] = {}

        def visit(term: Term) -> Term:
            if id(term) not in changed:
                views = tuple(required(change(view)) for view in term.views)
                is_closed = term.operation in REDUCTIONS
                arguments = term.arguments if is_closed else tuple(map(visit, term.arguments))
                changed[id(term)] = Term(
                    term.operation, term.element, arguments, views, term.number
                )
            return changed[id(term)]

        return visit(self)

    def reshape(self, shape: Sequence[int]) -> "Term":
        return self.map_views(lambda view: view.reshape(shape))


def required(view: View | None) -> View:
    if view is None:
        raise Mismatch("a reshape or a slice cuts across the axes of what it reads")
    return view


def constant(value: Any, element: str = "f32") -> Term:
    with np.errstate(over="ignore"):
        number = np.asarray(value).astype(np.float32).view(np.int32) if element == "f32" else value
    return Term("constant", element, number=int(number))


def apply(operation: str, *arguments: Term) -> Term:
    is_comparison = operation in ("eq", "ne", "lt", "le", "gt", "ge")
    return Term(operation, "i1" if is_comparison else arguments[-1].element, arguments)


def row_numbers(rows: int, length: int) -> View:
    return View.whole(None, (rows,)).broadcast((rows, length), (0,))
