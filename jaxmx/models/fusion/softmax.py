"""Knowing a softmax among a jaxpr's terms: exp(x - max x), over its own sum."""

from typing import Any

from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion.graph import Node
from jaxmx.models.fusion.reading import Reader
from jaxmx.models.fusion.terms import Term, constant, required, row_numbers


class SoftmaxReader(Reader):
    """Reads one as a term whose argument is x, and whose view counts along its axis."""

    def of_node(self, node: Node, result: Any) -> Term:
        term = super().of_node(node, result)
        return _as_softmax(term.unrounded) or term


def _as_softmax(term: Term) -> Term | None:
    match term.operation, [argument.unrounded for argument in term.arguments]:
        case "div", [powers, total]:
            pass
        case ("mul", [powers, Term("div", _, (one, total))]) | (
            "mul",
            [Term("div", _, (one, total)), powers],
        ) if one == constant(1):
            total = total.unrounded
        case _:
            return None
    if (powers.operation, total.operation) != ("exp", "row_sum"):
        return None
    difference = powers.arguments[0].unrounded
    if difference.operation != "sub":
        return None
    x, peak = difference.arguments
    peak = peak.unrounded
    if peak.operation == "max" and constant(float("-inf")) in peak.arguments:
        peak = max(peak.arguments, key=lambda argument: argument.size).unrounded
    (rows,) = total.views
    axes = [axis for axis, size in enumerate(rows.shape) if size > 1 and not rows.varies(axis)]
    kept = [axis for axis in range(len(rows.axes)) if axis not in axes]

    def reduces(reduction: Term, of: Term) -> bool:
        flat = reduction.views[0].group(kept, axes)
        as_rows = of.map_views(lambda view: view.group(kept, axes))
        is_along = flat == row_numbers(*flat.shape) and reduction.number == flat.shape[1]
        return is_along and reduction.arguments[0].unrounded == as_rows.unrounded

    if peak.operation != "row_max" or not (reduces(peak, x) and reduces(total, powers)):
        return None
    counting = required(View.whole(None, [rows.shape[axis] for axis in axes]))
    return Term("softmax", "f32", (x,), (counting.broadcast(rows.shape, axes),))
