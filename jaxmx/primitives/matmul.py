"""`matmul` and `linear`, which stand on dot_general."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmx.errors import JaxmxValueError
from jaxmx.primitives.common import as_f32
from jaxmx.primitives.dot_general import as_operand, dot_general


def matmul(a: Any, b: Any) -> jax.Array:
    """As `jnp.matmul`, with the numerics of `dot_general`."""
    a, b = as_operand(a, "a"), as_operand(b, "b")
    for name, x in (("a", a), ("b", b)):
        if not x.ndim:
            raise JaxmxValueError(f"{name} is a scalar, but matmul needs at least one axis")
    # Result axes are numbered from the end: -1 and -2 are the matrix, the rest its stack.
    a_stack, b_stack = ({i - x.ndim: x.shape[i] for i in range(x.ndim - 2)} for x in (a, b))
    shared = sorted(a_stack.keys() & b_stack.keys())
    if any(a_stack[i] != b_stack[i] and 1 not in (a_stack[i], b_stack[i]) for i in shared):
        raise JaxmxValueError(
            f"the leading axes of a, of shape {a.shape}, and b, of shape {b.shape}, "
            "do not broadcast"
        )
    # An axis that would be broadcast is dropped, so that no operand is ever repeated.
    batch = [i for i in shared if a_stack[i] == b_stack[i]]
    a, a_axes = _without(a, a_stack, [i for i in shared if a_stack[i] == 1 != b_stack[i]])
    b, b_axes = _without(b, b_stack, [i for i in shared if b_stack[i] == 1 != a_stack[i]])
    contracted = ((a.ndim - 1,), (max(b.ndim - 2, 0),))
    batched = ([a_axes.index(i) for i in batch], [b_axes.index(i) for i in batch])
    result = dot_general(a, b, (contracted, batched))
    order = batch + [i for i in a_axes if i not in batch] + [-2] * (a.ndim > 1)
    order += [i for i in b_axes if i not in batch] + [-1] * (b.ndim > 1)
    return jax.lax.transpose(result, [order.index(i) for i in sorted(order)])


def _without(x: Any, stack: dict[int, int], dropped: list[int]) -> tuple[Any, list[int]]:
    if dropped:
        x = x[tuple(0 if axis in dropped else slice(None) for axis in stack)]
    return x, [axis for axis in stack if axis not in dropped]


def linear(x: Any, w: Any, b: Any = None) -> jax.Array:
    """`x @ w + b`, for `w` of shape [in, out]. Quantize such weights with `axis=0`."""
    x, w, b = check_linear(x, w, b)
    y = matmul(x, w)
    return y if b is None else y + jnp.broadcast_to(b, y.shape)


def check_linear(x: Any, w: Any, b: Any) -> tuple[Any, Any, jax.Array | None]:
    x, w = as_operand(x, "x"), as_operand(w, "w")
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
        raise JaxmxValueError(
            f"w has shape {w.shape}, but must be [in, out], where `in` is the last size of x, "
            f"which has shape {x.shape}"
        )
    if b is None:
        return x, w, None
    b, result = as_f32(b, "b"), (*x.shape[:-1], w.shape[1])
    sizes = zip(reversed(b.shape), reversed(result), strict=False)
    if b.ndim > len(result) or any(size not in (1, wanted) for size, wanted in sizes):
        raise JaxmxValueError(f"b has shape {b.shape}, which does not broadcast to {result}")
    return x, w, b
