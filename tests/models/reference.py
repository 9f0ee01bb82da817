"""What the tests of whole models compare with."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxmx
from jaxmx.jaxprs import all_equations
from jaxmx.primitives.fused import unfuse


def is_mx(leaf):
    return isinstance(leaf, jaxmx.MXTensor)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def bf16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def integers(seed, *shape):
    """Values whose products and sums are exact in any order, and which every format holds."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


_quantize = jax.jit(jaxmx.quantize, static_argnums=(1, 2, 3))


def pack(values, axis=-1, format="mxfp4", scale=None):
    return _quantize(jnp.asarray(values), format, axis, scale)


def decoded(tree):
    return jax.tree.map(
        lambda x: jaxmx.dequantize(x, x.dtype) if is_mx(x) else x, tree, is_leaf=is_mx
    )


def equations(fn, *args, named):
    jaxpr = unfuse(jax.make_jaxpr(fn)(*args))
    return [e for e in all_equations(jaxpr) if e.primitive.name == named]


def decoded_sizes(fn, *args):
    return [e.outvars[0].aval.size for e in equations(fn, *args, named="dequantize")]


def dot_formats(fn, *args):
    """The formats of the two sides of each of jaxmx's dots; None is dense."""
    return [
        tuple(getattr(e.params[side].format, "name", None) for side in ("lhs", "rhs"))
        for e in equations(fn, *args, named="mx_dot_general")
    ]


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
