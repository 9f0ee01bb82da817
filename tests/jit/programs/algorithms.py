"""Dots that name an algorithm, with float64 NumPy's results."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmx
from tests.jit.agreement import as_users_have_it

# The presets for 8-bit floats take no other operands.
PRESETS = [preset for preset in lax.DotAlgorithmPreset if "F8" not in preset.name]
ALGORITHMS = [*PRESETS, lax.DotAlgorithm(jnp.bfloat16, jnp.float16, jnp.float32)]
TYPES = ("float32", "bfloat16", "float16", "int8")
LAYOUTS = ("ij,jk->ik", "bij,bjk->bik", "btnh,bsnh->bnts", "ibj,kjb->kib", "bij,bij->b", "j,j->")
SIZES = dict(zip("bhijknst", (2, 8, 3, 5, 4, 2, 3, 4), strict=True))


def drawn(seed):
    """Every algorithm, pair of operand types, layout and result type at least once."""
    random = np.random.default_rng(seed)
    kinds = ALGORITHMS, list(itertools.product(TYPES, TYPES)), LAYOUTS, (None, "float32")
    count = max(map(len, kinds))
    orders = [random.permutation(count) for _ in kinds]
    return [
        [kind[place % len(kind)] for kind, place in zip(kinds, places, strict=True)]
        for places in zip(*orders, strict=True)
    ]


def wrong_dots(cases, target):
    random = np.random.default_rng(0)
    # Every type holds these operands, and their sums, exactly.
    operands = [
        [
            random.integers(-3, 4, [SIZES[axis] for axis in axes]).astype(dtype)
            for axes, dtype in zip(layout.partition("->")[0].split(","), dtypes, strict=True)
        ]
        for _, dtypes, layout, _ in cases
    ]

    def dots(operands):
        return [
            jnp.einsum(layout, *pair, precision=algorithm, preferred_element_type=result)
            for (algorithm, _, layout, result), pair in zip(cases, operands, strict=True)
        ]

    with as_users_have_it():
        found = jaxmx.jit(dots, target=target)(operands)
    return [
        case
        for case, pair, y in zip(cases, operands, found, strict=True)
        if not np.array_equal(y, np.einsum(case[2], *(x.astype(np.float64) for x in pair)))
    ]
