"""The one matmul: bf16 or MX operands, an f32 sum and an f32 result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.formats import FORMATS, Format
from jaxmx.jax_private.varying import vary_alike
from jaxmx.primitives.common import (
    as_f32,
    as_floats,
    batch_in_front,
    new_primitive,
    result_aval,
)
from jaxmx.primitives.dequantize import dequantize, dequantize_p, values_aval
from jaxmx.tensor import MXTensor

FindStacks = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


class Side(NamedTuple):
    """How one operand enters the dot.

    A dense operand is one array, f32 or bf16. An MX operand is its three leaves, with its block
    axis numbered last. It either contracts just that axis, or enters `across` its blocks: as its
    dequantized values would, and against a dense operand.

    If `stacked`, each of those arrays is a layer of a stack, as in a scan. The stacks and the
    layer's index then follow them. These change nothing in the result: a kernel reads them in place
    of the layer, which the compiler then need not copy out.

    An index with axes names several layers, which fill the arrays' first axes. The stacks then have
    two axes before a layer's, through both of which it counts. Unless it is unsigned, it may hold
    -1 for a layer whose values are all NaN.
    """

    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    format: Format | None = None
    padding: int = 0
    across: bool = False
    stacked: bool = False

    def free(self, ndim: int) -> list[int]:
        return [axis for axis in range(ndim) if axis not in self.contracted + self.batch]

    @property
    def leaves(self) -> int:
        return 3 if self.format else 1

    def shape(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        """The shape of the values that `arrays` stand for."""
        if self.format is None:
            return arrays[0].shape
        *rows, blocks = arrays[1].shape
        return (*rows, blocks * self.format.block - self.padding)

    def needs_decoding(self, shape: Sequence[int]) -> bool:
        """A kernel reads across blocks only if the block axis is the one free axis."""
        return self.across and any(shape[axis] > 1 for axis in self.free(len(shape))[:-1])

    def before_transpose(self, order: Sequence[int]) -> "Side | None":
        """How a dense operand's source enters, unless that would move the result's axes."""
        free = [order[axis] for axis in self.free(len(order))]
        contracted, batch = (tuple(order[axis] for axis in axes) for axes in self[:2])
        return Side(contracted, batch) if free == sorted(free) else None

    def __repr__(self) -> str:
        kind = "stacked " * self.stacked + (self.format.name if self.format else "dense")
        return f"{kind}(contracted={self.contracted}, batch={self.batch})"


def split_operands(operands: Sequence[Any], lhs: Side) -> tuple[Sequence[Any], Sequence[Any]]:
    count = 2 * lhs.leaves + 1 if lhs.stacked else lhs.leaves
    return operands[:count], operands[count:]


def unstacked(arrays: Sequence[Any], side: Side) -> tuple[Sequence[Any], Side]:
    """The same operand, without its stacks."""
    return arrays[: side.leaves], side._replace(stacked=False)


def as_dense(arrays: Sequence[Any], side: Side) -> tuple[Sequence[Any], Side]:
    """The same operand, dequantized if it is packed."""
    if side.format is None:
        return arrays, side
    leaves, _ = unstacked(arrays, side)
    values = dequantize_p.bind(*leaves, format=side.format, padding=side.padding)
    return [values], Side(side.contracted, side.batch)


dot_general_p = new_primitive("mx_dot_general")


def dot_general(a: Any, b: Any, dimension_numbers: Any) -> jax.Array:
    """As `lax.dot_general`, where either operand may be an MXTensor.

    A dense operand is rounded to bf16. An MX operand that contracts just its block axis enters
    exactly; any other is dequantized and treated as dense. The sum and the result are f32.
    """
    return dot_of_layers(a, b, dimension_numbers, lambda arrays: ())


def dot_of_layers(a: Any, b: Any, dimension_numbers: Any, find_stacks: FindStacks) -> jax.Array:
    """`dot_general`, where `find_stacks` gives what follows a stacked operand's arrays."""
    a, b = as_operand(a, "a"), as_operand(b, "b")
    lhs, rhs = _check_dimensions(a.shape, b.shape, dimension_numbers)
    operands, sides = [], []
    for arrays, side in (_enter(a, lhs, b), _enter(b, rhs, a)):
        stacks = find_stacks(arrays)
        operands += [*arrays, *stacks]
        sides.append(side._replace(stacked=bool(stacks)))
    return dot_general_p.bind(*vary_alike(*operands), lhs=sides[0], rhs=sides[1])


