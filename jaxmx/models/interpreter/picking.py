"""Noting which layers of a stack an index picks, so that a matmul can read them where they lie."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxmx.models.interpreter import in_place
from jaxmx.models.interpreter.packed import is_packed
from jaxmx.models.interpreter.sources import is_matrix

PRIMITIVES = frozenset({"dynamic_slice", "gather", "slice"})


def may_return_layers(call: JaxprEqn, inputs: Sequence[Any]) -> bool:
    """Whether a `jit` could be a look-up in a stack, as `jnp.take` is. A note cannot leave it."""
    has_stack = any(is_packed(x) and x.ndim > 2 for x in inputs)
    names = {equation.primitive.name for equation in call.params["jaxpr"].eqns}
    return has_stack and bool(names & PRIMITIVES)


def note(equation: JaxprEqn, operands: Sequence[Any], result: Any) -> None:
    """Take note of the result of one of the `PRIMITIVES`, if it is whole matrices of a stack."""
    stack, params = operands[0], equation.params
    sizes = params.get("slice_sizes", result.shape)
    leaves = jax.tree.leaves(stack)
    if not (_is_traced_and_plain(leaves, result) and is_packed(result) == is_packed(stack)):
        return
    lead = max((i + 1 for i, size in enumerate(sizes) if size != stack.shape[i]), default=0)
    is_whole = lead and math.prod(sizes[:lead]) == 1 and is_matrix(sizes[lead:])
    if not is_whole or (is_packed(stack) and stack.axis < lead):
        return
    counts, found = stack.shape[:lead], None
    if equation.primitive.name != "gather":
        starts = params.get("start_indices", operands[1:])[:lead]
    elif _gathers_layers(equation, stack):
        axes, indices = params["dimension_numbers"].start_index_map, jnp.asarray(operands[1])
        starts = [indices[..., axes.index(axis)] if axis in axes else 0 for axis in range(lead)]
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            limits = [stack.shape[axis] - sizes[axis] for axis in axes]
            fits = [_clamped(indices[..., i], x) == indices[..., i] for i, x in enumerate(limits)]
            found = jnp.stack(fits).all(axis=0)
    else:
        return

    # The stack may itself be a layer, as a scan gives it.
    number, outer = jnp.int32(0), in_place.stacks_of(leaves)
    stacks = [x if is_packed(stack) else lax.stop_gradient(x) for x in leaves]
    if outer and not outer[-1].ndim:
        *stacks, number = outer
    for start, count in zip(starts, counts, strict=True):
        number = number * count + _clamped(start, count - 1).astype(jnp.int32)
    if found is not None:
        number = jnp.atleast_1d(jnp.where(found, number, -1))
    elif number.ndim:
        number = number.astype(jnp.uint32)
    layers = (-1, counts[-1]) if number.ndim else (-1,)
    stacks = [
        x.reshape(*layers, *leaf.shape[lead:]) for x, leaf in zip(stacks, leaves, strict=True)
    ]
    in_place.note_layers(result, stacks, number)


def _is_traced_and_plain(stacks: Sequence[Any], result: Any) -> bool:
    """Run eagerly, the layers have been copied already."""
    results = jax.tree.leaves(result)
    avals = [jax.typeof(x) for x in (*stacks, *results)]
    return (
        all(isinstance(x, jax.core.Tracer) for x in results)
        and all(isinstance(size, int) and size for aval in avals for size in aval.shape)
        and not any(any(aval.sharding.spec) for aval in avals)
    )


def _gathers_layers(equation: JaxprEqn, stack: Any) -> bool:
    """Whether its result is the layers one after another, with NaN for any that it misses."""
    params, result = equation.params, equation.outvars[0].aval
    numbers, ndim = params["dimension_numbers"], result.ndim  # type: ignore[attr-defined]
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if fills and not (is_packed(stack) and math.isnan(params["fill_value"])):
        return False
    is_trailing = numbers.offset_dims == tuple(range(ndim - len(numbers.offset_dims), ndim))
    return is_trailing and bool(numbers.start_index_map) and not numbers.operand_batching_dims


def _clamped(index: Any, limit: int) -> jax.Array:
    index = jnp.asarray(index)
    return jnp.clip(index, 0, min(limit, jnp.iinfo(index.dtype).max))
