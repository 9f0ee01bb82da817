"""JAX's convolutions and pools as fusions, which a CPU runs on generated kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxmx.formats import FORMATS
from jaxmx.jax_private.varying import vary_alike
from jaxmx.kernels.problems import Axis, Convolution, Pool
from jaxmx.lowering.xla.rules import LEAST_PRODUCTS
from jaxmx.primitives.common import as_f32
from jaxmx.primitives.dequantize import dequantize
from jaxmx.primitives.fused import fuse
from jaxmx.primitives.quantize import fake_quantize
from jaxmx.primitives.round_bf16 import round_bf16
from jaxmx.tensor import MXTensor

POOLS = ("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum")
_EXTREMES = {lax.max_p: lax.reduce_window_max_p, lax.min_p: lax.reduce_window_min_p}
_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


def choose_rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """For a dense convolution or pool that gains from a kernel. It rounds no operand."""
    name, params = equation.primitive.name, equation.params
    if name != "conv_general_dilated" and name not in POOLS:
        return None
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if not (has_kernel(equation) and all(aval.dtype in _FLOATS for aval in avals)):
        return None
    if name in POOLS:
        work = avals[-1].size * math.prod(params["window_dimensions"])
        if work < LEAST_PRODUCTS:
            return None
        if name == "reduce_window":
            return _pool_from_a_start if _only_operation(params["jaxpr"]) in _EXTREMES else None
        return functools.partial(_pool, equation.primitive)
    outputs = avals[1].shape[params["dimension_numbers"].rhs_spec[0]]
    return _dense_convolution if avals[2].size * avals[1].size >= LEAST_PRODUCTS * outputs else None


def has_kernel(equation: JaxprEqn) -> bool:
    """Whether a problem can state this convolution or pool."""
    params = equation.params
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    sizes = [size for aval in avals for size in aval.shape]
    moves = [params.get(name, ()) for name in ("window_dimensions", "window_strides", "padding")]
    return (
        all(isinstance(size, int) and size for size in sizes)
        and all(isinstance(x, int | np.integer) for x in jax.tree.leaves(moves))
        and bool(params["window_strides"])
        and params.get("batch_group_count", 1) == 1
        and params.get("out_sharding") is None
        and all(spacing == 1 for spacing in params.get("base_dilation", ()))
    )


def _pool(primitive: Primitive, x: jax.Array, **params: Any) -> jax.Array:
    kind, window = primitive.name.removeprefix("reduce_window_"), params["window_dimensions"]
    moves = (params["window_strides"], params["padding"], params["window_dilation"])
    problem, wide = Pool(kind, _axes(x.shape, window, *moves, [1] * x.ndim)), as_f32(x, "x")
    what, work = f"{kind} pool of f32{list(x.shape)}", problem.results[0].size * math.prod(window)
    (y,) = fuse(what, problem, {"x": wide}, work, lambda: [primitive.bind(wide, **params)])
    return _narrowed(y, x.dtype)


def _only_operation(reducer: Any) -> Primitive | None:
    """The primitive that a reducer applies to its two arguments, if that is all that it does."""
    if len(reducer.eqns) != 1:
        return None
    (equation,) = reducer.eqns
    takes_both = set(map(id, equation.invars)) == set(map(id, reducer.invars))
    return equation.primitive if takes_both and equation.outvars == reducer.outvars else None


def _pool_from_a_start(
    x: jax.Array, start: jax.Array, *, jaxpr: Any, consts: Any, **params: Any
) -> jax.Array:
    """JAX does not know a pool whose first value is traced, as it is in an Equinox layer."""
    combine = jaxpr.eqns[0].primitive
    y = _pool(_EXTREMES[combine], x, **params)
    return combine.bind(y, lax.full_like(y, start))


def _dense_convolution(x: jax.Array, w: jax.Array, **params: Any) -> jax.Array:
    y = convolution(as_f32(x, "x"), as_f32(w, "w"), params)
    return _narrowed(y, params["preferred_element_type"] or x.dtype)


def _narrowed(y: jax.Array, dtype: Any) -> jax.Array:
    return y if dtype == jnp.float32 else lax.optimization_barrier(y.astype(dtype))


def _axes(*columns: Sequence[Any]) -> tuple[Axis, ...]:
    """From lengths, a window, strides, pairs of padding, dilations and spacings."""
    return tuple(Axis(*map(int, jax.tree.leaves(row))) for row in zip(*columns, strict=True))


def convolution(
    x: jax.Array, w: Any, params: dict[str, Any], activations: str = "f32", rule: str = ""
) -> jax.Array:
    """`plain_convolution` as a fusion, for an equation that `has_kernel`.

    A packed `w` has its blocks along the inputs.
    """
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    if activations in FORMATS and FORMATS[activations].scale != "e8m0":
        # Its factor depends on all of x, and makes values that bf16 does not hold.
        x, activations, rule = _entered(x, params, activations, rule), "f32", ""
    rank = x.ndim - 2
    in_order, last = tuple(range(rank + 2)), (0, rank + 1, *range(1, rank + 1))
    channels_first = numbers.lhs_spec[1] < max(numbers.lhs_spec[2:])
    outputs_first = numbers.rhs_spec[0] < max(numbers.rhs_spec[2:])
    image_spec = in_order if channels_first else last
    kernel_spec = in_order if outputs_first else (rank + 1, rank, *range(rank))
    x, w = _moved(x, numbers.lhs_spec, image_spec), _moved(w, numbers.rhs_spec, kernel_spec)
    params = params | {
        "dimension_numbers": lax.ConvDimensionNumbers(image_spec, kernel_spec, image_spec)
    }

    batch, _, *lengths = (x.shape[axis] for axis in image_spec)
    outputs, inputs, *window = (w.shape[axis] for axis in kernel_spec)
    moves = (params[name] for name in ("window_strides", "padding", "rhs_dilation", "lhs_dilation"))
    is_packed = isinstance(w, MXTensor)
    problem = Convolution(
        *(batch, _axes(lengths, window, *moves), groups, inputs, outputs // groups),
        *(w.format if is_packed else "f32", activations, rule, channels_first, outputs_first),
    )
    parts = (w.codes, w.scales, w.factor_bits) if is_packed else (w,)
    entering = {"f32": "", "bf16": " rounded to bf16"}.get(activations, f" as {activations}")
    (y,) = fuse(
        f"convolution of f32{list(x.shape)}{entering} by {problem.weights}{list(w.shape)}",
        problem,
        dict(zip(problem.operands, (x, *parts), strict=True)),
        problem.pixels * problem.taps * inputs * outputs,
        lambda: [plain_convolution(x, w, params, activations, rule)],
    )
    return _moved(y, image_spec, numbers.out_spec)


def plain_convolution(
    x: jax.Array, w: Any, params: dict[str, Any], activations: str, rule: str
) -> jax.Array:
    """An f32 convolution, whose x is left as "f32", rounded to "bf16", or quantized to a format."""
    exact = {
        "precision": (lax.Precision.HIGHEST,) * 2 if isinstance(w, MXTensor) else None,
        "preferred_element_type": None,
    }
    x = _entered(x, params, activations, rule)
    w = dequantize(w) if isinstance(w, MXTensor) else w
    return lax.conv_general_dilated_p.bind(*vary_alike(x, w), **params | exact)


def _entered(x: jax.Array, params: dict[str, Any], activations: str, rule: str) -> jax.Array:
    if activations not in FORMATS:
        return x if activations == "f32" else round_bf16(x)
    axis, groups = params["dimension_numbers"].lhs_spec[1], params["feature_group_count"]
    grouped = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return fake_quantize(grouped, activations, axis + 1, rule).reshape(x.shape)


def _moved(x: Any, spec: Sequence[int], wanted: Sequence[int]) -> Any:
    """A spec says which axis plays each part, as in `lax.ConvDimensionNumbers`."""
    order = [spec[part] for part in np.argsort(wanted)]
    return x if order == sorted(order) else x.transpose(order)
