"""Choosing a target, and the device that runs it."""

from jaxmx.runtime import cuda
from jaxmx.runtime.cpu import cpu_device
from jaxmx.runtime.interface import Device
from jaxmx.targets import Target, check_runs_here, get_target, target_name


def choose_target(name: str) -> Target:
    """`auto` is the GPU if there is one, else the CPU."""
    name = target_name(name, also=("auto",))
    return get_target((cuda.best_target() or "cpu") if name == "auto" else name)


def device_for(target: Target) -> Device:
    if target.is_cuda:
        return cuda.cuda_device(target.name)
    check_runs_here(target)
    return cpu_device()
