import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx

W = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
X = np.linspace(-1, 1, 64, dtype=np.float32)


def with_custom_rule(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: (f(*primals), *tangents))
    return wrapped


NESTINGS = {
    "jit": lambda f, x: jax.jit(lambda x: f(x) + 1)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "custom_jvp": lambda f, x: with_custom_rule(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, s: (f(c) * x + s, c), x, X[:3], reverse=True)[1][0],
    "while": lambda f, x: lax.while_loop(
        lambda c: c[0] < x[-1] + 1, lambda c: (c[0] + 1, f(c[1]) + x), (0.0, x)
    )[1],
    "cond": lambda f, x: lax.cond(x[0] < 0, f, lambda x: x, x),
}


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_what_an_inner_jit_closes_over_is_no_constant(nest, kind):
    w = kind(W)
    layer = jax.jit(lambda x: jnp.tanh(x @ w))
    text = jaxmx.jit(lambda x: nest(layer, x)).lower(X).as_text()
    assert len(text) < W.nbytes


def test_lifting_keeps_the_values():
    layer = jax.jit(lambda x: jnp.tanh(x @ W))

    def everything(x):
        return [nest(layer, x) for nest in NESTINGS.values()]

    np.testing.assert_allclose(jaxmx.jit(everything)(X), everything(jnp.asarray(X)), atol=1e-5)
