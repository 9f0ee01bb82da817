import os

import pytest

from jaxmx.runtime import cuda
from tests.cuda.simulator import SimulatedGpu, build_driver, find_c_compiler


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    if not find_c_compiler():
        unavailable("the stand-in CUDA driver needs a C compiler")
    gpu = SimulatedGpu(build_driver(tmp_path_factory.mktemp("driver")))
    if not gpu.is_the_driver:
        unavailable("NVIDIA's driver is already loaded; run tests/cuda by themselves")
    return gpu


@pytest.fixture
def simulator(stand_in):
    """The stand-in with no card plugged in, and a jaxmx that has not yet looked for one."""
    cuda.get_device.cache_clear()
    yield stand_in
    cuda.get_device.cache_clear()


@pytest.fixture
def gpu(simulator):
    """An sm_89 card, which runs every target. A kernel that breaks a rule fails the test."""
    with simulator.plugged_in(89):
        yield simulator


@pytest.fixture(params=["sm_86", "sm_89"])
def target(request):
    return request.param
