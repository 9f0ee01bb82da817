"""The everyday programs of tests/jit on the simulated GPU, against jax.jit on the CPU."""

import pytest

from tests.jit.agreement import disagreements
from tests.jit.composed import composed
from tests.jit.programs import GROUPS

# To keep the suite quick: the programs that are most likely to differ from the CPU.
CHOSEN = {
    "gather": ("rows", "fill", "from a slice"),
    "slices": ("own slice", "strided"),
    "scatter": ("set", "add"),
    "norms": ("layer",),
    "pooling": ("overlapping",),
    "sort": ("short",),
    "booleans": ("indexed",),
    "narrow floats": ("bf16",),
    "f32 pairs": ("pow", "atan2", "rem", "max"),
}


@pytest.mark.parametrize("name", CHOSEN)
def test_everyday_programs(gpu, name):
    group = GROUPS[name]
    programs = {key: group.programs[key] for key in CHOSEN[name]}
    assert disagreements(group._replace(programs=programs), "sm_86") == []


def test_randomly_composed_programs(gpu):
    assert disagreements(composed(100), "sm_86") == []
