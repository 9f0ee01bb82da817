"""A function's compiled programs for calls with objects. One signature can have several."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxmx.runtime.objects.reads import Reads

Run = Callable[[list[Any]], Any]


class Variants:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_signature: dict[Any, list[tuple[Reads, Run]]] = {}

    def find(self, signature: Any, objects: Sequence[Any]) -> tuple[Run, list[Any]] | None:
        """A program that fits, and the arrays that it takes from the objects."""
        try:
            variants = self._by_signature[signature]
        except (KeyError, TypeError):
            return None
        for reads, run in variants:
            if (arrays := reads.arrays(objects)) is not None:
                return run, arrays
        return None

    def add(self, signature: Any, reads: Reads, run: Run) -> None:
        # The newest comes first. Each list is replaced, since other threads may be reading it.
        known = self._by_signature
        known[signature] = [(reads, run), *known.pop(signature, ())]
        if sum(map(len, known.values())) > self._limit:
            oldest = next(iter(known))
            known[oldest] = known[oldest][:-1]
            if not known[oldest]:
                del known[oldest]
