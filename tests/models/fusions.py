"""Comparing a fused function with the same one, unfused."""

import jax
import numpy as np

import jaxmx
from jaxmx.jaxprs import all_equations


def problems(fn, *args):
    """What each fusion of `fn` solves."""
    equations = all_equations(jax.make_jaxpr(fn)(*args))
    return [e.params["fusion"].problem for e in equations if e.primitive.name == "fused"]


def kinds(fn, *args):
    return sorted(type(problem).__name__ for problem in problems(fn, *args))


def run_together(calls, jit=jaxmx.jit):
    """The results of several (function, arguments), from one program."""
    results = jit(lambda inputs: [fn(*args) for (fn, _), args in zip(calls, inputs, strict=True)])(
        [args for _, args in calls]
    )
    return jax.tree.map(lambda y: np.asarray(y).astype(np.float64), results)
