import pytest

from jaxmx import targets
from jaxmx.errors import DeviceError
from jaxmx.kernels import cpu as cpu_kernels
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.targets import CPU_LEVELS, check_runs_here, cpu_target

# LLVM splits or widens any vector, so these run on a CPU that has neither width.
OTHER_WIDTHS = {
    "aarch64-vectors": InstructionSet(4, 32, widens_f16=True),
    "512-bit-vectors": InstructionSet(16, 32, widens_f16=True),
}


@pytest.fixture(params=["host", "x86-64-v4", "x86-64-v3", "x86-64", *OTHER_WIDTHS])
def cpu(request, monkeypatch, tmp_path):
    """Generate kernels for each kind of CPU that this one can stand in for."""
    name = request.param
    monkeypatch.delenv("JAXMX_CPU", raising=False)
    # So that `host` reaches the bf16 tiles on Intel too. `x86-64-v4` reaches the f32 ones.
    monkeypatch.setattr(targets, "host_is_intel", lambda: False)
    if name in OTHER_WIDTHS:
        monkeypatch.setattr(cpu_kernels, "instruction_set", lambda target: OTHER_WIDTHS[name])
        monkeypatch.setenv("JAXMX_CACHE_DIR", str(tmp_path))  # the key cannot know of the patch
    elif name in CPU_LEVELS:
        if cpu_target(name) == cpu_target("host"):
            pytest.skip(f"{name} is the host's level, which is tested as `host`")
        try:
            check_runs_here(cpu_target(name))
        except DeviceError as error:
            pytest.skip(str(error))
        monkeypatch.setenv("JAXMX_CPU", name)
    return name
