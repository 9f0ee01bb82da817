"""How a primitive's work can be split among devices.

The work has a few *directions*, such as a matmul's rows, its columns and its sum. Each axis of each
array runs along one of them, or stays whole. Splitting a direction splits all of its axes alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from jaxmx.formats import Format
from jaxmx.primitives.dot_general import Side, dot_general_p, split_operands
from jaxmx.primitives.quantize import quantize_p

Shape = tuple[int, ...]
# For each axis of an array, its direction, or None if it stays whole.
Axes = list[str | None]
# For each direction that is split, the number of each device's part.
Split = dict[str, np.ndarray]


class Directions(NamedTuple):
    operands: list[Axes]
    results: list[Axes]
    # Directions that split only between blocks, and how many places there are to split at.
    blocks: dict[str, int]
    # The places of operands that are too small to be worth resharding on the others' account.
    minor: Sequence[int] = ()

    @property
    def summed(self) -> set[str]:
        """The directions that the operands have, and no result has."""
        kept = {name for axes in self.results for name in axes}
        return {name for axes in self.operands for name in axes if name and name not in kept}


def directions(
    primitive: Primitive, operands: Sequence[Any], params: Mapping[str, Any]
) -> Directions:
    if primitive is dot_general_p:
        return _dot_directions(operands, params["lhs"], params["rhs"])
    format = params["format"]
    rows: Axes = [f"row{axis}" for axis in range(operands[0].ndim - 1)]
    if primitive is quantize_p:
        count = _whole_blocks(operands[0].shape[-1], [format])
    else:
        count = 1 if params["padding"] else operands[1].shape[-1]
    axes = [*rows, "blocks" if count > 1 else None]
    if primitive is quantize_p:
        return Directions([axes, rows, axes][: len(operands)], [axes, axes], {"blocks": count})
    return Directions([axes, axes, rows], [axes], {"blocks": count})


def _whole_blocks(length: int, formats: Sequence[Format]) -> int:
    """An axis that ends in padding cannot be split, so it counts as one block."""
    count, rest = divmod(length, max(format.block for format in formats))
    return 1 if rest else count


def _dot_directions(operands: Sequence[Any], lhs: Side, rhs: Side) -> Directions:
    sides = list(zip("ab", split_operands(operands, lhs), (lhs, rhs), strict=True))
    formats = [side.format for side in (lhs, rhs) if side.format]
    arrays: list[Axes] = []
    result: Axes = [f"batch{place}" for place in range(len(lhs.batch))]
    blocks, factors = {}, []
    for label, group, side in sides:
        shape = side.shape(group)
        free = side.free(len(shape))
        names = {axis: f"batch{place}" for place, axis in enumerate(side.batch)}
        names |= {axis: f"sum{place}" for place, axis in enumerate(side.contracted)}
        names |= {axis: f"{label}{axis}" for axis in free}
        axes: Axes = [names[axis] for axis in range(len(shape))]
        result += [names[axis] for axis in free]
        leaves = [axes, axes, axes[:-1]][: side.leaves]
        for group_axes in (leaves, [[None, *leaf] for leaf in leaves])[: 1 + side.stacked]:
            arrays += group_axes
            factors += [len(arrays) - 1] * bool(side.format)
        arrays += [[]] * side.stacked
        if side.format:
            blocks[names[len(shape) - 1]] = _whole_blocks(shape[-1], formats)

    def splittable(axes: Axes) -> Axes:
        return [None if blocks.get(name or "") == 1 else name for name in axes]

    return Directions(list(map(splittable, arrays)), [splittable(result)], blocks, factors)


def choose_split(
    work: Directions, shapes: Sequence[Shape], placed: Sequence[Sequence[np.ndarray | None]]
) -> Split:
    """The split that moves the least, given how the operands and then the results are `placed`.

    For each axis of each array, `placed` has the number of each device's part, or None.
    """
    count = len(work.operands)
    wishes = [
        (name, parts, shape[axis], place)
        for place, (axes, shape) in enumerate(
            zip((*work.operands, *work.results), shapes, strict=True)
        )
        for axis, (name, parts) in enumerate(zip(axes, placed[place], strict=True))
        if name and parts is not None
    ]

    def urgency(wish: tuple[str, np.ndarray, int, int]) -> tuple[bool, bool, int]:
        name, parts, _, place = wish
        holders = {i for i, axes in enumerate(work.operands) if name in axes}
        agreeing = {i for other, same, _, i in wishes if other == name and (same == parts).all()}
        # A sum that every operand splits alike costs an all-reduce, and moves no operand.
        return name in work.summed and holders <= agreeing, place >= count, math.prod(shapes[place])

    split: Split = {}
    for name, parts, size, _ in sorted(wishes, key=urgency, reverse=True):
        pieces = parts.max() + 1
        # XLA pads an uneven share with anything, which must reach no sum and no block.
        must_divide = work.blocks.get(name, size if name in work.summed else pieces)
        if name not in split and must_divide % pieces == 0 and _is_a_grid([*split.values(), parts]):
            split[name] = parts
    return split


def _is_a_grid(directions: Sequence[np.ndarray]) -> bool:
    """Whether every combination of parts has a device, and as many as any other."""
    _, counts = np.unique(np.stack(directions), axis=1, return_counts=True)
    combinations = math.prod(int(parts.max()) + 1 for parts in directions)
    return len(counts) == combinations and len(set(counts)) == 1


def devices_by_part(directions: Sequence[np.ndarray | None], devices: int) -> np.ndarray:
    """The devices, with an axis for each direction and a last one for those that share a part."""
    parts = [np.zeros(devices, int) if parts is None else parts for parts in directions]
    order = np.lexsort([np.arange(devices), *reversed(parts)])
    return order.reshape(*(int(numbers.max()) + 1 for numbers in parts), -1)


def summing_groups(split: Split, summed: set[str], devices: int) -> list[list[int]]:
    """The devices whose results add up to one. Copies of the same work are kept apart."""
    kept = [parts for name, parts in split.items() if name not in summed]
    added = [parts for name, parts in split.items() if name in summed]
    grid = np.moveaxis(devices_by_part([*kept, *added], devices), -1, 0)
    return grid.reshape(-1, math.prod(grid.shape[1 + len(kept) :])).tolist()
