"""Special functions, with the points where each has a pole or a zero or changes its formula."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxmx
from tests.jit.agreement import as_users_have_it

POLES = (0, -1, -2, -7, -10, -30, -1000)
HALF_TURNS = (0, math.pi / 2, math.pi, -3 * math.pi / 2, 100 * math.pi)


class Function(NamedTuple):
    ours: Any
    exact: Any
    points: tuple


def special(name, *points, before=(), after=(), module=jax.scipy.special, exact=None):
    """The function of one argument that is left when those `before` and `after` it are fixed."""

    def fixed(f):
        return lambda x: f(*before, x, *after)

    label = f"{name}({', '.join(map(str, (*before, 'x', *after)))})"
    exact = exact or getattr(np if module is jnp else scipy.special, name)
    return label, Function(fixed(getattr(module, name)), fixed(exact), points)


elementary = functools.partial(special, module=jnp)

# JAX's exponential integrals are left out: on such points they do not end under jax.jit.
FAMILIES = {
    "gamma": [
        special("gammaln", *POLES, 1, 2, 10, -2.4570247382208, -2.7476826467274),
        special("digamma", *POLES, 1.4616321449684, -0.5040830082645, -1.5734984731624),
        special("gamma", *POLES[:-1], 1),
        special("betaln", 0, 1, 8, after=(1.0,)),
    ],
    "zeta": [
        special("polygamma", *POLES, before=(1,)),
        special("polygamma", *POLES, -0.5, before=(2,)),
        special("zeta", 1, 30, after=(0.75,)),
        special("zeta", *POLES, before=(4.0,)),
    ],
    "incomplete": [
        special("gammainc", 0, 1, 2.5, before=(2.5,)),
        special("gammaincc", 0, 1, 60, before=(0.5,)),
        special("gammainc", 0, 3, after=(3.0,)),
        special("betainc", 0, 0.5, 1, before=(0.5, 3.0)),
    ],
    "error": [
        special("erf", 0, 1, -4),
        special("erfc", 0, 1, -2, 2, 8),
        special("erfinv", 0, 1, -1),
        special("ndtr", 0, 1, -12),
        special("log_ndtr", 0, 5, -10, -20),
        special("ndtri", 0, 0.5, 1),
    ],
    "bessel": [special(name, 0, 8, -8) for name in ("i0", "i0e", "i1", "i1e")],
    "logarithms": [
        special("spence", 0, 1, 2, 12.5951703698450),
        special("logit", 0, 0.5, 1),
        special("expit", 0, 80, -80),
        special("entr", 0, 1),
        special("xlog1py", 0, -1, before=(2.0,)),
        *(elementary(name, 0, 1) for name in ("log", "log2", "log10", "sqrt", "cbrt")),
        *(elementary(name, 0, -1, 88) for name in ("log1p", "expm1", "exp", "exp2")),
    ],
    "circular": [
        *(elementary(name, *HALF_TURNS) for name in ("sin", "cos", "tan")),
        *(elementary(name, 0, 1, -1) for name in ("arcsin", "arccos", "arctan", "sinc")),
    ],
    "hyperbolic": [
        *(elementary(name, 0, 1, -9, 89) for name in ("sinh", "cosh", "tanh")),
        *(elementary(name, 0, 1, -1) for name in ("arcsinh", "arccosh", "arctanh")),
    ],
}


def around(points, dtype):
    """Both sides of each point, from its nearest neighbours outwards, and sizes of every order."""
    info = np.finfo(dtype)
    steps = np.geomspace(info.eps, 0.9, 24)
    sizes = np.geomspace(1e-30, 1e30, 31)
    near = [point + sign * steps * (abs(point) or 1) for point in points for sign in (1, -1)]
    return np.concatenate([*near, sizes, -sizes, np.linspace(-12.1, 12.1, 40)]).astype(dtype)


def misses(functions, dtype, target, absolute=0):
    """Where jaxmx.jit is further from SciPy, in float64, than rounding or jax.jit explains."""
    functions = dict(functions)
    xs = {name: around(f.points, dtype) for name, f in functions.items()}

    def together(xs):
        return {name: f.ours(xs[name]) for name, f in functions.items()}

    with as_users_have_it(x64=dtype == "float64"):
        found, xla = jaxmx.jit(together, target=target)(xs), jax.jit(together)(xs)
    info, report = np.finfo(dtype), []
    for name, x in xs.items():
        x, y, peer = (np.asarray(values, np.float64) for values in (x, found[name], xla[name]))
        with np.errstate(all="ignore"):
            exact = functions[name].exact(x)
            allowed = 100 * info.eps * np.abs(exact) + 10 * info.tiny + absolute
            allowed += 4 * np.nan_to_num(np.abs(peer - exact), posinf=0)
            is_right = (np.abs(y - exact) <= allowed) & np.isfinite(exact)
            for other in (exact.astype(dtype), peer):
                is_right |= (y == other) | (np.isnan(y) & np.isnan(other))
        wrong = np.flatnonzero(~is_right)
        report += [
            f"{name} at {x[i]:.17g}: {y[i]:.17g} is not {exact[i]:.17g} (jax.jit: {peer[i]:.17g})"
            for i in wrong[:: len(wrong) // 6 + 1]
        ]
    return report
