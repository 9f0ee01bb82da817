"""Run one program without its workaround, in a process that it may kill. Print how it failed."""

import sys

import tests.conftest  # noqa: F401 (JAX's settings)
from jaxmx.errors import DeviceError
from tests.workarounds.checking import WrongResultError, compare_without
from tests.workarounds.passes import PASSES
from tests.workarounds.rules import RULES

name = sys.argv[1]
try:
    compare_without(name, (RULES | PASSES)[name], "cpu")
except (DeviceError, WrongResultError) as error:
    print(error)
