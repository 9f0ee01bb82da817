"""Matmuls that share an input, with the steps that make that input and those that follow each."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxmx.kernels import problems
from jaxmx.kernels.problems.formulas import REDUCTIONS
from jaxmx.kernels.problems.layers import Layer, Product
from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion import reading
from jaxmx.models.fusion.graph import Graph, Node, is_outer
from jaxmx.models.fusion.matches import (
    Match,
    Numbering,
    arrays_read,
    as_rows,
    reads_along_rows,
    result_tensor,
)
from jaxmx.models.fusion.reading import Reader
from jaxmx.models.fusion.rows import works_on_rows
from jaxmx.models.fusion.terms import Mismatch, Term, constant
from jaxmx.primitives.dot_general import Side, split_operands

MOST_PRODUCTS = 4


class _Dot(NamedTuple):
    node: Node
    x: Any  # the variable that it multiplies, before any quantizing
    m: int
    n: int
    k: int
    rounding: tuple[str, ...]
    quantizing: list[Node]
    weights: problems.Operand
    stored: Sequence[Any]  # the weights' variables


class _Finished(NamedTuple):
    dot: _Dot
    term: Term
    result: Any
    nodes: list[Node]


def find(graph: Graph) -> Iterator[Match]:
    # Grouping looks through views alone, so that it does not depend on what gets fused first.
    groups, reader = collections.defaultdict(list), Reader(graph)
    for node in graph.nodes:
        if node.name == "mx_dot_general" and node not in graph.claimed:
            with contextlib.suppress(Mismatch):
                dot = _as_dot(graph, node)
                groups[
                    reader.term(dot.x).reshape((dot.m, dot.k)), dot.rounding, dot.m, dot.k
                ].append(dot)
    latest = _latest_matmuls(graph)
    for dots in groups.values():
        while dots:
            start = dots[0].node.owner

            def is_ready(variable: Any, start: int = start) -> bool:
                return latest.get(variable, -1) < start

            together = [dots[0], *(dot for dot in dots[1:] if all(map(is_ready, dot.stored)))]
            together = together[:MOST_PRODUCTS]
            dots = [dot for dot in dots if all(dot is not taken for taken in together)]
            with contextlib.suppress(Mismatch):
                yield _match(graph, together, is_ready if together[1:] else lambda _: True)


def _latest_matmuls(graph: Graph) -> dict[Any, int]:
    """For each variable, the last equation with a matmul or an effect that it depends on.

    Matmuls that run together may take only what needs none of them, or there would be a cycle.
    """
    latest: dict[Any, int] = {}
    for owner, (equation, nodes) in enumerate(zip(graph.equations, graph.by_owner, strict=True)):
        counts = equation.effects or any(node.name == "mx_dot_general" for node in nodes)
        before = max((latest.get(x, -1) for x in equation.invars if is_outer(x)), default=-1)
        latest |= dict.fromkeys(equation.outvars, owner if counts else before)
    return latest


def _as_dot(graph: Graph, node: Node) -> _Dot:
    lhs, rhs = node.params["lhs"], node.params["rhs"]
    a, b = split_operands(node.inputs, lhs)
    if lhs.batch or lhs.stacked or lhs.across or rhs.across or not lhs.contracted:
        raise Mismatch("it is no plain product with weights")
    if rhs.stacked and b[-1].aval.ndim:
        raise Mismatch("it is by several experts, which have a kernel of their own")
    if not all(reading.has_plain_shape(x.aval) for x in (*node.inputs, *node.outputs)):
        raise Mismatch("its sizes are symbolic, empty or sharded")
    x, rounding, quantizing = _unquantized(graph, a, lhs) if lhs.format else (a[0], (), [])
    first = x.aval.ndim - len(lhs.contracted)
    if lhs.contracted != tuple(range(first, x.aval.ndim)):
        raise Mismatch("it does not contract its input's last axes")
    m, k = math.prod(x.aval.shape[:first]), math.prod(x.aval.shape[first:])
    n = node.outputs[0].aval.size // m
    return _Dot(node, x, m, n, k, rounding, quantizing, *_weights(graph, b, rhs, bool(rounding)))


def _unquantized(
    graph: Graph, leaves: Sequence[Any], side: Side
) -> tuple[Any, tuple[str, ...], list[Node]]:
    node, cast = _quantizer(graph, leaves), graph.producer(leaves[2])
    if not (node and cast and cast.name == "bitcast_convert_type" and len(node.inputs) == 2):
        raise Mismatch("its input is packed elsewhere, or stochastically")
    assert side.format
    if side.format.scale != "e8m0" or Reader(graph).term(cast.inputs[0]) != constant(1):
        raise Mismatch("its input has a tensor scale")
    return node.inputs[0], (side.format.name, node.params["rule"]), [node, cast]


def _quantizer(graph: Graph, leaves: Sequence[Any]) -> Node | None:
    node = graph.producer(leaves[0])
    return node if node and node.name == "quantize" and node.outputs == list(leaves[:2]) else None


def _weights(
    graph: Graph, arrays: Sequence[Any], side: Side, is_input_packed: bool
) -> tuple[problems.Operand, Sequence[Any]]:
    shape = side.shape([x.aval for x in arrays])
    free, everything = tuple(side.free(len(shape))), tuple(range(len(shape)))
    is_transposed = free + side.contracted != everything
    if is_transposed and side.contracted + free != everything:
        raise Mismatch("the weights' axes need reordering")
    if is_input_packed and not side.format:
        raise Mismatch("the packed operand is on the left")
    stored = list(arrays[side.leaves :] if side.stacked else arrays)
    # The kernel rounds to bf16 itself.
    while not side.format and (node := graph.producer(stored[0])) and _only_casts(graph, node):
        stored[0] = node.inputs[0]
    if not all(map(is_outer, stored)):
        raise Mismatch("the weights are made inside a call")
    kind = side.format.name if side.format else reading.elements(stored[0])[0]
    layers = stored[0].aval.shape[0] if side.stacked else None
    return problems.Operand(kind, is_transposed, layers), stored


def _only_casts(graph: Graph, node: Node) -> bool:
    if node.name != "convert_element_type" or node in graph.claimed:
        return False
    return is_outer(node.inputs[0]) and node.inputs[0].aval.dtype.name in ("float32", "bfloat16")


def _match(graph: Graph, dots: Sequence[_Dot], is_ready: Callable[[Any], bool]) -> Match:
    source, nodes = _source(graph, dots)
    finished: list[_Finished] = []
    for dot in dots:
        finished.append(_finish(graph, dot, finished, nodes, is_ready))
        nodes = nodes | set(finished[-1].nodes)
    first, results = dots[0], [each.result for each in finished]
    terms = [source, *(each.term for each in finished)]
    if not (first.rounding or dots[1:] or any(term.arguments for term in terms)):
        raise Mismatch("there is nothing to fuse")
    arrays = Numbering(terms, results)
    products = tuple(
        Product(dot.weights, arrays.formula(term), result_tensor(result, (dot.m, dot.n)))
        for dot, term, result, _ in finished
    )
    problem = Layer(first.k, arrays.formula(source), first.rounding, products, arrays.tensors)
    operands = [*arrays.variables, *(x for dot in dots for x in dot.stored)]
    work = first.m * first.k * sum(dot.n for dot in dots)
    return Match(_describe(problem), problem, operands, results, nodes, work)


def _source(graph: Graph, dots: Sequence[_Dot]) -> tuple[Term, set[Node]]:
    """The input's term, with the steps before it if they fit, and else without."""
    first = dots[0]
    least = {node for dot in dots for node in (dot.node, *dot.quantizing)}
    most = graph.grow_back(least, [dot.x for dot in dots], works_on_rows(first.m, first.k))
    with contextlib.suppress(Mismatch):
        term = as_rows(Reader(graph, most).term(first.x), first.m, first.k)
        if reads_along_rows(term):
            return term, most
    term = as_rows(Reader(graph).term(first.x), first.m, first.k)
    if not reads_along_rows(term) and is_outer(first.x):
        term = as_rows(reading.read(first.x), first.m, first.k)
    return term, least