def as_operand(x: Any, name: str) -> Any:
    if isinstance(x, MXTensor):
        return x
    x = as_floats(x, name)
    return x if x.dtype == jnp.bfloat16 else as_f32(x, name)


def _enter(x: Any, side: Side, other: Any) -> tuple[list[Any], Side]:
    if not isinstance(x, MXTensor):
        return [x], side
    block_axis = x.ndim + x.axis
    across = side.free(x.ndim) == [block_axis] and not isinstance(other, MXTensor)
    if side.contracted != (block_axis,) and not across:
        with jaxprs.because("a weight: the matmul does not contract just its block axis"):
            return [dequantize(x)], side
    in_leaves = [axis for axis in range(x.ndim) if axis != block_axis] + [block_axis]
    contracted, batch = (tuple(map(in_leaves.index, axes)) for axes in side[:2])
    packed = Side(contracted, batch, FORMATS[x.format], x.padding, across)
    return [x.codes, x.scales, x.factor_bits], packed


def _check_dimensions(a: Sequence[int], b: Sequence[int], numbers: Any) -> tuple[Side, Side]:
    try:
        (a_contracted, b_contracted), (a_batch, b_batch) = numbers
        lhs = Side(tuple(map(int, a_contracted)), tuple(map(int, a_batch)))
        rhs = Side(tuple(map(int, b_contracted)), tuple(map(int, b_batch)))
    except (TypeError, ValueError):
        raise JaxmxTypeError(
            "dimension_numbers must be ((a's contracted axes, b's), (a's batch axes, b's)), "
            f"not {numbers!r}"
        ) from None
    for name, shape, side in (("a", a, lhs), ("b", b, rhs)):
        axes = side.contracted + side.batch
        if len(set(axes)) < len(axes) or not all(0 <= axis < len(shape) for axis in axes):
            raise JaxmxValueError(
                f"{name} has shape {shape}, so its contracted axes {side.contracted} and batch "
                f"axes {side.batch} must be distinct, from 0 and below {len(shape)}"
            )
    pairs = (("contracted", lhs.contracted, rhs.contracted), ("batch", lhs.batch, rhs.batch))
    for kind, a_axes, b_axes in pairs:
        a_sizes, b_sizes = [a[axis] for axis in a_axes], [b[axis] for axis in b_axes]
        if a_sizes != b_sizes:
            raise JaxmxValueError(
                f"the {kind} sizes differ: a of shape {a} has {a_sizes} on axes {list(a_axes)}, "
                f"but b of shape {b} has {b_sizes} on axes {list(b_axes)}"
            )
    return lhs, rhs


def _operand_aval(avals: Sequence[ShapedArray], side: Side) -> ShapedArray:
    if side.format is None:
        return avals[0]
    return values_aval(*avals[:3], format=side.format, padding=side.padding)


@dot_general_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, lhs: Side, rhs: Side) -> ShapedArray:
    a, b = map(_operand_aval, split_operands(operands, lhs), (lhs, rhs))
    axes = [
        (a.shape[i], a.sharding.spec[i] or b.sharding.spec[j])
        for i, j in zip(lhs.batch, rhs.batch, strict=True)
    ]
    for x, side in ((a, lhs), (b, rhs)):
        axes += [(x.shape[axis], x.sharding.spec[axis]) for axis in side.free(x.ndim)]
    # A mesh axis can shard only one axis of the result: the first that asks for it.
    spec, taken = [], set[Any]()
    for _, entry in axes:
        names = set(jax.tree.leaves(entry))
        spec.append(None if names & taken else entry)
        taken |= names
    return result_aval(operands, [size for size, _ in axes], jnp.float32, spec)


