"""Each workaround for CUDA mends a fault that IREE still has."""

import pytest

from tests.workarounds.checking import batches, check_with, check_without, expected_failures
from tests.workarounds.cuda import CUDA


@pytest.mark.parametrize("names", batches(CUDA))
def test_right_with_the_workarounds(gpu, names):
    check_with(names, CUDA, "sm_86")


@pytest.mark.parametrize("name", expected_failures(CUDA))
def test_right_without_the_workaround(gpu, name):
    check_without(name, CUDA, "sm_86")
