"""MXTensor: a packed, block-scaled array."""

import dataclasses
import json
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmx import array_codec, packing, small_floats
from jaxmx.errors import JaxmxIndexError, JaxmxTypeError, JaxmxValueError
from jaxmx.formats import FORMATS, format_of_arrays, get_format

_STATIC = {"static": True}
_LEAF_DTYPES = (np.dtype(np.uint8), np.dtype(np.uint8), np.dtype(np.uint32))


def normalize_axis(axis: Any, shape: Sequence[int], operand: str) -> int:
    """Check `axis` against a shape, and count it from the front."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise JaxmxTypeError(f"axis must be a plain integer, not {axis!r}") from None
    if not -len(shape) <= axis < len(shape):
        raise JaxmxValueError(
            f"axis {axis} is out of range for {operand}, which has shape {tuple(shape)}"
        )
    return axis % len(shape)


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class MXTensor:
    """An array whose values are element × block scale × factor. Make one with `quantize`.

    The three leaves share their leading axes, the rows: the logical axes in order, less the block
    axis. That one comes last in `codes` (uint8, packed) and `scales` (uint8, one a block), and
    ends in `padding` zero elements that never show. `factor_bits` holds each row's f32 factor as
    uint32, so that a filter for float leaves passes the whole tensor by. The shape derives from the
    leaves, so JAX may add or remove leading axes. `dtype_name` is the type that `autocast` shows
    to a model in the tensor's place; it changes no value.
    """

    codes: Any
    scales: Any
    factor_bits: Any
    format: str = dataclasses.field(metadata=_STATIC)
    axis_from_end: int = dataclasses.field(default=-1, metadata=_STATIC)
    padding: int = dataclasses.field(default=0, metadata=_STATIC)
    dtype_name: str = dataclasses.field(default="float32", metadata=_STATIC)

    # Makes NumPy leave `array @ tensor` to __rmatmul__.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        """Refuse a tree map that took the leaves for numbers.

        This cannot wait until the tensor is used: an optimizer casts its results back to bytes.
        """
        leaves = (self.codes, self.scales, self.factor_bits)
        for leaf, dtype in zip(leaves, _LEAF_DTYPES, strict=True):
            found = getattr(leaf, "dtype", dtype)
            if found is not dtype and found != dtype and _holds_numbers(leaf) and self._is_whole():
                raise JaxmxTypeError(
                    f"a packed {self.format} weight holds bits, not numbers, but a tree map turned "
                    f"its {dtype} leaf into {found}, as an optimizer step or a cast does; keep "
                    "packed weights out of that tree, or skip them with "
                    "is_leaf=lambda x: isinstance(x, jaxmx.MXTensor)"
                )

    def _is_whole(self) -> bool:
        """Whether the leaves have a tensor's shapes, unlike a tree of their norms or sizes."""
        codes: Any = getattr(self.codes, "shape", ())
        scales: Any = getattr(self.scales, "shape", ())
        block_bytes = FORMATS[self.format].block_bytes
        return bool(scales) and codes == (*scales[:-1], scales[-1] * block_bytes)

    @classmethod
    def from_parts(cls, elements: Any, scales: Any, format: str, factor: Any = None) -> "MXTensor":
        """Build a tensor from one uint8 code an element, with blocks along the last axis.

        `scales` has a byte for each block. `factor` is a scalar, or has one value a row.
        """
        spec = get_format(format)
        elements, scales = _as_bytes(elements, "elements"), _as_bytes(scales, "scales")
        if not elements.ndim:
            raise JaxmxValueError("elements is a scalar; it needs an axis for the blocks")
        *rows, length = elements.shape
        expected = (*rows, spec.blocks(length))
        if scales.shape != expected:
            raise JaxmxValueError(
                f"scales has shape {scales.shape}, but elements of shape {elements.shape} in "
                f"blocks of {spec.block} need {expected}"
            )
        if isinstance(elements, np.ndarray) and int(elements.max(initial=0)) >> spec.element.bits:
            raise JaxmxValueError(
                f"elements holds the code {elements.max()}, but {spec.name} codes are below "
                f"{1 << spec.element.bits}; give one unpacked code a byte"
            )
        padding = -length % spec.block
        if padding:
            pad = elements.__array_namespace__().pad
            elements = pad(elements, [(0, 0)] * len(rows) + [(0, padding)])
        codes = packing.pack(elements.reshape(*expected, spec.block), spec)
        leaves = (
            codes.copy() if isinstance(codes, np.ndarray) else codes,
            scales.copy(),
            _factor_bits(factor, tuple(rows)),
        )
        codes, scales, factor_bits = (
            jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves
        )
        return cls(codes, scales, factor_bits, spec.name, -1, padding)

    @classmethod
    def from_scaled(cls, elements: Any, scales: Any, factor: Any = None) -> "MXTensor":
        """Build a tensor from an operand of `lax.scaled_dot` and its scales, with no rounding.

        Their types give the format, and their shapes the block axis. `factor` is a scalar, or has
        the shape of `elements` with one entry along the block axis.
        """
        elements, scales = jnp.asarray(elements), jnp.asarray(scales)
        spec = format_of_arrays(elements.dtype.name, scales.dtype.name)
        if spec is None:
            raise JaxmxTypeError(
                f"no format has elements of {elements.dtype} under scales of {scales.dtype}; "
                "jaxmx.quantize rounds any values to one"
            )
        shape = scales.shape
        wholes = [(*shape[:i], size * spec.block, *shape[i + 1 :]) for i, size in enumerate(shape)]
        if elements.shape not in wholes:
            raise JaxmxValueError(
                f"{spec.name} has a scale for every {spec.block} elements along one axis, but "
                f"elements has shape {elements.shape} and scales {shape}"
            )
        axis = wholes.index(elements.shape) - len(shape)
        if np.ndim(factor) == len(shape) and np.shape(factor)[axis] == 1:
            factor = jnp.squeeze(jnp.asarray(factor), axis)
        elif np.ndim(factor):
            raise JaxmxValueError(
                f"factor has shape {np.shape(factor)}; it must be a scalar, or have the axes of "
                f"elements, {elements.shape}, with one entry along axis {axis}"
            )
        codes, scales = (
            jnp.moveaxis(small_floats.codes_of(x), axis, -1) for x in (elements, scales)
        )
        tensor = cls.from_parts(codes, scales, spec.name, factor)
        return dataclasses.replace(tensor, axis_from_end=axis)

    def to_scaled(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The elements and the scales as `lax.scaled_dot` takes them, and the factor.

        JAX has no place for the factor, so multiply its result by that.
        """
        spec = FORMATS[self.format]
        if self.padding:
            raise JaxmxValueError(
                f"the block axis, of length {self.shape[self.axis]}, ends in a partial block, "
                f"which JAX's scaled operands cannot; pad it to a multiple of {spec.block}"
            )
        *rows, blocks = self.scales.shape
        codes = packing.unpack(jnp.asarray(self.codes), spec).reshape(*rows, blocks * spec.block)
        parts = (
            small_floats.as_array(codes, spec.element),
            jax.lax.bitcast_convert_type(self.scales, spec.scale_type),
            self.factor[..., None],
        )
        elements, scales, factor = (jnp.moveaxis(part, -1, self.axis) for part in parts)
        return elements, scales, factor

    @property
    def factor(self) -> jax.Array:
        """Each row's f32 multiplier."""
        if self.factor_bits.dtype == jax.dtypes.float0:
            _refuse_derivative()
        return jax.lax.bitcast_convert_type(self.factor_bits, jnp.float32)

    @property
    def ndim(self) -> int:
        return len(self.scales.shape)

    @property
    def axis(self) -> int:
        """The block axis, counted from the end."""
        # Mapping over rows can remove axes that came after the block axis.
        return max(self.axis_from_end, -self.ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        *shape, blocks = self.scales.shape
        shape.insert(self.ndim + self.axis, blocks * FORMATS[self.format].block - self.padding)
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values that the tensor stands for."""
        return jnp.dtype(self.dtype_name)

    @property
    def nbytes(self) -> int:
        leaves = (self.codes, self.scales, self.factor_bits)
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)

    @property
    def T(self) -> "MXTensor":
        return self.transpose()

    def transpose(self, *axes: Any) -> "MXTensor":
        """Permute the axes, as NumPy does. Moving the block axis alone moves no data."""
        if len(axes) == 1 and (axes[0] is None or np.ndim(axes[0]) == 1):
            axes = () if axes[0] is None else tuple(axes[0])
        order = [normalize_axis(axis, self.shape, "the tensor") for axis in axes]
        order = order or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise JaxmxValueError(f"axes {axes} are no permutation of the shape {self.shape}")
        block_axis = self.ndim + self.axis
        rows = [axis - (axis > block_axis) for axis in order if axis != block_axis]
        moved = self
        if rows != sorted(rows):
            moved = jax.tree.map(lambda x: x.transpose(*rows, *range(len(rows), x.ndim)), self)
        return dataclasses.replace(moved, axis_from_end=order.index(block_axis) - self.ndim)

    def partition_spec(self, spec: PartitionSpec) -> "MXTensor":
        """Turn a PartitionSpec for the logical shape into a tree of specs for the leaves."""
        if len(spec) > self.ndim:
            raise JaxmxValueError(f"{spec} has more entries than the shape {self.shape} has axes")
        rows = [*spec, *[None] * (self.ndim - len(spec))]
        blocks = rows.pop(self.axis)
        if blocks is not None and self.padding:
            raise JaxmxValueError(
                f"the block axis, of length {self.shape[self.axis]}, ends in a partial block and "
                f"cannot be sharded; pad it to a multiple of {FORMATS[self.format].block}"
            )
        packed = PartitionSpec(*rows, blocks)
        return dataclasses.replace(
            self, codes=packed, scales=packed, factor_bits=PartitionSpec(*rows)
        )

    def __getitem__(self, index: Any) -> Any:
        """Index as NumPy does. An index into the block axis gives f32 values, not an MXTensor."""
        entries, block_entry = _expand_index(index, self.shape, self.ndim + self.axis)
        entry = entries[block_entry]
        length = self.shape[self.axis]
        if not (isinstance(entry, slice) and entry.indices(length) == (0, length, 1)):
            leaves = (self.codes, self.scales, self.factor_bits)
            values = _dequantize(*leaves, format=FORMATS[self.format], padding=self.padding)
            return jnp.moveaxis(values, -1, self.axis)[tuple(entries)]
        # A new axis stands in for the block axis, so that NumPy's placement rules still apply.
        entries[block_entry] = None
        row_axes = self.ndim - 1
        picked = jax.tree.map(
            lambda leaf: jnp.asarray(leaf)[*entries, *[slice(None)] * (leaf.ndim - row_axes)], self
        )
        ndim = picked.factor_bits.ndim
        position = _position_in_result(entries, block_entry, ndim)
        picked = jax.tree.map(lambda leaf: leaf.squeeze(position), picked)
        return dataclasses.replace(picked, axis_from_end=position - ndim)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise JaxmxTypeError("an MXTensor is not an array; jaxmx.dequantize(t) gives its values")

    def __matmul__(self, other: Any) -> jax.Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return _matmul(other, self)

    def __repr__(self) -> str:
        if not hasattr(self.scales, "shape") or not self.ndim:
            return f"MXTensor({self.format}, {self.codes!r}, {self.scales!r}, {self.factor_bits!r})"
        return f"MXTensor({self.format}, shape={self.shape}, axis={self.axis})"


jax.tree_util.register_dataclass(MXTensor)
jax.export.register_pytree_node_serialization(
    MXTensor,
    serialized_name=f"jaxmx.MXTensor.v{packing.PACKING_VERSION}",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
    from_children=lambda static, leaves: MXTensor(*leaves, *static),
)

_dequantize = jax.jit(array_codec.dequantize, static_argnames=("format", "padding"))


def is_mx(value: Any) -> bool:
    return isinstance(value, MXTensor)


def _matmul(a: Any, b: Any) -> jax.Array:
    from jaxmx.primitives.matmul import matmul

    return matmul(a, b)


def _holds_numbers(leaf: Any) -> bool:
    """Masks, float0 cotangents, PRNG keys and bare shapes do not."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(
        leaf.dtype, jnp.number
    )


def _as_bytes(values: Any, name: str) -> Any:
    """Check for bytes. Concrete values come back in NumPy, where they can be inspected."""
    if not isinstance(values, jax.core.Tracer):
        values = np.asarray(values)
    if values.dtype != np.uint8:
        raise JaxmxTypeError(f"{name} must be uint8, not {values.dtype}; use .view('uint8')")
    return values


def _refuse_derivative(*args: Any) -> NoReturn:
    raise JaxmxTypeError(
        "an MXTensor has no derivative in its factor; multiply the result instead, as in "
        "(x @ t) * factor, or use jax.lax.stop_gradient on the factor"
    )


@jax.custom_jvp
def _without_derivative(factor: jax.Array) -> jax.Array:
    """Reading a float's bits would otherwise give a derivative of zero."""
    return factor


_without_derivative.defjvp(_refuse_derivative)


def _factor_bits(factor: Any, rows: tuple[int, ...]) -> Any:
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(factor)) else np
    factor = xp.asarray(1 if factor is None else factor).astype(np.float32)
    if xp is jnp:
        factor = _without_derivative(factor)
    try:
        return xp.broadcast_to(factor, rows).copy().view(np.uint32)
    except ValueError:
        raise JaxmxValueError(
            f"factor has shape {factor.shape}; it must be a scalar or have one value a row, {rows}"
        ) from None


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1


