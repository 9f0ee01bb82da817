import functools

import jax
import numpy as np
import pytest

import jaxmx

PATHS = {
    "eager": lambda f: f,
    "jax.jit": jax.jit,
    "kernels": functools.partial(jaxmx.jit, target="cpu"),
    "portable": functools.partial(jaxmx.jit, target="cpu", kernels=False),
}


@functools.cache
def _on_path(path, function):
    return PATHS[path](function)


@pytest.fixture(params=PATHS)
def run(request):
    """`run(f, *args)` on each of the four paths. Tests that share `f` share its compilation."""
    return lambda function, *args: _on_path(request.param, function)(*args)


@pytest.fixture
def normal():
    """Seeded f32 samples of a given shape."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