def _finish(
    graph: Graph,
    dot: _Dot,
    earlier: Sequence[_Finished],
    taken: set[Node],
    is_ready: Callable[[Any], bool],
) -> _Finished:
    """The longest run of elementwise steps after a dot that has one result, in the dot's order."""
    (y,), shape = dot.node.outputs, (dot.m, dot.n)
    given = {each.result: reading.read(each.result) for each in earlier if each.dot.n == dot.n}
    product = Term("product", "f32", views=(View.whole(None, y.aval.shape),))

    def admits(node: Node) -> bool:
        return reading.is_elementwise(node) and all(
            x.aval.size == y.aval.size for x in node.outputs
        )

    for result, nodes in graph.cuts(dot.node, admits):
        with contextlib.suppress(Mismatch):
            term = Reader(graph, nodes, given | {y: product}).term(result).reshape(shape)
            result_tensor(result, shape)
            needed = [x for x in arrays_read([term]) if x not in given]
            needed += graph.inputs_of([*taken, *nodes])[1]
            own = [part.views[0] for part in term.find("read") if part.views[0].array in given]
            own += [part.views[0] for part in term.find("product")]
            is_in_order = all(view.is_in_order for view in own)
            if is_in_order and reads_along_rows(term) and all(map(is_ready, needed)):
                return _Finished(dot, term, result, nodes)
    raise Mismatch("its result is used inside a call")


def _describe(problem: Layer) -> str:
    def steps(formula: Any, text: str) -> str:
        count = sum(bool(step.arguments) for step in formula)
        return text.format(f"{count} step{'s' * (count > 1)}") if count else ""

    is_normed = any(step.operation in REDUCTIONS for step in problem.source)
    made = steps(problem.source, ", from a norm in {}" if is_normed else ", made in {}")
    rounding = (
        "quantized to {}, scale {}".format(*problem.rounding)
        if problem.rounding
        else "rounded to bf16"
    )
    products = " and ".join(
        f"{weights.kind}[{problem.k}, {result.shape[1]}]"
        + " (a layer, read in its stack)" * bool(weights.layers)
        + steps(finish, " with {} after it")
        for weights, finish, result in problem.products
    )
    return f"matmul of [{problem.m}, {problem.k}]{made}, {rounding}, by {products}"
