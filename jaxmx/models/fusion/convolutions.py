"""A convolution with the elementwise steps after it: a batch norm, a residual, an activation."""

import contextlib
import dataclasses
from collections.abc import Iterator

from jaxmx.kernels.problems import Convolution
from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion import reading
from jaxmx.models.fusion.graph import Graph, Node, is_outer
from jaxmx.models.fusion.matches import Match, Numbering, reads_along_rows
from jaxmx.models.fusion.reading import Reader
from jaxmx.models.fusion.terms import Mismatch, Term


def find(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        problem = node.params["fusion"].problem if node.name == "fused" else None
        is_bare = isinstance(problem, Convolution) and not problem.finish
        if is_bare and all(is_outer(x) and reading.has_plain_shape(x.aval) for x in node.inputs):
            with contextlib.suppress(Mismatch):
                yield _match(graph, node)


def _match(graph: Graph, node: Node) -> Match:
    fusion, (y,) = node.params["fusion"], node.outputs
    product = Term("product", "f32", views=(View.whole(None, y.aval.shape),))

    def admits(other: Node) -> bool:
        keeps_size = all(x.aval.size == y.aval.size for x in other.outputs)
        return reading.is_elementwise(other) and keeps_size

    for result, nodes in graph.cuts(node, admits):
        with contextlib.suppress(Mismatch):
            term = Reader(graph, nodes, {y: product}).term(result)
            term = term.reshape(fusion.problem.finish_shape)
            is_in_order = all(part.views[0].is_in_order for part in term.find("product"))
            is_stored = result.aval.dtype == y.aval.dtype and is_in_order
            if term.arguments and is_stored and reads_along_rows(term):
                arrays = Numbering([term])
                finish = arrays.formula(term)
                problem = dataclasses.replace(fusion.problem, finish=finish, arrays=arrays.tensors)
                count = sum(bool(step.arguments) for step in finish)
                what = f"{fusion.what} with {count} step{'s' * (count > 1)} after it"
                operands = [*(node.inputs[place] for place in fusion.places), *arrays.variables]
                return Match(what, problem, operands, [result], nodes, fusion.products)
    raise Mismatch("there is nothing to fuse")
