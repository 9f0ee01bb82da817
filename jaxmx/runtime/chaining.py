"""Running the pieces of a large program, one after another."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmx.lowering.iree.pieces import Piece
from jaxmx.lowering.iree.program import Program

Run = Callable[[list[Any]], list[Any]]


def chain(whole: Program, pieces: Sequence[Piece], runs: Sequence[Run]) -> Run:
    """A function from the whole program's inputs to its results. `runs` has one for each piece."""
    donated = [alias.argument for alias in whole.aliases.values()]
    count = max(number for piece in pieces for number in piece.outputs) + 1
    results = slice(len(whole.inputs), len(whole.inputs) + len(whole.outputs))

    def run(inputs: list[Any]) -> list[Any]:
        values = inputs + [None] * (count - len(inputs))
        released = _keep_shared(values, donated) if donated else ()
        for piece, run_piece in zip(pieces, runs, strict=True):
            given = run_piece([values[number] for number in piece.inputs])
            for number, value in zip(piece.outputs, given, strict=True):
                values[number] = value
            for number in piece.last_reads:
                values[number] = None
        for value in released:
            if not value.is_deleted():
                value.delete()
        return values[results]

    return run


def _keep_shared(values: list[Any], donated: Sequence[int]) -> list[Any]:
    """Put a copy in place of a donated array that is another argument too. Return the others."""
    uses, alone = collections.Counter(map(id, values)), []
    for place in donated:
        if not hasattr(value := values[place], "delete"):
            continue
        if uses[id(value)] == 1:
            alone.append(value)
        elif not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):  # keys are only read
            values[place] = jax.device_get(value)
    return alone
