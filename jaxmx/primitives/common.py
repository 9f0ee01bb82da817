"""What the primitives share: eager evaluation, abstract values, batching and operand checks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.tensor import MXTensor


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    """A primitive whose eager path is its own lowering, so that the two cannot differ."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def evaluate(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(evaluate)
    return primitive


def result_aval(
    operands: Sequence[ShapedArray], shape: Sequence[int], dtype: Any, spec: Sequence[Any]
) -> ShapedArray:
    """A result that is sharded as `spec` says, and varies wherever one of `operands` does."""
    base = next((aval for aval in operands if not aval.sharding.mesh.empty), operands[0])
    varying = frozenset().union(*(aval.mat.varying for aval in operands))
    return base.update(
        shape=tuple(shape),
        dtype=np.dtype(dtype),
        weak_type=False,
        sharding=NamedSharding(base.sharding.mesh, PartitionSpec(*spec)),
        manual_axis_type=base.mat.update(varying=varying),
    )


def batch_as_rows(primitive: Primitive) -> None:
    """Batch a primitive whose operands and results all start with the same row axes."""

    def rule(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        results = primitive.bind(*batch_in_front(operands, axes), **params)
        return results, [0] * len(results) if primitive.multiple_results else 0

    batching.primitive_batchers[primitive] = rule


def batch_in_front(operands: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    """Give every operand the batch axis, as its first."""
    pairs = list(zip(operands, axes, strict=True))
    aval, axis = next((jax.typeof(x), axis) for x, axis in pairs if axis is not None)
    size, mesh_axis = aval.shape[axis], aval.sharding.spec[axis]
    return [batching.bdim_at_front(x, axis, size, mesh_axis) for x, axis in pairs]


def as_floats(x: Any, name: str) -> jax.Array:
    """Check that `x` is an array of floats. f64 is rounded to f32."""
    if isinstance(x, MXTensor):
        raise JaxmxTypeError(f"{name} is already an MXTensor; jaxmx.dequantize gives its values")
    if not isinstance(x, jax.Array):
        x = jnp.asarray(x) if hasattr(x, "__jax_array__") else np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise JaxmxTypeError(
            f"{name} has dtype {x.dtype} and shape {x.shape}, but must hold floats; "
            "cast it with .astype('float32')"
        )
    if x.dtype.itemsize > 4:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
    elif isinstance(x, np.ndarray) and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder())
    return jnp.asarray(x)


def as_f32(x: Any, name: str) -> jax.Array:
    """As `as_floats`, in f32, and keeping the rounding of a narrower type."""
    x = as_floats(x, name)
    if x.dtype != jnp.float32:
        # XLA and IREE would otherwise cancel this convert against the one that made x.
        x = jax.lax.optimization_barrier(x)
    return x.astype(jnp.float32)


def from_f32(x: jax.Array, dtype: Any) -> jax.Array:
    """Convert, such that a later convert back to f32 cannot undo the rounding.

    bf16 and the MX formats round f16's largest values up to 2**16, which must stay finite here.
    """
    result = saturate(x, dtype, octaves=0).astype(dtype)
    return result if result.dtype.itemsize >= 4 else jax.lax.optimization_barrier(result)


def saturate(x: jax.Array, dtype: Any, *, octaves: int) -> jax.Array:
    """Hold f32 values to `dtype`'s largest, up to `octaves` past the power of two above it.

    Larger values are left to overflow. The derivative stays 1.
    """
    limits = jnp.finfo(dtype)
    if limits.maxexp >= np.finfo(np.float32).maxexp:
        return x
    largest, values = float(limits.max), jax.lax.stop_gradient(x)
    excess = values - jnp.clip(values, -largest, largest)
    return x - jnp.where(abs(values) <= 2.0 ** (limits.maxexp + octaves), excess, 0)


def check_mx(t: Any, name: str) -> None:
    if not isinstance(t, MXTensor):
        raise JaxmxTypeError(
            f"{name} must be an MXTensor, not {type(t).__name__}; make one with jaxmx.quantize"
        )


def as_scalar(value: Any, name: str) -> Any:
    """A real scalar as f32. A Python or NumPy number stays a constant."""
    if not isinstance(value, jax.Array):
        value = np.asarray(float(value) if isinstance(value, int) else value)
    if value.shape:
        raise JaxmxValueError(f"{name} must be a scalar, but has shape {value.shape}")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise JaxmxTypeError(f"{name} must be a real number, but has dtype {value.dtype}")
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return as_f32(value, name)
    with np.errstate(over="ignore"):
        return value.astype(np.float32)[()]
