"""A rewrite of `scan`: carry a stack whose layers it takes, updates and stacks again.

That is how a cache is often written. Either compiler would copy each layer out of the old stack and
into a new one. Carried, the stack is updated where it lies, and a kernel can read its layer there.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.core.primitives import closed_call_p

from jaxmx import jaxprs
from jaxmx.jax_private.versions import scan_counts

# Copying a smaller layer costs next to nothing.
LEAST_LAYER_SIZE = 4096
# Each step of a backward pass would add up whole stacks, which a long sequence cannot afford.
MOST_LAYERS = 256


def carry_updated_stacks(root: Any, *, through_remat: bool) -> Any:
    """Before a derivative is taken, a `remat` has to stay: it would save the stack in each step."""

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name != "scan" or not _has_few_plain_layers(equation):
            return equation
        body, (constants, carried) = equation.params["jaxpr"].jaxpr, scan_counts(equation)
        pairs: dict[int, int] = {}
        writers: set[int] = set()
        for output, result in enumerate(body.outvars[carried:]):
            place, chain = _updated_argument(body, result, through_remat)
            stack = place - constants - carried
            is_large = result.aval.size >= LEAST_LAYER_SIZE
            if chain and stack >= 0 and is_large and stack not in pairs.values():
                pairs[output] = stack
                writers.update(map(id, chain))
        if not pairs:
            return equation
        with equation.ctx.manager:
            trace = jax.make_jaxpr(functools.partial(_scan, equation, pairs, writers))
            call = trace(*(x.aval for x in equation.invars))
        return equation.replace(primitive=closed_call_p, params={"call_jaxpr": call})

    def rewrite_all(jaxpr: Jaxpr) -> Jaxpr:
        return jaxprs.with_equations(jaxpr, list(map(rewrite, jaxpr.eqns)))

    return jaxprs.map_jaxprs(root, rewrite_all, skip=frozenset({"shard_map"}))


def _has_few_plain_layers(scan: JaxprEqn) -> bool:
    avals: list[Any] = [x.aval for x in (*scan.invars, *scan.outvars)]
    is_plain = all(
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int) for size in aval.shape)
        and not any(aval.sharding.spec)
        for aval in avals
    )
    is_pure = not (scan.effects or scan.params["jaxpr"].consts)
    return is_plain and is_pure and 1 < scan.params["length"] <= MOST_LAYERS


def _updated_argument(jaxpr: Any, value: Any, through_remat: bool) -> tuple[int, list[JaxprEqn]]:
    """The argument that `value` is an update of, and the updates and calls that lead there.

    The place is -1 if there is none, or if anything else reads the values before an update.
    """
    makers = {id(x): (e, place) for e in jaxpr.eqns for place, x in enumerate(e.outvars)}
    uses = collections.Counter(id(x) for e in jaxpr.eqns for x in e.invars)
    uses.update(map(id, jaxpr.outvars))
    chain: list[JaxprEqn] = []
    while id(value) in makers:
        equation, place = makers[id(value)]
        if _is_update(equation):
            place = 0
        elif equation.primitive.name in ("jit", "closed_call", *["remat2"] * through_remat):
            body = jaxprs.called_jaxpr(equation)
            body = getattr(body, "jaxpr", body)
            place, inner = _updated_argument(body, body.outvars[place], through_remat)
            chain += inner
        else:
            return -1, []
        value = equation.invars[place]
        if place < 0 or uses[id(value)] > 1:
            return -1, []
        chain.append(equation)
    places = [place for place, x in enumerate(jaxpr.invars) if x is value]
    return (places[0], chain) if places else (-1, [])


def _is_update(equation: JaxprEqn) -> bool:
    """Whether it changes slices of its first operand, at indices that could number the layers."""
    name, operands = equation.primitive.name, equation.invars
    if not (name.startswith("scatter") or name == "dynamic_update_slice"):
        return False
    indices: Any = operands[1 if name.startswith("scatter") else -1].aval
    return bool(indices.dtype.itemsize >= 4)


class _Layer:
    def __init__(self, stack: jax.Array, number: jax.Array) -> None:
        self.stack, self.number = stack, number

    @functools.cached_property
    def values(self) -> jax.Array:
        return lax.dynamic_index_in_dim(
            self.stack, self.number, keepdims=False, allow_negative_indices=False
        )


def _scan(
    equation: JaxprEqn, pairs: dict[int, int], writers: Collection[int], *inputs: Any
) -> list[Any]:
    """`pairs` has, for some stacked outputs, the stacked input that each is an update of."""
    params, (constants, carried) = equation.params, scan_counts(equation)
    stacks = inputs[constants + carried :]

    def step(state: Any, taken: Any) -> Any:
        (carry, updated), (number, slices) = state, taken
        layers = {pairs[output]: _Layer(stack, number) for output, stack in updated.items()}
        slices = [layers.get(place, x) for place, x in enumerate(slices)]
        results = _run(params["jaxpr"], [*inputs[:constants], *carry, *slices], writers)
        updated = {output: results[carried + output].stack for output in pairs}
        outputs = [None if i in pairs else _plain(y) for i, y in enumerate(results[carried:])]
        return (list(map(_plain, results[:carried])), updated), outputs

    (carry, updated), outputs = lax.scan(
        step,
        (list(inputs[constants : constants + carried]), {i: stacks[j] for i, j in pairs.items()}),
        (
            lax.iota(jnp.int32, params["length"]),
            [None if place in pairs.values() else x for place, x in enumerate(stacks)],
        ),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *(updated.get(place, y) for place, y in enumerate(outputs))]


def _plain(value: Any) -> Any:
    return value.values if isinstance(value, _Layer) else value


def _run(body: Any, inputs: Sequence[Any], writers: Collection[int]) -> list[Any]:
    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        with source_info_util.set_name_stack(names):
            return _apply(equation, operands, writers)

    return jaxprs.evaluate(body, inputs, apply)


def _apply(equation: JaxprEqn, operands: list[Any], writers: Collection[int]) -> Sequence[Any]:
    primitive, is_writer = equation.primitive, id(equation) in writers
    if is_writer and not _is_update(equation):
        return _run(jaxprs.called_jaxpr(equation), operands, writers)
    with equation.ctx.manager:
        if is_writer and isinstance(layer := operands[0], _Layer):
            return [_Layer(_update(equation, layer, *map(_plain, operands[1:])), layer.number)]
        params = primitive.get_bind_params(equation.params)
        results = primitive.bind(*map(_plain, operands), **params)
    return results if primitive.multiple_results else [results]


def _update(equation: JaxprEqn, layer: _Layer, *operands: Any) -> jax.Array:
    """The same update, of the layer in its stack."""
    if equation.primitive.name == "dynamic_update_slice":
        window, *starts = operands
        number = lax.convert_element_type(layer.number, jax.typeof(starts[0]).dtype)
        return equation.primitive.bind(layer.stack, lax.expand_dims(window, [0]), number, *starts)
    indices, windows = map(jnp.asarray, operands)
    number = lax.broadcast(layer.number.astype(indices.dtype), (*indices.shape[:-1], 1))
    old = equation.params["dimension_numbers"]
    new = old._replace(
        inserted_window_dims=(0, *(axis + 1 for axis in old.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *(axis + 1 for axis in old.scatter_dims_to_operand_dims)),
        operand_batching_dims=tuple(axis + 1 for axis in old.operand_batching_dims),
    )
    indices = lax.concatenate([number, indices], indices.ndim - 1)
    params = equation.params | {"dimension_numbers": new}
    return equation.primitive.bind(layer.stack, indices, windows, **params)
