"""Attention: a dot, elementwise steps, a softmax, and a dot over the softmax's axis."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxmx.kernels.problems import Attention
from jaxmx.kernels.problems.formulas import REDUCTIONS
from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion import reading
from jaxmx.models.fusion.graph import Graph, Node
from jaxmx.models.fusion.masks import hidden_keys
from jaxmx.models.fusion.matches import Match, Numbering, result_tensor
from jaxmx.models.fusion.reading import Reader
from jaxmx.models.fusion.softmax import SoftmaxReader
from jaxmx.models.fusion.terms import Mismatch, Term, required
from jaxmx.primitives.dot_general import Side, split_operands

LARGEST_HEAD = 256


def find(graph: Graph, note: Callable[[Node, str], None]) -> Iterator[Match]:
    """`note` hears why a dot that leads to a softmax is no match."""
    for node in graph.nodes:
        if not _is_dense_dot(node) or node in graph.claimed:
            continue
        grown = list(graph.grow_forward(node, _is_between_dots))
        if not {"exp", "reduce_sum"} <= {each.name for each in grown[-1][1]}:
            continue
        try:
            yield _match(graph, node, grown)
        except Mismatch as reason:
            note(node, f"not fused as attention, since {reason}")


def _is_dense_dot(node: Node) -> bool:
    return node.name == "mx_dot_general" and not any(x.format for x in node.params.values())


def _is_between_dots(node: Node) -> bool:
    return reading.is_elementwise(node) or reading.is_reduction(node)


def _operands(dot: Node) -> list[tuple[Any, Side]]:
    sides = dot.params["lhs"], dot.params["rhs"]
    groups = split_operands(dot.inputs, sides[0])
    return [(group[0], side) for group, side in zip(groups, sides, strict=True)]


def _match(graph: Graph, first: Node, grown: Sequence[tuple[Any, list[Node]]]) -> Match:
    if not all(map(reading.is_plain, first.inputs + first.outputs)):
        raise Mismatch("its sizes are symbolic, empty or sharded")
    weights, between = _weights(graph, grown)
    (second,) = graph.users[weights]
    is_left = second.inputs[0] is weights
    (_, weights_side), (values, values_side) = _operands(second)[:: 1 if is_left else -1]
    if values is weights:
        raise Mismatch("its weights multiply themselves")
    result, after, places = _result(graph, second)

    # Every array's view goes along with the scores, so that each ends up in the weights' shape.
    stored = [(_stored(graph, x), side) for x, side in _operands(first)]
    product = Term("product", "f32", views=_over_result(stored))
    softmax = SoftmaxReader(graph, between, {first.outputs[0]: product}).term(weights).unrounded
    if softmax.operation != "softmax" or any(softmax.arguments[0].find("softmax", *REDUCTIONS)):
        raise Mismatch("what lies between its dots does not end in one plain softmax")
    values = _stored(graph, values)
    shape, side = weights.aval.shape, weights_side
    free, widths = side.free(len(shape)), values_side.free(len(values.axes))
    batch = range(len(side.batch))
    result_free, result_widths = _free_axes(len(batch), len(free), len(widths), is_left)
    companions = (
        values.transpose(values_side.batch + values_side.contracted).broadcast(
            shape, side.batch + side.contracted
        ),
        places.transpose([*batch, *result_free]).broadcast(shape, [*side.batch, *free]),
    )
    whole = Term("attention", "f32", (softmax,), companions)
    whole = _by_heads(whole.map_views(lambda x: x.group([*side.batch, *free], side.contracted)))

    (softmax,), (value_rows, place_rows) = whole.arguments, whole.views
    (score,) = softmax.arguments
    depths = [view.group(side.contracted).axes[0] for view, side in stored]
    (query_rows, query_depth), (key_rows, key_depth) = _queries_and_keys(softmax, depths)
    queries, keys, values, places = (
        view._replace(axes=(view.axes[0], view.axes[axis], last))
        for view, axis, last in (
            (query_rows, 1, query_depth),
            (key_rows, 2, key_depth),
            (value_rows, 2, values.group(widths).axes[0]),
            (place_rows, 1, places.group(result_widths).axes[0]),
        )
    )
    nodes = [*between, *after]
    return _as_match([queries, keys, values], places, score, result, nodes)


def _weights(graph: Graph, grown: Sequence[tuple[Any, list[Node]]]) -> tuple[Any, list[Node]]:
    """The softmax's result as the second dot takes it, and the nodes that lead there."""
    weights, nodes = grown[-1]
    if weights is None:
        raise Mismatch(
            "its scores or weights are also used elsewhere, or by a step that has no kernel"
        )
    users = graph.users[weights]
    if not any(map(_is_dense_dot, users)):
        raise Mismatch("no dot with dense values follows the softmax")
    if users[1:] or users[0] in graph.claimed:
        raise Mismatch("its weights are also used elsewhere")
    return weights, nodes


def _stored(graph: Graph, operand: Any) -> View:
    """Where an operand lies, before any cast to bf16, which the kernel makes itself."""
    term = Reader(graph).term(operand)
    term = term.arguments[0] if term.operation == "to_bf16" else term
    return (term if term.operation == "read" else reading.read(operand)).views[0]


