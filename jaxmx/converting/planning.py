"""Which tensors of a checkpoint to quantize, to which format, and along which axis."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import NamedTuple

from jaxmx.checkpoints.entries import Entry
from jaxmx.checkpoints.writing import row_multiple
from jaxmx.converting import quantizing, roles
from jaxmx.errors import JaxmxValueError
from jaxmx.formats import FORMATS, Format, get_scale_rule

# An error in an embedding table or in the output matrix reaches every token undiluted.
VOCABULARY_FORMAT = FORMATS["mxint8"]


class Conversion(NamedTuple):
    entries: list[Entry]  # all that is to be written
    packed: list[Entry]  # those of them that are quantized as they are read
    notes: list[str]  # for each weight that is not, why


@dataclasses.dataclass
class Plan:
    """The options of `jaxmx quantize`."""

    format: Format
    layout: str
    scale: str
    axis: int | None
    keep: list[str]
    include: list[str]

    def __post_init__(self) -> None:
        self.row_multiple = row_multiple(self.layout, self.format)
        get_scale_rule(self.scale, self.format)
        if self.axis not in (None, -2, -1, 0, 1):
            raise JaxmxValueError(
                f"--axis must be -1 for (out, in) or 0 for (in, out), not {self.axis}"
            )
        if self.axis in (0, -2) and self.layout != "jaxmx":
            raise JaxmxValueError(
                f"the {self.layout} layout only blocks the last axis; with --axis {self.axis}, "
                "use --layout jaxmx"
            )

    def apply(self, entries: Mapping[str, Entry]) -> Conversion:
        for glob in (*self.keep, *self.include):
            if not any(_matches(name, [glob]) for name in entries):
                raise JaxmxValueError(f"no tensor matches {glob!r}; jaxmx inspect lists the names")
        vocabulary = roles.vocabulary_matrices(entries.values())
        conversion = Conversion([], [], [])
        buffers: quantizing.Buffers = {}
        for entry in entries.values():
            if (axis := self._block_axis(entry)) is not None:
                is_vocabulary = entry.name in vocabulary and not _matches(entry.name, self.include)
                if reason := self._obstacle(entry, axis, is_vocabulary):
                    conversion.notes.append(f"Left {entry.name!r} as {entry.type}: {reason}.")
                else:
                    format = VOCABULARY_FORMAT if is_vocabulary else self.format
                    rule = get_scale_rule(self.scale, format)
                    entry = quantizing.quantized(entry, format, axis, rule, buffers)
                    conversion.packed.append(entry)
            conversion.entries.append(entry)
        return conversion

    def _block_axis(self, entry: Entry) -> int | None:
        """None for a tensor that is no weight, or is to be kept."""
        if not roles.holds_floats(entry) or not entry.shape or _matches(entry.name, self.keep):
            return None
        if self.axis is None:
            is_in_out = roles.is_flax_kernel(entry.name)
        else:
            # An embedding table is (token, feature) in either convention.
            is_in_out = self.axis in (0, -2) and not roles.is_embedding(entry.name)
        axis = -2 if is_in_out and len(entry.shape) > 1 else -1
        is_weight = roles.looks_like_weight(entry, self.format, axis)
        return axis if is_weight or _matches(entry.name, self.include) else None

    def _obstacle(self, entry: Entry, axis: int, is_vocabulary: bool) -> str | None:
        """Why a weight is not quantized after all."""
        if not _matches(entry.name, self.include):
            if entry.encoded:
                return "it is already quantized; --include rounds it again"
            if roles.is_computed(entry):
                return "it holds a mask or another computed table; --include quantizes it"
        if axis != -1 and self.layout != "jaxmx":
            return f"{self.layout} only blocks the last axis; --axis -1 does so for a kernel too"
        if entry.shape[axis] % self.row_multiple:
            return f"{self.layout} needs rows that are a multiple of {self.row_multiple}"
        if is_vocabulary and self.layout != "jaxmx":
            return (
                f"embeddings and output matrices get {VOCABULARY_FORMAT.name}, which {self.layout} "
                f"lacks; --include gives it {self.format.name}"
            )
        return None


def _matches(name: str, globs: list[str]) -> bool:
    """A glob matches a whole name, or the name of a layer above it."""
    return any(fnmatch.fnmatchcase(name, g + rest) for g in globs for rest in ("", "[./]*"))
