"""Knowing by its values a matrix that was computed from a formula, and not learned."""

from typing import Any

import numpy as np

_ROWS_TESTED = 64


def is_computed_table(matrix: Any) -> bool:
    """Whether it holds a mask, a table of positions, a rotation or a bank of filters."""
    rows = np.asarray(matrix)
    with np.errstate(all="ignore"):
        first = rows[:_ROWS_TESTED].astype(np.float64)
        is_rotation = rows.shape[0] == rows.shape[1] and _are_orthogonal(first)
        return is_rotation or _is_mask(rows) or _is_position_table(first) or _are_filters(first)


def _are_orthogonal(rows: np.ndarray) -> bool:
    products = rows @ rows.T
    errors = products / products.diagonal().mean() - np.eye(len(rows))
    # Random rows of this length give 20 times as much, and storing a rotation in 16 bits a tenth.
    return bool(np.sqrt(np.square(errors).mean() * rows.shape[1]) < 0.05)


def _are_filters(rows: np.ndarray) -> bool:
    """Mostly zero and never negative, as mel filters and interpolation weights are."""
    return bool(rows.min() == 0 and 0 < np.count_nonzero(rows) < rows.size / 2)


def _is_mask(rows: np.ndarray) -> bool:
    """Zero and one other value, as in 0 and 1, or 0 and -inf."""
    if len(np.unique(rows[0].astype(np.float64))) > 2:
        return False
    others = rows[rows != 0]
    return 0 < others.size < rows.size and bool((others == others[0]).all())


def _is_position_table(rows: np.ndarray) -> bool:
    """Whether each column is n·a, sin(n·a) or cos(n·a) in row n, for an angle a of its own.

    All three start at 0 or 1, and satisfy x[n - 1] + x[n + 1] = c·x[n] for some constant c.
    """
    if len(rows) < 8 or not np.isin(rows[0], (0, 1)).all() or (rows == rows[0]).all():
        return False
    middle, sums = rows[1:-1], rows[:-2] + rows[2:]
    constants = np.nan_to_num((middle * sums).sum(0) / (middle * middle).sum(0))
    # The margin is for tables that were stored in 16 bits.
    return bool(np.linalg.norm(sums - constants * middle) < 0.02 * np.linalg.norm(middle))
