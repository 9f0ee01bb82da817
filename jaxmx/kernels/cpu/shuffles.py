"""Moving lanes between vectors, in patterns that CPUs have single instructions for."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxmx.kernels.builder import Value, concatenate, constant


def zero_padded(vector: Value, lanes: int) -> Value:
    if len(vector) == lanes:
        return vector
    zeros = constant(0, vector.element, len(vector))
    return vector.shuffle(np.minimum(np.arange(lanes), len(vector)), zeros)


def repeated(vector: Value, times: int) -> Value:
    return vector.shuffle(np.tile(np.arange(len(vector)), times))


def interleaving(lanes: int, run: int, span: int, half: int) -> np.ndarray:
    """Picks that alternate runs of two vectors, from the same `half` of each `span` of lanes."""
    runs = np.arange(2 * lanes).reshape(2, lanes // span, 2, span // 2 // run, run)[:, :, half]
    return runs.transpose(1, 2, 0, 3).ravel()


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Turn n rows of 32-bit lanes into one vector of n lanes for each column."""
    lanes, columns = len(rows), len(rows[0])
    if columns > lanes:
        pieces = zip(*(row.split(lanes) for row in rows), strict=True)
        return [column for piece in pieces for column in transposed(piece)]
    vectors = [concatenate(rows[first::columns]) for first in range(columns)]
    # Which column each lane holds, shuffled alongside, so that the results can be put in order.
    labels = [np.arange(lanes) % columns] * columns
    for run in (1 << stage for stage in range(columns.bit_length() - 1)):
        for low in (position for position in range(columns) if not position & run):
            a, b = vectors[low], vectors[low + run]
            both = np.concatenate([labels[low], labels[low + run]])
            for half in (0, 1):
                picks = interleaving(lanes, run, max(4, 2 * run), half)
                vectors[low + half * run] = a.shuffle(picks, b)
                labels[low + half * run] = both[picks]
    return [vectors[position] for position in np.argsort([label[0] for label in labels])]


def transposed_fours(rows: Sequence[Value]) -> list[Value]:
    """Transpose the 4 × 4 matrix in each 128 bits of four vectors of 32-bit lanes."""

    def interleaved(a: Value, b: Value, run: int) -> list[Value]:
        return [a.shuffle(interleaving(len(a), run, 4, half), b) for half in (0, 1)]

    top, bottom = interleaved(rows[0], rows[1], 1), interleaved(rows[2], rows[3], 1)
    return [*interleaved(top[0], bottom[0], 2), *interleaved(top[1], bottom[1], 2)]


def lane_sums(vectors: Sequence[Value]) -> Value:
    return across_lanes(vectors, operator.add)


def across_lanes(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """One vector, with each vector's lanes combined into one. Their count is a power of two."""
    count = len(vectors)
    # Each step combines neighbours, so what is left of each vector stays together and in order.
    while len(vectors) > 1:
        evens = np.arange(0, 2 * len(vectors[0]), 2)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(evens, b), a.shuffle(evens + 1, b)) for a, b in pairs]
    (total,) = vectors
    while len(total) > count:
        total = combine(total[::2], total[1::2])
    return total