def _over_result(operands: Sequence[tuple[View, Side]]) -> tuple[View, ...]:
    """For each element of a dot's result, where each operand's contracted values start."""
    batch = len(operands[0][1].batch)
    outer = [view.transpose([*side.batch, *side.free(len(view.axes))]) for view, side in operands]
    shape = outer[0].shape + outer[1].shape[batch:]
    free = _free_axes(batch, len(outer[0].axes) - batch, len(outer[1].axes) - batch, is_left=True)
    pairs = zip(outer, free, strict=True)
    return tuple(view.broadcast(shape, [*range(batch), *axes]) for view, axes in pairs)


def _free_axes(batch: int, own: int, other: int, is_left: bool) -> tuple[range, range]:
    """Where an operand's free axes are in a dot's result, and where the other's are."""
    if is_left:
        return range(batch, batch + own), range(batch + own, batch + own + other)
    return range(batch + other, batch + other + own), range(batch, batch + other)


def _result(graph: Graph, dot: Node) -> tuple[Any, list[Node], View]:
    """The result after any transposes and a cast, their nodes, and where the dot's values go."""
    (y,) = dot.outputs
    product = Term("product", "f32", views=(View.whole(None, y.aval.shape),))

    def only_moves(node: Node) -> bool:
        return (
            reading.is_view(node)
            and node.name != "rev"
            and node.outputs[0].aval.size == y.aval.size
        )

    for result, nodes in graph.cuts(dot, only_moves):
        try:
            term = Reader(graph, nodes, {y: product}).term(result)
        except Mismatch:
            continue
        stored = reading.elements(result)[0]
        moved = term.arguments[0] if term.operation == f"to_{stored}" else term
        if moved.operation == "product" and (places := moved.views[0].inverse(y.aval.shape)):
            return result, nodes, places
    raise Mismatch("its result is used inside a call")


def _by_heads(whole: Term) -> Term:
    """From `[queries, keys]` to `[heads, rows, keys]`. Rows that share a mask become neighbours."""
    (softmax,), (values, _) = whole.arguments, whole.views
    (_, _), (keys, _) = _queries_and_keys(softmax, [(), ()])
    hidden = hidden_keys(softmax.arguments[0])
    masks = [part.views[0] for part in hidden.find("read")] if hidden else []
    # Cut the queries' axis wherever one of these changes its stride.
    ends = {1, *itertools.chain(*(_run_ends(view) for view in (keys, values, *masks)))}
    sizes = [outer // inner for outer, inner in itertools.pairwise(sorted(ends, reverse=True))]
    shape = (*sizes, keys.shape[1])
    if math.prod(sizes) != keys.shape[0]:
        raise Mismatch("its keys, values and mask are grouped in different ways")

    def varies(views: Sequence[View], axis: int) -> bool:
        return any(required(view.reshape(shape)).varies(axis) for view in views)

    heads = [axis for axis in range(len(sizes)) if varies([keys, values], axis)]
    rows = sorted(set(range(len(sizes))) - set(heads), key=lambda i: (not varies(masks, i), i))
    return whole.map_views(lambda x: required(x.reshape(shape)).group(heads, rows, [len(sizes)]))


def _run_ends(view: View) -> Iterator[int]:
    return itertools.accumulate((size for size, _ in reversed(view.axes[0])), int.__mul__)


def _queries_and_keys(softmax: Term, depths: Sequence[Any]) -> list[tuple[View, Any]]:
    """The first dot's operands, each with its contracted axis. Keys change along the softmax."""
    (product, *others), (numbers,) = softmax.find("product"), softmax.views
    operands = sorted(zip(product.views, depths, strict=True), key=lambda x: x[0].varies(-1))
    is_summed = numbers == View.whole(None, numbers.shape[-1:]).broadcast(
        numbers.shape, [len(numbers.axes) - 1]
    )
    if others or not is_summed or operands[0][0].varies(-1):
        raise Mismatch("its second dot does not sum over the softmax's axis")
    return operands


def _as_match(
    views: Sequence[View], places: View, score: Term, result: Any, nodes: list[Node]
) -> Match:
    queries, keys, values = views
    if not (keys.is_contiguous(2) and values.is_contiguous(2)):
        raise Mismatch("a key's or a value's elements are not stored side by side")
    (heads, rows, depth), (_, count, width) = queries.shape, values.shape
    if max(depth, width) > LARGEST_HEAD:
        raise Mismatch(f"its heads are larger than {LARGEST_HEAD}")
    hidden = hidden_keys(score)
    arrays = Numbering([*(Term("read", "f32", views=(view,)) for view in views), score])
    problem = Attention(
        arrays.view(queries),
        arrays.view(keys),
        arrays.view(values),
        places,
        arrays.formula(score),
        arrays.formula(hidden) if hidden else (),
        arrays.tensors,
        result_tensor(result, (result.aval.size,)),
    )
    skipping = ", which skips what the mask hides" if hidden else ""
    what = f"attention of {heads} heads, {rows} queries each, over {count} keys{skipping}"
    products = heads * rows * count * (depth + width)
    return Match(what, problem, arrays.variables, [result], nodes, products)
