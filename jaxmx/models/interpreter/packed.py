"""An MXTensor on its way through a jaxpr that was traced for an ordinary array."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmx.formats import FORMATS
from jaxmx.primitives.common import from_f32, saturate
from jaxmx.primitives.dequantize import dequantize
from jaxmx.tensor import MXTensor

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """`tensor`, cast to each of `casts` in turn. `name` is the leaf that it came from.

    If `merged`, the tensor's block axis and the axis before it show as one, as heads and head size
    do after a reshape. The leaves cannot merge them, since each row has a factor of its own.
    """

    tensor: MXTensor
    name: str = dataclasses.field(default="", metadata=STATIC)
    casts: tuple[np.dtype, ...] = dataclasses.field(
        default=(np.dtype(np.float32),), metadata=STATIC
    )
    merged: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim - self.merged

    @property
    def axis(self) -> int:
        """The block axis, counted from the front."""
        return self.ndim + self.tensor.axis

    @property
    def shape(self) -> tuple[int, ...]:
        shape, end = self.tensor.shape, self.axis + 1 + self.merged
        return (*shape[: self.axis], math.prod(shape[self.axis : end]), *shape[end:])

    @property
    def dtype(self) -> np.dtype:
        return self.casts[-1]

    def values(self) -> jax.Array:
        """The tensor's own f32 values."""
        return dequantize(self.tensor)

    def decode(self) -> jax.Array:
        values = saturate(self.values(), self.tensor.dtype, octaves=1).reshape(self.shape)
        for dtype in self.casts:
            values = from_f32(values, dtype)
        return values

    def leaf_axis(self, axis: int, block_axis: int | None = None) -> int:
        """Where an axis other than the block axis is in the leaves."""
        block_axis = self.axis if block_axis is None else block_axis
        return axis if axis < block_axis else axis - 1 + self.merged

    def for_leaf(self, entries: Sequence[Any], whole: Sequence[Any]) -> list[Any]:
        """One entry for each axis of a leaf: from `entries` for the rows, else from `whole`."""
        result = list(whole)
        for axis, entry in enumerate(entries):
            if axis != self.axis:
                result[self.leaf_axis(axis)] = entry
        return result

    def map_leaves(self, function: Callable[[Any], Any], axis_from_end: int | None = None) -> Self:
        tensor = jax.tree.map(function, self.tensor)
        axis = self.tensor.axis if axis_from_end is None else axis_from_end
        return dataclasses.replace(self, tensor=dataclasses.replace(tensor, axis_from_end=axis))

    def astype(self, dtype: Any) -> Self:
        same = dtype == self.dtype
        return self if same else dataclasses.replace(self, casts=(*self.casts, np.dtype(dtype)))

    def times(self, multiplier: float) -> Self:
        bits = jax.lax.bitcast_convert_type(self.tensor.factor * multiplier, jnp.uint32)
        return dataclasses.replace(self, tensor=dataclasses.replace(self.tensor, factor_bits=bits))

    def transpose(self, order: Sequence[int]) -> Self:
        axes = []
        for axis in order:
            if self.merged and axis == self.axis:
                axes.append(axis)
            axes.append(axis + (self.merged and axis >= self.axis))
        return dataclasses.replace(self, tensor=self.tensor.transpose(axes))

    def reshape(self, shape: Sequence[int]) -> Self | None:
        """The same blocks under another shape, or None if that would break them up."""
        tensor = self.tensor
        length, after = tensor.shape[tensor.axis], math.prod(self.shape[self.axis + 1 :])
        fitting = [i for i in range(len(shape)) if math.prod(shape[i + 1 :]) == after]
        if not fitting or length == 1 or 0 in shape:
            return None
        axis = fitting[0]
        outer, pieces = max(shape[axis] // length, 1), max(length // shape[axis], 1)
        if shape[axis] * pieces != length * outer:
            return None
        if pieces > 1 and shape[axis] % FORMATS[tensor.format].block:
            return None
        rows = (*shape[:axis], *[outer] * (outer > 1), *shape[axis + 1 :])
        row_axes = tensor.ndim - 1

        def reshaped(leaf: jax.Array) -> jax.Array:
            tail = [size // pieces for size in leaf.shape[row_axes:]]
            if pieces > 1 and tail:
                leaf = leaf.reshape(-1, after, pieces, *tail).swapaxes(1, 2)
            elif pieces > 1:
                leaf = jnp.repeat(leaf.reshape(-1, 1, after), pieces, axis=1)
            return leaf.reshape((*rows, *tail))

        return dataclasses.replace(self.map_leaves(reshaped, axis - len(shape)), merged=outer > 1)


def is_packed(value: Any) -> bool:
    return isinstance(value, Packed)


def abstract(value: Any) -> Any:
    """What a function is traced with in place of a value."""
    if isinstance(value, MXTensor):
        value = Packed(value, casts=(value.dtype,))
    # Unlike a bare shape, this keeps how the value is sharded.
    return jax.eval_shape(Packed.decode, _unnamed(value)) if is_packed(value) else value


def _unnamed(x: Packed) -> Packed:
    """Lets weights of one shape share a trace."""
    return dataclasses.replace(x, name="")
