"""Convolutions and pools, which both slide a window over their input."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from jaxmx.formats import FORMATS, Format
from jaxmx.kernels.problems import formulas
from jaxmx.kernels.problems.common import Shapes, Tensor, packed_tensors
from jaxmx.kernels.problems.formulas import Formula


class Axis(NamedTuple):
    """How a window moves along one axis of the input."""

    length: int
    window: int = 1
    stride: int = 1
    low: int = 0  # padding, which crops if it is negative
    high: int = 0
    dilation: int = 1  # between the window's taps
    spacing: int = 1  # between the input's elements, with padding in the gaps

    @property
    def reach(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def count(self) -> int:  # type: ignore[override]
        """The result's length."""
        padded = (self.length - 1) * self.spacing + 1 + self.low + self.high
        return (padded - self.reach) // self.stride + 1

    def checked(self) -> "Axis":
        if min(self.window, self.stride, self.dilation, self.spacing) < 1:
            raise ValueError(f"no window moves as {self}")
        return self

    def __str__(self) -> str:
        changes = zip("wslhdg", self[1:], Axis(0)[1:], strict=True)
        text = "".join(f"{letter}{value}" for letter, value, plain in changes if value != plain)
        return f"{self.length}{text}".replace("-", "m")


@dataclass(frozen=True)
class Convolution:
    """As `lax.conv_general_dilated`, with f32 values and an f32 sum.

    x is `[batch, *lengths, groups × inputs]` and y `[batch, *counts, groups × outputs]`, or else
    both have `channels_first`, right after the batch. A dense w is `[*window, inputs, groups ×
    outputs]`, or with `outputs_first` `[groups × outputs, inputs, *window]`. A packed w has the
    same rows, and its blocks run along the inputs.
    """

    target: ClassVar[str] = "jaxmx.convolution"

    batch: int
    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # channels of one group
    outputs: int
    weights: str  # a format's name, or "f32"
    activations: str  # x is left as "f32", rounded to "bf16", or quantized along the inputs
    rule: str  # for the scales of quantized activations
    channels_first: bool
    outputs_first: bool
    finish: Formula = ()  # if any, it makes y from the sums. Its views have `finish_shape`.
    arrays: tuple[Tensor, ...] = ()  # that it reads

    def __post_init__(self) -> None:
        views = formulas.views_of(self.finish)
        formulas.check_views(views, self.arrays)
        if any(view.shape != self.finish_shape for view in views):
            raise ValueError("a view does not have the result's shape")

    @property
    def finish_shape(self) -> tuple[int, ...]:
        channels = self.groups * self.outputs
        if self.channels_first:
            return self.batch, channels, self.pixels // self.batch
        return self.pixels, channels

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.weights)

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def pixels(self) -> int:
        """Of the result, across the batch."""
        return self.batch * math.prod(axis.count for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def name(self) -> str:
        activations = "_".join(filter(None, (self.activations, self.rule)))
        kinds = f"{activations}{'T' * self.channels_first}_{self.weights}{'T' * self.outputs_first}"
        sizes = "x".join(map(str, (self.batch, *self.axes)))
        finish = f"_{formulas.digest(self)}" if self.finish else ""
        return f"convolution_{kinds}_{sizes}_{self.groups}x{self.inputs}x{self.outputs}{finish}"

    @property
    def operands(self) -> dict[str, Tensor]:
        window, outputs = [axis.window for axis in self.axes], self.groups * self.outputs
        if self.format:
            rows = (outputs, *window) if self.outputs_first else (*window, outputs)
            w = packed_tensors(self.format, rows, self.inputs)
        elif self.outputs_first:
            w = {"values": Tensor((outputs, self.inputs, *window), "f32")}
        else:
            w = {"values": Tensor((*window, self.inputs, outputs), "f32")}
        x = self._image([axis.length for axis in self.axes], self.inputs)
        parts = {f"w_{part}": tensor for part, tensor in w.items()}
        return {"x": x} | parts | formulas.named_arrays(self.arrays)

    @property
    def results(self) -> list[Tensor]:
        return [self._image([axis.count for axis in self.axes], self.outputs)]

    def _image(self, lengths: list[int], in_group: int) -> Tensor:
        channels = self.groups * in_group
        shape = (channels, *lengths) if self.channels_first else (*lengths, channels)
        return Tensor((self.batch, *shape), "f32")

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "axes": [axis[2:] for axis in self.axes],
            "groups": self.groups,
            "finish": self.finish,
            "arrays": [tensor.element for tensor in self.arrays],
            **{name: getattr(self, name) for name in _KINDS_AND_LAYOUTS},
        }

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        (batch, *lengths), w, (_, *counts) = *operands[:2], results[0]
        place, groups = 0 if settings["channels_first"] else -1, max(settings["groups"], 1)
        inputs, outputs = lengths.pop(place) // groups, counts.pop(place) // groups
        is_packed = settings["weights"] in FORMATS
        start = 0 if not settings["outputs_first"] else 1 if is_packed else 2
        moves = zip(lengths, w[start : start + len(lengths)], settings["axes"], strict=True)
        axes = tuple(Axis(length, window, *rest).checked() for length, window, rest in moves)
        if settings["activations"] not in ("f32", "bf16", *FORMATS):
            raise ValueError("its activations are of an unknown kind")
        named = {name: settings[name] for name in _KINDS_AND_LAYOUTS}
        named["finish"] = formulas.stored_formula(settings["finish"])
        named["arrays"] = formulas.stored_arrays(
            settings["arrays"], operands[4 if is_packed else 2 :]
        )
        return cls(batch, axes, groups, inputs, outputs, **named)


_KINDS_AND_LAYOUTS = ("weights", "activations", "rule", "channels_first", "outputs_first")


@dataclass(frozen=True)
class Pool:
    """The "max", "min" or "sum" of each window of f32 values. No axis has a `spacing`."""

    target: ClassVar[str] = "jaxmx.pool"

    kind: str
    axes: tuple[Axis, ...]

    @property
    def name(self) -> str:
        return f"pool_{self.kind}_{'x'.join(map(str, self.axes))}"

    @property
    def operands(self) -> dict[str, Tensor]:
        return {"x": Tensor(tuple(axis.length for axis in self.axes), "f32")}

    @property
    def results(self) -> list[Tensor]:
        return [Tensor(tuple(axis.count for axis in self.axes), "f32")]

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "axes": [axis[1:-1] for axis in self.axes]}

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        if settings["kind"] not in ("max", "min", "sum"):
            raise ValueError("it is an unknown kind of pool")
        moves = zip(operands[0], settings["axes"], strict=True)
        return cls(settings["kind"], tuple(Axis(length, *rest).checked() for length, rest in moves))
