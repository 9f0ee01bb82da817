"""Running many small programs as one function, under jaxmx.jit and under jax.jit."""

import contextlib
import typing

import jax
import jax.numpy as jnp
import numpy as np

import jaxmx

TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5, "complex64": 2e-5}


class Group(typing.NamedTuple):
    """Programs by name, all of the same arguments."""

    arguments: typing.Callable
    programs: dict
    x64: bool = False
    # With a tolerance, each element is held to it. Without, each array's largest sets the scale.
    relative: float | None = None


@contextlib.contextmanager
def as_users_have_it(x64=False):
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.enable_x64(x64),
    ):
        yield


def disagreements(group, target):
    def together(*arguments):
        return {name: program(*arguments) for name, program in group.programs.items()}

    with as_users_have_it(group.x64):
        arguments = group.arguments()
        found = jaxmx.jit(together, target=target)(*arguments)
        expected = jax.jit(together)(*arguments)
        pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
        return [
            f"{jax.tree_util.keystr(path)}: {difference}"
            for (path, a), b in pairs
            if (difference := describe_difference(a, b, group.relative))
        ]


def describe_difference(found, expected, relative=None):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{found.shape} is not {expected.dtype}{expected.shape}"
    if jnp.issubdtype(found.dtype, jax.dtypes.prng_key):
        found, expected = jax.random.key_data(found), jax.random.key_data(expected)
    a, b = np.asarray(found).ravel(), np.asarray(expected).ravel()
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        # As bytes, because True must be 1.
        wrong = a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
    else:
        tolerance = relative or TOLERANCES.get(a.dtype.name, 1e-12)
        a, b = (x.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for x in (a, b))
        floor = 2e-37 if relative else tolerance * np.abs(b[np.isfinite(b)]).max(initial=0)
        wrong = ~np.isclose(a, b, rtol=tolerance, atol=floor, equal_nan=True)
    places = np.flatnonzero(wrong)
    samples = ", ".join(f"[{i}] {a[i]:.9g} is not {b[i]:.9g}" for i in places[:3])
    return f"{len(places)} of {a.size} differ: {samples}" if len(places) else None
