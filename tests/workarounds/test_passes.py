"""Each pass and flag mends a fault that IREE still has."""

import pytest

from tests.workarounds.checking import batches, check_with, check_without, expected_failures
from tests.workarounds.passes import PASSES


@pytest.mark.parametrize("names", batches(PASSES))
def test_right_with_the_workarounds(names):
    check_with(names, PASSES, "cpu")


@pytest.mark.parametrize("name", expected_failures(PASSES))
def test_right_without_the_workaround(name):
    check_without(name, PASSES, "cpu")
