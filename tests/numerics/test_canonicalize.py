import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxmx
from jaxmx import canonicalize, dequantize, fold_scale
from jaxmx.jaxprs import all_equations
from tests import reference

T = jaxmx.MXTensor.from_parts(
    *reference.quantize(np.random.default_rng(0).standard_normal((3, 2, 40)), "mxfp4")
)
VALUES = reference.values(T)


def folds(t, *alphas):
    return functools.reduce(fold_scale, alphas, t)


def alphas_left(f, *args):
    """The alpha of each fold in `canonicalize(f)`: a number, or None if it is traced."""
    equations = all_equations(jax.make_jaxpr(canonicalize(f))(*args))
    alphas = [e.invars[3] for e in equations if e.primitive.name == "fold_scale"]
    return [float(alpha.val) if hasattr(alpha, "val") else None for alpha in alphas]


@pytest.mark.parametrize(
    ("alphas", "left"),
    [
        (lambda: (4, 8), [32]),
        (lambda: (2.0, 4.0, 8.0), [64]),
        (lambda: (jnp.float32(4), np.float32(8)), [32]),
        (lambda: (jnp.array(2), jnp.bfloat16(4), jnp.asarray(8.0)), [64]),
        (lambda: (-1 / jnp.sqrt(64.0), jnp.float32(2) * 3 + 1), [-0.875]),
        (lambda: (1,), []),
        (lambda: (4, 0.25), []),
        (lambda: (3, 1, 1, -0.5), [-1.5]),
        (lambda: (2.0**100, 2.0**100), [2.0**100, 2.0**100]),
        (lambda: (2.0**-100, 2.0**-27), [2.0**-100, 2.0**-27]),
        (lambda: (2.0**100, 2.0**100, 2.0**-100), [2.0**100]),
        (lambda: (0, 2), [0, 2]),
    ],
)
def test_constants_merge_and_one_is_dropped(alphas, left):
    def f(t):
        return folds(t, *alphas())

    assert alphas_left(f, T) == alphas_left(jax.vmap(f), T) == left
    reference.assert_ulps(dequantize(canonicalize(f)(T)), VALUES * np.prod(left, dtype=float), 2)


def test_a_traced_alpha_splits_a_chain():
    assert alphas_left(lambda t, a: folds(t, 2, 4, a, 8, 2), T, 3.0) == [8, None, 16]


def test_a_fold_that_is_also_returned_stays():
    def f(t):
        first = fold_scale(t, 4)
        return first, fold_scale(first, 8), dequantize(first)

    assert alphas_left(f, T) == [4, 32]
    first, second, values = canonicalize(f)(T)
    np.testing.assert_array_equal(reference.values(first), 4 * VALUES)
    np.testing.assert_array_equal(reference.values(second), 32 * VALUES)
    np.testing.assert_array_equal(values, 4 * VALUES)


def test_leaves_of_different_tensors_are_not_a_chain():
    def f(t):
        mixed = jaxmx.MXTensor(t.codes, fold_scale(t, 4.5).scales, t.factor_bits, "mxfp4", -1, 24)
        return dequantize(fold_scale(mixed, 2))

    np.testing.assert_array_equal(canonicalize(f)(T), 8 * VALUES)


def in_scan(f):
    return lambda t, a: lax.scan(lambda a, row: (a, f(row, a)), a, t)[1]


def in_cond(f):
    return lambda t, a: lax.cond(a > 0, f, lambda t, a: f(t, -a), t, a)


def in_while(f):
    def looped(t, a):
        start = 0, f(t, 0 * a)
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(t, a)), start)[1]

    return looped


def in_vmap(f):
    return lambda t, a: jax.vmap(f)(t, jnp.full(3, a))


NESTINGS = [lambda f: f, jax.jit, in_scan, in_cond, in_while, in_vmap, jax.checkpoint]
NESTINGS += [lambda f: jax.jit(in_scan(in_cond(f)))]


def rewritable(t, alpha):
    return folds(t, 4, 1, 8), dequantize(folds(t, 2, alpha, 0.25))


@pytest.mark.parametrize("nest", NESTINGS)
def test_rewrites_reach_nested_functions(nest):
    assert set(alphas_left(nest(rewritable), T, 4.5)) == {32}


def nested(t, alpha):
    return [nest(rewritable)(t, alpha) for nest in (in_while, in_vmap, NESTINGS[-1])]


def test_results_agree_with_and_without_it(run):
    for t, values in run(canonicalize(nested), T, 4.5) + jax.jit(nested)(T, 4.5):
        np.testing.assert_array_equal(reference.values(t), 32 * VALUES)
        np.testing.assert_array_equal(values, 2.25 * VALUES)


def test_moved_alphas_are_not_multiplied_together(run):
    def f(t, a):
        t = jax.tree.map(lambda leaf: leaf[0], t)
        return dequantize(folds(t, a, a)), dequantize(folds(t, 2.0**100, 2.0**100))

    small = fold_scale(T, 2.0**-100)
    for found in run(canonicalize(f), small, 2.0**100):
        np.testing.assert_array_equal(found, VALUES[0] * 2.0**100)


@settings(max_examples=10)
@given(st.lists(st.floats(-1024, 1024, width=32).filter(lambda a: abs(a) > 1e-3), max_size=5))
def test_values_move_by_two_ulps_a_fold_at_most(alphas):
    def f(t, *traced):
        return dequantize(folds(t, *alphas[::2], *traced))

    found = jax.jit(canonicalize(f))(T, *alphas[1::2])
    reference.assert_ulps(found, VALUES * np.prod(alphas), 2 * len(alphas))


def test_keywords_and_leaves_that_are_not_arrays():
    @canonicalize
    def f(t, *, finish, name):
        """The docstring."""
        return {"name": name, "y": finish(fold_scale(t, 2))}

    result = f(T, finish=dequantize, name="w")
    assert (result["name"], f.__doc__) == ("w", "The docstring.")
    np.testing.assert_array_equal(result["y"], 2 * VALUES)


def test_jaxmx_jit_applies_it():
    def text(*alphas):
        return jaxmx.jit(lambda t: folds(t, *alphas), target="cpu").lower(T).as_text()

    assert text(4, 8) == text(32) != text(16)
    assert text(1) == text()