def _batch_stacks(arrays: Sequence[Any], axes: Sequence[Any], side: Side) -> list[Any]:
    """What follows a mapped operand, if each example takes its own layers from the same stacks."""
    count = side.leaves
    if not side.stacked or axes[-1] is None or any(axis is not None for axis in axes[count:-1]):
        return []
    stacks, index = arrays[count:-1], jnp.moveaxis(arrays[-1], axes[-1], 0)
    if index.ndim > 1:
        return [*stacks, index]
    return [*(lax.expand_dims(stack, [0]) for stack in stacks), index.astype(jnp.uint32)]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, lhs: Side, rhs: Side) -> Any:
    groups = zip(split_operands(operands, lhs), split_operands(axes, lhs), (lhs, rhs), strict=True)
    arrays, sides, mapped = list[Any](), [], []
    for group, group_axes, side in groups:
        mapped.append(any(axis is not None for axis in group_axes[: side.leaves]))
        stacks = _batch_stacks(group, group_axes, side)
        if any(axis is not None for axis in group_axes):
            group, side = unstacked(group, side)
        if mapped[-1]:
            group = [*batch_in_front(group, group_axes[: side.leaves]), *stacks]
            side = side._replace(
                contracted=tuple(axis + 1 for axis in side.contracted),
                batch=tuple(axis + 1 for axis in side.batch),
                stacked=bool(stacks),
            )
        arrays += group
        sides.append(side)
    if not any(mapped):
        return dot_general_p.bind(*arrays, lhs=sides[0], rhs=sides[1]), None
    if all(mapped):
        sides = [side._replace(batch=(0, *side.batch)) for side in sides]
        result_axis = 0
    else:
        # The new axis is the first free axis of its side, and the other side is not copied.
        result_axis = len(lhs.batch) if mapped[0] else arrays[0].ndim - len(lhs.contracted)
    return dot_general_p.bind(*arrays, lhs=sides[0], rhs=sides[1]), result_axis


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, lhs: Side, rhs: Side) -> Any:
    result = dot_general_p.bind(*primals, lhs=lhs, rhs=rhs)
    (a, b), ((da, *_), (db, *_)) = split_operands(primals, lhs), split_operands(tangents, lhs)
    terms = []
    if not lhs.format and type(da) is not ad.Zero:
        terms.append(dot_general_p.bind(da, *b, lhs=lhs._replace(stacked=False), rhs=rhs))
    if not rhs.format and type(db) is not ad.Zero:
        terms.append(dot_general_p.bind(*a, db, lhs=lhs, rhs=rhs._replace(stacked=False)))
    if not terms:
        return result, ad.Zero(jax.typeof(result))
    return result, sum(terms[1:], terms[0])


def _transpose(cotangent: Any, *operands: Any, lhs: Side, rhs: Side) -> list[Any]:
    """The backward pass is the same dot. MX weights enter it across their blocks, still packed."""
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    a, b = split_operands(operands, lhs)
    is_lhs = ad.is_undefined_primal(a[0])
    (linear,), side, known, known_side = (a, lhs, b, rhs) if is_lhs else (b, rhs, a, lhs)
    if known_side.across:
        with jaxprs.because("a weight: a matmul across its blocks is differentiated"):
            known, known_side = as_dense(known, known_side)

    free, other_free = side.free(linear.aval.ndim), known_side.free(len(known_side.shape(known)))
    start = len(side.batch) + (len(free) if is_lhs else 0)
    from_cotangent = Side(
        tuple(range(start, start + len(other_free))), tuple(range(len(lhs.batch)))
    )
    from_other = known_side._replace(contracted=tuple(other_free), across=bool(known_side.format))
    contracted = [side.contracted[i] for i in np.argsort(known_side.contracted)]
    # Each order gives a plain matmul's gradient with no transpose after it.
    if is_lhs:
        gradient = dot_general_p.bind(cotangent, *known, lhs=from_cotangent, rhs=from_other)
        order = [*side.batch, *free, *contracted]
    else:
        gradient = dot_general_p.bind(*known, cotangent, lhs=from_other, rhs=from_cotangent)
        order = [*side.batch, *contracted, *free]
    gradient = lax.transpose(gradient, tuple(map(int, np.argsort(order)))).astype(linear.aval.dtype)
    if jax.typeof(gradient).sharding.spec != linear.aval.sharding.spec:
        gradient = jax.sharding.reshard(gradient, linear.aval.sharding)
    results[0 if is_lhs else len(a)] = gradient
    return results


batching.primitive_batchers[dot_general_p] = _batch
ad.primitive_jvps[dot_general_p] = _jvp
ad.primitive_transposes[dot_general_p] = _transpose
