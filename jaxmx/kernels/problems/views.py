"""Where each element of a broadcast, transposed, reshaped or sliced array is stored."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# An axis is split into runs of (size, stride), outermost first. A broadcast has a stride of 0.
Axis = tuple[tuple[int, int], ...]


class Shift(NamedTuple):
    """A dynamic slice's start: `wrap` is added if it is negative, and it is held to `most`."""

    array: Any
    wrap: int
    stride: int
    most: int


class View(NamedTuple):
    """The methods give None where no view can stand for the result."""

    array: Any  # a problem's array, by number; or None, for the positions themselves
    axes: tuple[Axis, ...]
    offset: int = 0
    shifts: tuple[Shift, ...] = ()

    @classmethod
    def whole(cls, array: Any, shape: Sequence[int]) -> "View":
        return cls(array, _in_order(tuple(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.axes)

    @property
    def is_in_order(self) -> bool:
        """Whether it is the start of its array, as that is stored."""
        return self == View.whole(self.array, self.shape)

    def varies(self, axis: int) -> bool:
        return any(stride for _, stride in self.axes[axis])

    def is_contiguous(self, axis: int) -> bool:
        return [stride for _, stride in self.axes[axis]] in ([], [1])

    def fits(self, size: int) -> bool:
        """Whether it stays inside an array of this size."""
        reaches = [(count - 1) * stride for axis in self.axes for count, stride in axis]
        reaches += [shift.most * shift.stride for shift in self.shifts]
        back, forth = (sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
        return self.offset + back >= 0 and self.offset + forth < size

    def transpose(self, order: Iterable[int]) -> "View":
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def group(self, *groups: Iterable[int]) -> "View":
        """With one axis for each group of axes."""
        runs = ([run for axis in axes for run in self.axes[axis]] for axes in groups)
        return self._replace(axes=tuple(map(_joined, runs)))

    def broadcast(self, shape: Sequence[int], places: Iterable[int]) -> "View":
        own = dict(zip(places, self.axes, strict=True))
        axes = (own.get(place) or _joined([(size, 0)]) for place, size in enumerate(shape))
        return self._replace(axes=tuple(axes))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        runs, axes = list(_joined(run for axis in self.axes for run in axis)), []
        for wanted in reversed(shape):
            taken = []
            while wanted > 1:
                size, stride = runs.pop()
                if wanted % size and size % wanted:
                    return None
                if size > wanted:
                    runs.append((size // wanted, stride * wanted))
                taken.append((min(size, wanted), stride))
                wanted //= min(size, wanted)
            axes.append(tuple(reversed(taken)))
        return self._replace(axes=tuple(reversed(axes)))

    def slice(
        self, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int] | None = None
    ) -> "View | None":
        axes, offset = list(self.axes), self.offset
        # JAX passes NumPy's integers on as they are, and a view is stored as JSON.
        for axis, (start, size) in enumerate(zip(map(int, starts), sizes, strict=True)):
            step = int(steps[axis]) if steps else 1
            if (start, size) == (0, self.shape[axis]):
                continue
            if len(axes[axis]) > 1:
                return None
            stride = axes[axis][0][1]
            axes[axis], offset = _joined([(size, stride * step)]), offset + start * stride
        return self._replace(axes=tuple(axes), offset=offset)

    def reverse(self, reversed_axes: Iterable[int]) -> "View":
        axes, offset = list(self.axes), self.offset
        for axis in reversed_axes:
            offset += sum((size - 1) * stride for size, stride in axes[axis])
            axes[axis] = tuple((size, -stride) for size, stride in axes[axis])
        return self._replace(axes=tuple(axes), offset=offset)

    def dynamic_slice(self, starts: Sequence[Any], sizes: Sequence[int]) -> "View | None":
        """A start is a number, or else a shift's array and `wrap`."""
        fixed = [
            min(max(start, 0), whole - size) if isinstance(start, int) else 0
            for start, whole, size in zip(starts, self.shape, sizes, strict=True)
        ]
        if (first := self.slice(fixed, sizes)) is None:
            return None
        shifts = (
            Shift(start[0], start[1], axis[0][1], whole - size)
            for start, axis, whole, size in zip(starts, self.axes, self.shape, sizes, strict=True)
            if size < whole and not isinstance(start, int)
        )
        return first._replace(shifts=(*self.shifts, *shifts))

    def inverse(self, shape: Sequence[int]) -> "View | None":
        """For a view that only reorders an array of `shape`: each element's place in the view."""
        runs, places = [run for axis in self.axes for run in axis], 1
        moves = []
        for size, stride in reversed(runs):
            moves.append((stride, size, places))
            places *= size
        ordered = tuple((size, place) for _, size, place in sorted(moves, reverse=True))
        return View(None, (ordered,)).reshape(shape)


# A model's layers repeat their shapes, and matching works these out thousands of times.
@functools.lru_cache(maxsize=1024)
def _in_order(shape: tuple[int, ...]) -> tuple[Axis, ...]:
    return tuple(_joined([(size, math.prod(shape[i + 1 :]))]) for i, size in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def _shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size for size, _ in axis) for axis in axes)


def _joined(runs: Iterable[tuple[int, int]]) -> Axis:
    """The fewest runs that visit the same places, so that equal views compare equal."""
    joined: list[tuple[int, int]] = []
    for size, stride in runs:
        if size > 1 and joined and joined[-1][1] == size * stride:
            joined[-1] = (joined[-1][0] * size, stride)
        elif size > 1:
            joined.append((size, stride))
    return tuple(joined)
