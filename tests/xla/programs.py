"""What the tests of kernels under jax.jit share."""

import re

import jax
import ml_dtypes
import numpy as np

import jaxmx
from tests import reference


def kernels_in(compiled):
    """The problem of each kernel that an executable calls, such as matmul_f32_mxfp4_1x2x64x256."""
    return re.findall(r'kernel = \\?"(\w+x\d+)_', compiled.as_text())


def run(f, *args):
    """A function's results under jax.jit, and the kernels that gave them."""
    compiled = jax.jit(f).lower(*args).compile()
    return compiled(*args), kernels_in(compiled)


def weights(rng, *shape, format="mxfp4"):
    """`[..., in, out]`, with a factor of its own for each column, and the float64 values."""
    *stack, size_in, size_out = shape
    parts = reference.quantize(rng.standard_normal((*stack, size_out, size_in), np.float32), format)
    factor = rng.uniform(0.5, 2, (*stack, size_out)).astype(np.float32) / size_in**0.5
    packed = jaxmx.MXTensor.from_parts(*parts._replace(factor=np.float32(factor)))
    packed = packed.transpose(*range(len(stack)), len(stack) + 1, len(stack))
    return packed, reference.values(packed)


def rounded(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def assert_product(found, a, b):
    """Right to f32 summation, for float64 operands that enter exactly."""
    assert (np.abs(np.asarray(found) - a @ b) <= 2.0**-20 * (np.abs(a) @ np.abs(b))).all()
