"""A transpose or a cast in front of a matmul is left to the kernel."""

import itertools

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxmx


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def test_the_kernel_is_given_the_stored_matrix():
    x, w = np.ones((2, 48), np.float32), np.ones((24, 48), np.float32)
    product = jaxmx.jit(lambda x, w: jaxmx.matmul(x, w.astype(jnp.bfloat16).T), target="cpu")
    assert b"matmul_f32_f32_1x2x24x48" in product.lower(x, w).compile().vmfb


def test_every_permutation_keeps_its_meaning():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 3), np.float32), rng.standard_normal((3, 3, 3), np.float32)
    orders = list(itertools.permutations(range(3)))

    @jaxmx.jit
    def products(x, w):
        numbers = (((1,), (1,)), ((), ()))
        cast = w.astype(jnp.bfloat16).astype(jnp.float32)
        return [jaxmx.dot_general(x, cast.transpose(order), numbers) for order in orders]

    for order, result in zip(orders, products(x, w), strict=True):
        exact = np.einsum("mk,akb->mab", rounded(x), rounded(w).transpose(order))
        np.testing.assert_allclose(result, exact, atol=1e-6)
