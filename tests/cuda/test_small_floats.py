"""Floats of 8 bits and fewer on the simulated GPU."""

import operator

from tests.jit import test_small_floats as checks

pytestmark = checks.pytestmark


def test_casts(gpu):
    checks.check_casts("sm_86", checks.around_every_tie()[::31])


def test_moves(gpu):
    def moves(x, i):
        return operator.itemgetter("transpose", "join")(checks.moves(x, i))

    checks.check_operations("sm_86", moves, checks.assert_same_bits)


def test_scaled_matmul(gpu):
    checks.check_scaled_matmul("sm_86", checks.E4M3, checks.E8M0, 32, "mxfp8_e4m3")
