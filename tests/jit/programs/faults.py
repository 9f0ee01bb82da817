"""The smallest program that IREE gets wrong without a workaround, under that workaround's name."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from tests.jit.agreement import Group


def fault(program, *arguments, **options):
    return Group(lambda: arguments, {"program": program}, **options)


def counting(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)).reshape(shape) % 7 - 2).astype(dtype)


def sum_pool(x, stride=1, padding=(1, 1)):
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, (3,), (stride,), (padding,))


def min_pool_gradient(x):
    window = {"window_dimensions": (2,), "window_strides": (1,), "padding": ((1, 0),)}
    return primitives.select_and_scatter_add_p.bind(x, x, select_prim=lax.le_p, **window)


FAULTS = {
    "dot_algorithms._plain_dot": fault(
        lambda x: jnp.einsum("ibj,kbj->bik", x, x, precision="BF16_BF16_F32"), counting(2, 3, 4)
    ),
    "strides._crop_what_is_left_over": fault(lambda x: sum_pool(x, 2), counting(2)),
    "complex_numbers._convolve": fault(
        lambda z: lax.conv(z, z[..., :2], (1,), "SAME"), counting(1, 2, 5) * np.complex64(1 + 2j)
    ),
    # It also needs narrow_floats._widen_first.
    "repairs._widens_grouped_kernel": fault(
        lambda x, w: lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=2),
        counting(1, 2, 5, dtype=jnp.bfloat16),
        counting(2, 1, 2, dtype=jnp.bfloat16),
    ),
    "windows._winners": fault(min_pool_gradient, counting(9, dtype="uint8")),
    "gamma._in_f64": fault(lax.digamma, np.float32([-1e-8, -1e-7, -1e-6]), relative=1e-5),
    "repairs._start_pools_apart": fault(
        lambda x: (sum_pool(sum_pool(sum_pool(x))), sum_pool(-x)), counting(7)
    ),
    # On CUDA.
    "repairs._widens_unlike_types": fault(
        lambda a, b: a.astype(jnp.float32) @ b.astype(jnp.float32),
        counting(3, 5, dtype=jnp.bfloat16),
        counting(5, 4, dtype=jnp.float16),
    ),
}
