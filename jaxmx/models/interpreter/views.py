"""Primitives under which a tensor stays packed. A rule gives None where it cannot."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxmx.models.interpreter.packed import Packed

# A NaN that no arithmetic makes: the factor of a row that a gather did not find.
_MISSING = 0xFFFFFFFF


def _unchanged(equation: JaxprEqn, x: Packed) -> Packed:
    return x


def _on_each_leaf(equation: JaxprEqn, x: Packed) -> Packed:
    return x.map_leaves(lambda leaf: equation.primitive.bind(leaf, **equation.params))


def _cast(equation: JaxprEqn, x: Packed) -> Packed | None:
    dtype = np.dtype(equation.params["new_dtype"])
    return x.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 else None


def _scale(equation: JaxprEqn, *operands: Any) -> Packed | None:
    """A constant multiplier goes into the factor. A traced one may need a gradient."""
    place = int(isinstance(equation.invars[0], Literal))
    constant, divides = equation.invars[1 - place], equation.primitive.name == "div"
    if not isinstance(constant, Literal) or np.ndim(constant.val) or (divides and place):
        return None
    value = float(constant.val)
    if not 2.0**-32 < abs(value) < 2.0**32 or _result(equation).dtype != operands[place].dtype:
        return None
    return operands[place].times(1 / value if divides else value)


def _result(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _reshape(equation: JaxprEqn, x: Packed) -> Packed | None:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        x = x.transpose(equation.params["dimensions"])
    return x.reshape(_result(equation).shape)


def _broadcast(equation: JaxprEqn, x: Packed) -> Packed | None:
    shape, kept = _result(equation).shape, equation.params["broadcast_dimensions"]
    x = x.transpose(np.argsort(kept).tolist())
    sizes = dict(zip(sorted(kept), x.shape, strict=True))
    wide = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    if wide is None:
        return None
    return wide.map_leaves(lambda leaf: jnp.broadcast_to(leaf, wide.for_leaf(shape, leaf.shape)))


def _window(
    x: Packed, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] | None = None
) -> Packed | None:
    strides = strides or [1] * x.ndim
    if (starts[x.axis], limits[x.axis], strides[x.axis]) != (0, x.shape[x.axis], 1):
        return None
    return x.map_leaves(
        lambda leaf: lax.slice(
            leaf,
            x.for_leaf(starts, [0] * leaf.ndim),
            x.for_leaf(limits, leaf.shape),
            x.for_leaf(strides, [1] * leaf.ndim),
        )
    )


def _slice(equation: JaxprEqn, x: Packed) -> Packed | None:
    return _window(x, *map(equation.params.get, ("start_indices", "limit_indices", "strides")))  # type: ignore[arg-type]


def _split(equation: JaxprEqn, x: Packed) -> list[Packed] | None:
    """Both `split` and `unstack`."""
    axis = equation.params["axis"]
    ends = itertools.accumulate(equation.params.get("sizes", [1] * x.shape[axis]), initial=0)
    pieces = []
    for (start, end), result in zip(itertools.pairwise(ends), equation.outvars, strict=True):
        starts, limits = [0] * x.ndim, list(x.shape)
        starts[axis], limits[axis] = int(start), int(end)
        window = _window(x, starts, limits)
        piece = window and window.reshape(result.aval.shape)  # type: ignore[attr-defined]
        if piece is None:
            return None
        pieces.append(piece)
    return pieces


def _dynamic_slice(equation: JaxprEqn, x: Packed, *starts: Any) -> Packed | None:
    sizes = equation.params["slice_sizes"]
    if sizes[x.axis] != x.shape[x.axis]:
        return None
    zero = np.zeros((), jax.typeof(starts[0]).dtype)
    return x.map_leaves(
        lambda leaf: lax.dynamic_slice(
            leaf,
            x.for_leaf(starts, [zero] * leaf.ndim),
            x.for_leaf(sizes, leaf.shape),
            allow_negative_indices=False,
        )
    )


def _gather(equation: JaxprEqn, x: Packed, indices: jax.Array) -> Any:
    params = equation.params
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if sizes[x.axis] != x.shape[x.axis] or x.axis in dropped:
        return None
    indexed = [axis for axis in numbers.start_index_map if axis != x.axis]
    if x.axis in numbers.start_index_map:
        # A vmapped dynamic_slice names every axis, but a whole axis can only start at 0.
        if fills or not indexed:
            return None
        indices = jnp.delete(indices, numbers.start_index_map.index(x.axis), axis=-1)
    ndim = _result(equation).ndim
    block_axis = numbers.offset_dims[x.axis - sum(axis < x.axis for axis in dropped)]
    offsets = [x.leaf_axis(axis, block_axis) for axis in numbers.offset_dims if axis != block_axis]
    offsets = sorted(offsets + [block_axis] * x.merged)
    fill = float(params["fill_value"]) if fills else 0.0

    def gather(leaf: jax.Array) -> jax.Array:
        is_factor = leaf.ndim < x.tensor.ndim
        leaf_numbers = lax.GatherDimensionNumbers(
            (*offsets, *[ndim - 1 + x.merged] * (not is_factor)),
            tuple(map(x.leaf_axis, numbers.collapsed_slice_dims)),
            tuple(map(x.leaf_axis, indexed)),
            tuple(map(x.leaf_axis, numbers.operand_batching_dims)),
            numbers.start_indices_batching_dims,
        )
        return lax.gather(
            leaf,
            indices,
            leaf_numbers,
            x.for_leaf(sizes, leaf.shape),
            mode=params["mode"],
            fill_value=_MISSING if is_factor and fill else 0,
        )

    picked = x.map_leaves(gather, block_axis - ndim)
    if fill == 0 or math.isnan(fill):
        return picked
    tensor = picked.tensor
    missing = jnp.expand_dims(tensor.factor_bits == np.uint32(_MISSING), tensor.axis)
    missing = jnp.broadcast_to(missing, tensor.shape).reshape(picked.shape)
    return jnp.where(missing, fill, picked.decode())


def take_first_axis(x: Packed, indices: jax.Array) -> Packed:
    """`x[indices]`, for a vector of indices in range and a block axis that is not the first."""
    picked = jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="clip"), x.tensor)
    return dataclasses.replace(x, tensor=picked)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "copy": _unchanged,
    "div": _scale,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "mul": _scale,
    "name": _unchanged,
    "pvary": _on_each_leaf,
    "reshape": _reshape,
    "sharding_constraint": _unchanged,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stop_gradient": _unchanged,
    "transpose": lambda equation, x: x.transpose(equation.params["permutation"]),
    "unstack": _split,
}
