"""A dot by several layers of a stack, such as a token's experts, as a fusion of its own."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxmx import jaxprs
from jaxmx.kernels import problems
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands, unstacked
from jaxmx.primitives.fused import fuse


def takes_several(primitive: Primitive, avals: Sequence[Any], **params: Any) -> bool:
    """Whether it is such a dot."""
    if primitive is not dot_general_p:
        return False
    sides = params["lhs"], params["rhs"]
    return any(map(_is_several, split_operands(avals, sides[0]), sides))


def fuse_all(root: Any) -> Any:
    def choose(equation: JaxprEqn) -> Any:
        avals = [x.aval for x in equation.invars]
        return dot if takes_several(equation.primitive, avals, **equation.params) else None

    return jaxprs.substitute(root, choose)


def _is_several(arrays: Sequence[Any], side: Side) -> bool:
    return side.stacked and arrays[-1].ndim > 0


def dot(*operands: jax.Array, lhs: Side, rhs: Side) -> jax.Array:
    """The same values. Where no kernel has the layout, the layers are copied out after all."""
    groups = split_operands(operands, lhs)
    is_left = not _is_several(groups[1], rhs)
    sides = (rhs, lhs) if is_left else (lhs, rhs)
    (a, a_side), (b, b_side) = map(unstacked, groups[::-1] if is_left else groups, sides)
    *stacks, index = groups[not is_left][b_side.leaves :]

    def plain() -> jax.Array:
        (x, left), (y, right) = map(unstacked, groups, (lhs, rhs))
        return dot_general_p.bind(*x, *y, lhs=left, rhs=right)

    a_shape, b_shape = a_side.shape(a), b_side.shape(b)
    if not all(isinstance(size, int) and size for size in (*a_shape, *b_shape, *stacks[0].shape)):
        return plain()
    lead = b[0].ndim - (stacks[0].ndim - 2)
    experts = _as_stack(stacks, b_side, b_shape, lead)
    if experts is None or a_side.across or (a_side.format and not experts.format):
        return plain()
    a_free, b_free = a_side.free(len(a_shape)), b_side.free(len(b_shape))
    picked = [axis for axis in b_free if axis < lead]
    sizes = [
        [a_shape[axis] for axis in a_side.batch],
        [b_shape[axis] for axis in picked],
        [a_shape[axis] for axis in a_free],
        [b_shape[axis] for axis in b_free[len(picked) :]],
    ]
    batch, choices, m, n = map(math.prod, sizes)
    k = math.prod(a_shape[axis] for axis in a_side.contracted)
    product = problems.Matmul(batch, m, n, k, problems.Operand(_kind(a, a_side)), experts)
    problem = problems.Experts(product, stacks[0].shape[1], choices)

    order = (*a_side.batch, *a_free, *a_side.contracted)
    rows = [leaf.transpose(order[: leaf.ndim]) for leaf in a]
    chosen = index.reshape(b_shape[:lead]).transpose((*b_side.batch, *picked))
    named = dict(zip(problem.operands, [*rows, *stacks, chosen], strict=True))
    # The kernel's axes are the batch, the choices, m and n. These are the dot's.
    to_dot = (0, 1, 3, 2) if is_left else (0, 2, 1, 3)
    in_dot = [(batch, choices, m, n)[axis] for axis in to_dot]
    what = f"matmul by {choices * batch} chosen of {stacks[0].shape[1]} {experts.kind} experts"
    (y,) = fuse(
        what,
        problem,
        named,
        batch * choices * m * n * k,
        lambda: [plain().reshape(in_dot).transpose(np.argsort(to_dot).tolist())],
    )
    if jnp.issubdtype(index.dtype, jnp.signedinteger):
        is_found = lax.broadcast_in_dim(chosen.reshape(batch, choices) >= 0, y.shape, (0, 1))
        y = jnp.where(is_found, y, jnp.nan)
    return y.transpose(to_dot).reshape([size for axis in to_dot for size in sizes[axis]])


def _kind(arrays: Sequence[jax.Array], side: Side) -> str:
    return side.format.name if side.format else "bf16" if arrays[0].dtype == jnp.bfloat16 else "f32"


def _as_stack(
    stacks: Sequence[jax.Array], side: Side, shape: Sequence[int], lead: int
) -> problems.Operand | None:
    """The stack, if each layer is a matrix as it lies. The first `lead` axes count the layers."""
    if any(axis >= lead for axis in side.batch) or any(axis < lead for axis in side.contracted):
        return None
    free = [axis for axis in side.free(len(shape)) if axis >= lead]
    for transposed, order in (
        (False, [*free, *side.contracted]),
        (True, [*side.contracted, *free]),
    ):
        is_readable = transposed == side.across if side.format else True
        if order == sorted(order) and is_readable and not (side.across and len(free) > 1):
            return problems.Operand(_kind(stacks, side), transposed, math.prod(stacks[0].shape[:2]))
    return None
