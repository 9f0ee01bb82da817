"""Each lowering rule mends a fault that IREE still has."""

import jax
import pytest

from tests.workarounds.checking import batches, check_with, check_without, expected_failures
from tests.workarounds.rules import RULES, Z


@pytest.mark.parametrize("names", batches(RULES))
def test_right_with_the_workarounds(names):
    check_with(names, RULES, "cpu")


@pytest.mark.parametrize("name", expected_failures(RULES))
def test_right_without_the_workaround(name):
    if name == "complex_numbers._abs" and "real" in jax.jit(jax.lax.abs).lower(Z).as_text():
        pytest.skip("this JAX takes the number apart itself, and earlier ones do not")
    check_without(name, RULES, "cpu")
