"""Rotary embeddings: elementwise steps that combine each element with another of its row."""

import collections
import contextlib
from collections.abc import Iterator

from jaxmx.models.fusion import reading, rows
from jaxmx.models.fusion.graph import Graph, Node
from jaxmx.models.fusion.matches import Match, as_rows
from jaxmx.models.fusion.terms import Mismatch, Term

# Left to itself, XLA works out the sines and cosines again for every head, which takes longest.
RECOMPUTED_SINES = 64


def find(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        swaps = reading.joins_halves(node) or (node.name == "rev" and reading.is_view(node))
        if swaps and node not in graph.claimed and (match := _match(graph, node)):
            yield match


def _match(graph: Graph, swap: Node) -> Match | None:
    size = swap.outputs[0].aval.size

    def admits(node: Node) -> bool:
        return reading.is_elementwise(node) and node.outputs[0].aval.size == size

    def admits_halves(node: Node) -> bool:
        return reading.is_elementwise(node) and node.outputs[0].aval.size in (size, size // 2)

    for result, following in graph.cuts(swap, admits):
        length = result.aval.shape[-1] if result.aval.shape else 1
        with contextlib.suppress(Mismatch):
            inputs = [x for node in following for x in node.inputs]
            nodes = graph.grow_back(following, inputs, admits_halves)
            term = as_rows(reading.Reader(graph, nodes).term(result), size // length, length)
            if length >= rows.SHORTEST_ROW and _mixes_neighbours(term):
                match = rows.as_match("rotation", term, result, nodes, length)
                return match._replace(products=match.products * RECOMPUTED_SINES)
    return None


def _mixes_neighbours(term: Term) -> bool:
    views = (part.views[0] for part in term.find("read") if part.element == "f32")
    reads = collections.Counter(view.array for view in views)
    is_near = all(_stays_near(part.views[0].axes[-1]) for part in term.find("read"))
    return is_near and any(term.find("mul")) and max(reads.values(), default=0) > 1


def _stays_near(axis: tuple[tuple[int, int], ...]) -> bool:
    """Whether a load and a shuffle can fetch a vector of a row."""
    return not axis or abs(axis[-1][1]) <= 2