def _as_entry(entry: Any) -> Any:
    if isinstance(entry, list | tuple | range):
        return np.asarray(entry, None if len(entry) else np.int32)
    return entry


def _check_in_range(entry: Any, size: int) -> None:
    """JAX would clamp. Only its own arrays, which may not be computed yet, are left to that."""
    if isinstance(entry, int | np.integer | np.ndarray):
        numbers = np.asarray(entry)
        if (
            numbers.dtype.kind in "iu"
            and (bad := numbers[(numbers < -size) | (numbers >= size)]).size
        ):
            raise JaxmxIndexError(f"index {bad[0]} is out of range for an axis of length {size}")


def _expand_index(index: Any, shape: tuple[int, ...], axis: int) -> tuple[list[Any], int]:
    """Spell an index out for every axis, and find the entry that addresses `axis`."""
    entries = list(map(_as_entry, index if isinstance(index, tuple) else [index]))
    missing = len(shape) - sum(map(_axes_taken, entries))
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise JaxmxIndexError(f"too many indices for an MXTensor of shape {shape}")
    start = dots[0] if dots else len(entries)
    # An ellipsis that stands for no axis still keeps the arrays on its two sides apart.
    entries[start : start + 1] = [slice(None)] * missing or entries[start : start + 1]
    owners = [place for place, entry in enumerate(entries) for _ in range(_axes_taken(entry))]
    for size, place in zip(shape, owners, strict=True):
        _check_in_range(entries[place], size)
    return entries, owners[axis]


def _position_in_result(entries: list[Any], place: int, ndim: int) -> int:
    """Where the axis made by the basic entry at `place` lands in a result of `ndim` axes."""
    basic = [entry is None or isinstance(entry, slice) for entry in entries]
    advanced = [i for i, entry in enumerate(entries) if not basic[i] and entry is not Ellipsis]
    adjacent = bool(advanced) and advanced[-1] - advanced[0] == len(advanced) - 1
    if adjacent and advanced[0] > place:
        return sum(basic[:place])
    return ndim - sum(basic[place:])
