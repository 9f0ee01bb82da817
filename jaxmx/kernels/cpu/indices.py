"""From a flat index to coordinates, and back."""

from collections.abc import Sequence
from typing import Any

from jaxmx.kernels.builder import Value


def coordinates(number: Value, shape: Sequence[int]) -> list[Value]:
    found = []
    for size in reversed(shape[1:]):
        found.append(number % size)
        number = number // size
    return [number, *reversed(found)]


def flat_index(places: Sequence[Any], shape: Sequence[int]) -> Any:
    number = places[0]
    for place, size in zip(places[1:], shape[1:], strict=True):
        number = number * size + place
    return number
