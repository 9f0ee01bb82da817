"""A layer of 32 experts, of which each token uses 4.

    params = init(key)
    x, chosen, gates = inputs(key, tokens)
    one_token(params, x, chosen, gates)      # tokens = 1
    many_tokens(params, x, chosen, gates)    # any number

XLA copies `w[chosen]`, and multiplies every row of a `ragged_dot` by every expert, so these are no
fair f32 baseline. That is `function, arguments = chosen_alone(params, x, chosen, gates)`, timed as
`jax.jit(function)(*arguments)`: a plain matmul for each expert that has tokens.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

EXPERTS, CHOSEN, WIDTH = 32, 4, 1024


def init(key):
    return {"experts": jax.random.normal(key, (EXPERTS, WIDTH, WIDTH)) * WIDTH**-0.5}


def inputs(key, tokens):
    """Tokens, and what a router would give for them: their experts, and each one's share."""
    x_key, router_key = jax.random.split(key)
    scores, chosen = lax.top_k(jax.random.normal(router_key, (tokens, EXPERTS)), CHOSEN)
    return jax.random.normal(x_key, (tokens, WIDTH)), chosen, jax.nn.softmax(scores)


def one_token(params, x, chosen, gates):
    y = jnp.einsum("ti,tcio->tco", x, params["experts"][chosen])
    return (y * gates[..., None]).sum(axis=1)


def many_tokens(params, x, chosen, gates):
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
    y = lax.ragged_dot(x[order // CHOSEN], params["experts"], sizes)
    return _combine(y, jnp.argsort(order), gates)


def _combine(y, places, gates):
    return (y[places].reshape(*gates.shape, -1) * gates[..., None]).sum(axis=1)


def chosen_alone(params, x, chosen, gates):
    """A function that has this routing built in, and its arguments."""
    flat = np.ravel(chosen)
    order, used = np.argsort(flat, kind="stable"), np.unique(flat)
    ends = np.cumsum(np.bincount(flat)[used])

    def function(experts, x, gates):
        groups = jnp.split(x[order // CHOSEN], ends[:-1])
        y = jnp.concatenate([rows @ w for rows, w in zip(groups, experts, strict=True)])
        return _combine(y, np.argsort(order), gates)

    return function, ([params["experts"][expert] for expert in used], x, gates)
