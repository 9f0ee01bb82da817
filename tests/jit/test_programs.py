"""Everyday programs give jax.jit's results."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from tests.jit.agreement import as_users_have_it, describe_difference, disagreements
from tests.jit.composed import composed
from tests.jit.programs import GROUPS, algorithms, special
from tests.jit.programs.windows import random_windows


@pytest.mark.parametrize("name", GROUPS)
def test_everyday_programs(name):
    if name == "optimizer":
        pytest.importorskip("optax")
    assert disagreements(GROUPS[name], "cpu") == []


@pytest.mark.parametrize("seed", range(3))
def test_randomly_composed_programs(seed):
    assert disagreements(composed(seed), "cpu") == []


def test_random_windows():
    assert disagreements(random_windows(seed=0, count=12), "cpu") == []


def test_dots_with_every_algorithm():
    assert algorithms.wrong_dots(algorithms.drawn(seed=0), "cpu") == []


@pytest.mark.parametrize("family", special.FAMILIES)
def test_special_functions_near_their_poles_and_zeros(family):
    assert special.misses(special.FAMILIES[family], "float32", "cpu") == []


def test_special_functions_in_f64():
    assert special.misses(special.FAMILIES["hyperbolic"], "float64", "cpu") == []
    # Near their zeros, terms of about 10 cancel.
    assert special.misses(special.FAMILIES["gamma"][:2], "float64", "cpu", absolute=2e-14) == []


def test_the_comparison_sees_a_difference():
    x = np.array([1, 2, np.nan], np.float32)
    assert not describe_difference(x, x.copy())
    for other in (x * np.float32(1.0001), np.nan_to_num(x), x[:2], x.astype(np.float16)):
        assert describe_difference(other, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sines_are_exact_at_every_size(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    wide = random.uniform(-1, 1, 4000) * 2.0 ** random.integers(-40, info.maxexp, 4000)
    x = np.concatenate([wide, np.arange(1, 97) * np.pi / 2]).astype(dtype)
    with as_users_have_it(x64=True):
        found = jaxmx.jit(lambda x: (jnp.sin(x), jnp.cos(x)), target="cpu")(x)
    exact = np.sin(x.astype(np.float64)), np.cos(x.astype(np.float64))
    np.testing.assert_allclose(found, exact, rtol=3 * info.eps)


def test_a_long_sum_keeps_growing():
    mean = jaxmx.jit(lambda x: jnp.broadcast_to(x, (2**15, 2**10)).ravel().mean(), target="cpu")
    x = np.random.default_rng(0).random(2**10, np.float32)
    np.testing.assert_allclose(mean(x), x.mean(dtype=np.float64), rtol=2e-5)
