"""The everyday programs of tests/jit on the simulated GPU, against jax.jit on the CPU."""

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx.lowering.iree import pieces
from tests.jit.agreement import disagreements
from tests.jit.composed import composed
from tests.jit.programs import GROUPS, algorithms, special
from tests.jit.programs.windows import random_windows
from tests.jit.test_ownership import PLACES, UPDATES, X, programs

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
    chosen = {key: group.programs[key] for key in CHOSEN[name]}
    assert disagreements(group._replace(programs=chosen), "sm_86") == []


def test_randomly_composed_programs(gpu):
    assert disagreements(composed(100), "sm_86") == []


def test_random_windows(gpu):
    assert disagreements(random_windows(seed=1, count=4), "sm_86") == []


def test_dots_with_every_algorithm(gpu):
    assert algorithms.wrong_dots(algorithms.drawn(seed=0), "sm_86") == []


def test_gamma_functions_near_their_poles_and_zeros(gpu):
    assert special.misses(special.FAMILIES["gamma"][:2], "float32", "sm_86") == []


def test_a_module_whose_kernels_all_run_as_it_loads(gpu):
    found = jaxmx.jit(lambda: jax.numpy.arange(6.0) ** 2, target="sm_86")()
    np.testing.assert_array_equal(found, np.arange(6.0) ** 2)


@pytest.mark.parametrize("name", ["an argument", "a value in a loop"])
def test_an_update_leaves_what_is_on_the_card(gpu, name):
    def program(x, i):
        return programs(UPDATES["scatter"], i)[name](x)

    f, x = jaxmx.jit(program, target="sm_86"), jax.numpy.array(X)
    for _ in range(2):
        np.testing.assert_array_equal(f(x, PLACES), jax.jit(program)(X, PLACES))


def test_a_program_in_pieces_with_donation(gpu, monkeypatch):
    def step(xs, y):
        scale = y.max()
        return [x - scale * y for x in xs]

    monkeypatch.setattr(pieces, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(pieces, "PIECE_SIZE", 6)
    f = jaxmx.jit(step, target="sm_86", donate_argnums=0)
    xs = f(f([jax.numpy.array(X + place) for place in range(4)], X), X)
    np.testing.assert_array_equal(xs, [X + place - 2 * 63 * X for place in range(4)])
