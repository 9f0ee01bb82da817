"""Norms and softmaxes: elementwise steps around reductions along the last axes."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from jaxmx.kernels.problems import Rows
from jaxmx.models.fusion.graph import Admits, Graph, Node
from jaxmx.models.fusion.matches import (
    Match,
    Numbering,
    as_rows,
    reads_along_rows,
    result_tensor,
)
from jaxmx.models.fusion.reading import Reader, is_elementwise, is_reduction
from jaxmx.models.fusion.terms import Mismatch, Term

# Shorter rows leave most of a register empty.
SHORTEST_ROW = 16


def find(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if is_reduction(node) and node not in graph.claimed:
            rows, size = node.outputs[0].aval.size, node.inputs[0].aval.size
            if size // rows >= SHORTEST_ROW and (match := _match(graph, node, rows, size // rows)):
                yield match


def works_on_rows(rows: int, length: int) -> Admits:
    """Admits a step that gives a value for each element, or for each row."""

    def admits(node: Node) -> bool:
        is_known = is_elementwise(node) or is_reduction(node)
        return is_known and all(y.aval.size in (rows, rows * length) for y in node.outputs)

    return admits


def _match(graph: Graph, reduction: Node, rows: int, length: int) -> Match | None:
    admits = works_on_rows(rows, length)
    for result, following in graph.cuts(reduction, admits):
        if result.aval.size != rows * length:
            continue
        with contextlib.suppress(Mismatch):
            nodes = graph.grow_back(following, [x for n in following for x in n.inputs], admits)
            term = as_rows(Reader(graph, nodes).term(result), rows, length)
            if reads_along_rows(term):
                return as_match("norm or softmax", term, result, nodes, length)
    return None


def as_match(kind: str, term: Term, result: Any, nodes: Collection[Node], length: int) -> Match:
    arrays, size = Numbering([term]), result.aval.size
    formula = arrays.formula(term)
    problem = Rows(formula, arrays.tensors, result_tensor(result, (size // length, length)))
    what = f"{kind} of [{size // length}, {length}]"
    return Match(what, problem, arrays.variables, [result], nodes, len(formula) * size)
