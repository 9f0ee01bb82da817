"""Writes into a bf16 array, such as a cache. XLA would take the whole of it through f32."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from jaxmx.kernels.problems.updates import Start, Update
from jaxmx.kernels.problems.views import View
from jaxmx.models.fusion import reading
from jaxmx.models.fusion.graph import Graph, Node, is_outer, variables
from jaxmx.models.fusion.matches import Match, Numbering
from jaxmx.models.fusion.terms import Mismatch, Term, required


def find(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        is_write = node.name == "dynamic_update_slice" or (
            node.name == "scatter" and node.params["update_jaxpr"] is None
        )
        if is_write and all(map(reading.is_readable, node.inputs)):
            # Only a slice's starts may be literals.
            arrays = node.inputs if node.name == "scatter" else node.inputs[:2]
            atoms = arrays + node.outputs + variables(node.inputs)
            if reading.elements(node.inputs[0])[0] == "bf16" and all(map(is_outer, atoms)):
                with contextlib.suppress(Mismatch):
                    yield _scatter(node) if node.name == "scatter" else _slice(node)


def _slice(node: Node) -> Match:
    old, new, *indices = node.inputs
    shape = new.aval.shape
    fixed = [0 if is_outer(x) else int(x.val) for x in indices]
    places = required(View.whole(None, old.aval.shape).dynamic_slice(fixed, shape))
    starts = {axis: View.whole(x, (1,)) for axis, x in enumerate(indices) if is_outer(x)}
    return _match(node, View.whole(new, (1, *shape)), places, starts, drops=False)


def _scatter(node: Node) -> Match:
    (old, indices, new), numbers = node.inputs, node.params["dimension_numbers"]
    *batch, components = indices.aval.shape
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = iter(new.aval.shape[axis] for axis in numbers.update_window_dims)
    shape = [1 if axis in dropped else next(lengths) for axis in range(old.aval.ndim)]
    count, outer = math.prod(batch), range(len(batch))
    listed = View.whole(indices, (count, components))
    starts = {
        axis: required(listed.slice((0, component), (count, 1))).group((0, 1))
        for component, axis in enumerate(numbers.scatter_dims_to_operand_dims)
    }
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for axis, along in pairs:
        starts[axis] = View.whole(None, (batch[along],)).broadcast(batch, [along]).group(outer)
    others = [axis for axis in range(new.aval.ndim) if axis not in numbers.update_window_dims]
    values = View.whole(new, new.aval.shape).transpose([*others, *numbers.update_window_dims])
    places = required(View.whole(None, old.aval.shape).slice([0] * len(shape), shape))
    drops = node.params["mode"] != lax.GatherScatterMode.CLIP
    return _match(node, required(values.reshape((count, *shape))), places, starts, drops=drops)


def _match(
    node: Node, values: View, places: View, starts: dict[int, View], *, drops: bool
) -> Match:
    old, window = node.inputs[0], places.shape
    shape: Sequence[Any] = old.aval.shape
    size, stride = next(iter(places.group(range(len(window))).axes[0][::-1]), (1, 1))
    length = size if stride == 1 else 1
    rows = (math.prod(window) // length, length)
    views = [View.whole(old, shape), values, *starts.values()]
    arrays = Numbering([Term("read", "f32", views=(view,)) for view in views])
    if values.array is old:
        raise Mismatch("it reads what it overwrites")
    problem = Update(
        arrays.view(required(values.reshape((values.shape[0], *rows)))),
        required(places.reshape(rows)),
        tuple(
            Start(arrays.view(view), math.prod(shape[axis + 1 :]), shape[axis] - window[axis])
            for axis, view in starts.items()
        ),
        drops,
        arrays.tensors,
    )
    what = f"write in place, into bf16{list(shape)}"
    return Match(what, problem, arrays.variables, node.outputs, [node], old.aval.size)
