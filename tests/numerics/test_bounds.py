import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmx
from tests import reference


def with_bound(x, w, b):
    return jaxmx.linear(x, w, b), jaxmx.linear_error_bound(x, w, b)


compiled = jax.jit(with_bound)


def exact(x, w, b):
    w = reference.values(w) if isinstance(w, jaxmx.MXTensor) else w
    return x.astype(np.float64) @ w + b


def test_the_bound_is_the_documented_formula(normal):
    x, w, b = normal(2, 3, 500), normal(500, 4), 1e7 * normal(4)
    u, ell = 2.0**-24, 2.0**-8
    size = abs(x).astype(np.float64) @ abs(w)
    product = (1 + u) * (((1 + u) ** 501 - 1) * (1 + ell) ** 2 + 2 * ell + ell**2) * size + u * size
    np.testing.assert_allclose(jaxmx.linear_error_bound(x, w), product, rtol=1e-5)
    bound = jaxmx.linear_error_bound(x, w, b)
    np.testing.assert_allclose(bound, product + u * abs(b[None, None]), rtol=1e-5)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 1 << 30),
    terms=st.sampled_from([2, 200]),
    weights=st.sampled_from([None, ("mxfp4", 0), ("nvfp4", 0), ("nvfp4", 1)]),
    spread=st.integers(0, 20),
    cancel=st.booleans(),
    bias=st.sampled_from([0, 1, 1e9]),
)
def test_the_bound_holds(seed, terms, weights, spread, cancel, bias):
    rng = np.random.default_rng(seed)
    x, w = (
        (rng.standard_normal(shape) * 2 ** rng.uniform(-spread, spread, shape)).astype(np.float32)
        for shape in ((4, terms), (terms, 5))
    )
    if cancel:  # neighbouring terms all but cancel
        x[:, 1::2], w[1::2] = x[:, ::2] * np.float32(1 + 2**-10), -w[::2]
    b = (bias * rng.standard_normal(5)).astype(np.float32)
    if weights is not None:
        format, axis = weights
        w = jaxmx.MXTensor.from_parts(*reference.quantize(w if axis else w.T, format))
        w = w if axis else w.T
    y, bound = compiled(x, w, b)
    reference.assert_within(y, exact(x, w, b), np.asarray(bound))


def test_the_bound_is_nearly_reached(run):
    # Every operand lies just under a midpoint, so every rounding errs fully and the same way.
    x, w = (np.full(shape, 1 + 2**-8 - 2**-23, np.float32) for shape in ((2, 64), (64, 3)))
    b = np.zeros(3, np.float32)
    y, bound = map(np.asarray, run(with_bound, x, w, b))
    share = abs(y - exact(x, w, b)) / bound
    assert ((share > 0.98) & (share <= 1)).all()
