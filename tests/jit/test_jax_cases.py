"""A sample of JAX's own cases. `make jax-cases` runs more."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.jit import jax_cases
from tests.jit.jax_cases import AGREES, CRASHED, REFUSED, WRONG

X = np.eye(2, dtype=np.float32)


def test_a_sample_agrees_or_is_refused_as_documented():
    outcomes = dict(jax_cases.outcomes(seed=0, count=12))
    assert len(outcomes) == 12
    assert {name: x for name, x in outcomes.items() if x.verdict in (WRONG, CRASHED)} == {}


def test_the_run_survives_a_case_that_kills_its_process():
    with jax_cases.Worker() as worker:
        assert worker.outcome(os._exit, 1).verdict == CRASHED
        assert worker.outcome(jax_cases.Outcome, AGREES).verdict == AGREES


def verdict(function):
    return jax_cases.judge(function, [X], "cpu", contextlib.nullcontext()).verdict


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.linalg.cholesky, REFUSED),
        (lambda x: lax.tan(lax.complex(x, x)), REFUSED),
        (lambda x: jax.ffi.ffi_call("my_kernel", x)(x), CRASHED),
    ],
)
def test_errors_are_told_apart(function, expected):
    assert verdict(function) == expected


def test_a_refusal_counts_only_as_the_manual_lists_it():
    for what in ("tan", "exp of complex numbers", "dot_general"):
        assert not jax_cases.is_documented(f"jaxmx.jit cannot compile {what}: a reason")


def test_a_different_result_is_wrong(monkeypatch):
    monkeypatch.setattr(jaxmx, "jit", lambda function, target: jnp.negative)
    assert (verdict(jnp.negative), verdict(jnp.abs)) == (AGREES, WRONG)
