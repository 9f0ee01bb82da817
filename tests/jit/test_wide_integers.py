"""With x64 off, a 64-bit integer keeps its value or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from tests.holders import Plain

BIG = 2**40 + 5
TABLE = np.array([1, BIG])


def on_device(value):
    with jax.enable_x64():
        return jnp.asarray(value)


KINDS = {
    "python": int,
    "numpy scalar": np.int64,
    "numpy": lambda value: np.array([value], ">i8"),
    "unsigned": lambda value: np.array([value], np.uint64),
    "jax": lambda value: on_device(np.array([value])),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_argument_is_checked_in_every_call(kind):
    f, make = jaxmx.jit(lambda x: x), KINDS[kind]
    assert np.ravel(f(make(2**31 - 1)))[0] == 2**31 - 1
    for call in (f, lambda x: jax.jit(lambda: f(x))(), f.lower(make(1)).compile()):
        with pytest.raises(jaxmx.JaxmxError, match=r"does not fit u?int32"):
            call(make(BIG))
    with jax.enable_x64():
        assert np.ravel(f(make(BIG)))[0] == BIG


@pytest.mark.parametrize("kind", ["numpy scalar", "unsigned", "jax"])
def test_so_is_a_closure_or_an_attribute(kind):
    value = KINDS[kind](BIG)
    f, model = jaxmx.jit(lambda model: model.w), Plain(KINDS[kind](7))
    assert f(model) == 7
    model.w = value
    for call in (lambda: f(model), jaxmx.jit(lambda: value), jaxmx.jit(lambda: jnp.asarray(TABLE))):
        with pytest.raises(jaxmx.JaxmxError, match=f"{BIG}, which does not fit"):
            call()


def test_a_closure_that_numpy_brings_into_range_passes():
    assert jaxmx.jit(lambda x: x + (TABLE >> 20))(1).tolist() == [1, 2**20 + 1]


def test_a_refused_call_keeps_what_was_donated():
    f, x = jaxmx.jit(lambda x, step: (x + 1, step), donate_argnums=0), jnp.zeros(4)
    x, _ = f(x, on_device(1))
    with pytest.raises(jaxmx.JaxmxError):
        f(x, on_device(BIG))
    assert x.tolist() == [1] * 4
