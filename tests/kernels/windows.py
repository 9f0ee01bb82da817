"""Convolutions and pools of any shape, beside their values in float64."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

import jaxmx
from jaxmx.kernels.problems import Axis
from tests import reference
from tests.kernels.operands import random_operand


def windows_of(x, axes, fill):
    """For each tap, in order, what it meets in every window of the last axes of x."""
    for place, axis in enumerate(axes, x.ndim - len(axes)):
        spaced = np.arange(-axis.low, (axis.length - 1) * axis.spacing + 1 + axis.high)
        source, remainder = np.divmod(spaced, axis.spacing)
        exists = (remainder == 0) & (source >= 0) & (source < axis.length)
        taken = np.moveaxis(x, place, -1)[..., np.where(exists, source, 0)]
        x = np.moveaxis(np.where(exists, taken, fill), -1, place)
    for tap in np.ndindex(*(axis.window for axis in axes)):
        cuts = [
            slice(i * a.dilation, length - (a.window - 1 - i) * a.dilation, a.stride)
            for i, a, length in zip(tap, axes, x.shape[x.ndim - len(axes) :], strict=True)
        ]
        yield tap, x[..., *cuts]


def convolve(x, w, axes):
    """`[batch, groups, inputs, *lengths]` by `[groups, outputs, inputs, *window]`."""
    taps = windows_of(x, axes, 0)
    y = sum(np.einsum("bgi...,goi->bgo...", met, w[..., *tap]) for tap, met in taps)
    return y.reshape(len(y), -1, *y.shape[3:])


class Convolution(NamedTuple):
    weights: str
    activations: str | None
    layout: str  # of x, w and y, with the batch N, channels C, outputs O, inputs I and axes 0 to 2
    axes: tuple[Axis, ...]
    inputs: int
    outputs: int
    groups: int = 1
    batch: int = 1
    is_finished: bool = False  # by a scale for each channel, a residual and a ReLU

    def _specs(self):
        pairs = zip(self.layout.split(), ("NC", "OI", "NC"), strict=True)
        return [tuple(map(x.index, first + "012"[: len(self.axes)])) for x, first in pairs]

    def apply(self, w, x, *others):
        _, _, strides, low, high, dilation, spacing = zip(*self.axes, strict=True)
        numbers, padding = (
            lax.ConvDimensionNumbers(*self._specs()),
            list(zip(low, high, strict=True)),
        )
        y = lax.conv_general_dilated(
            x, w, strides, padding, spacing, dilation, numbers, self.groups
        )
        return jax.nn.relu(y * lax.rsqrt(others[0]) + others[1]) if others else y

    def cast(self, *operands):
        if self.weights == "f32" and not self.is_finished:
            return self.apply(*operands)
        return jaxmx.autocast(self.apply, activations=self.activations)(*operands)

    def draw(self, rng):
        """The operands, the result, and how far from it an f32 sum may be."""
        lengths, window, *_ = zip(*self.axes, strict=True)
        x = rng.standard_normal((self.batch, self.groups, self.inputs, *lengths), np.float32)
        rows = (self.groups * self.outputs, *window)
        if self.weights == "f32":
            w = values = rng.standard_normal((*rows, self.inputs), np.float32)
            entered = x.astype(np.float64)
        else:
            w, values, _ = random_operand(rng, self.weights, 1, np.prod(rows), self.inputs)
            w = jax.tree.map(lambda leaf: np.reshape(leaf, rows + leaf.shape[2:]), w)
            entered = reference.round_bf16(x)
        if self.activations:
            entered = reference.fake_quantize(x, self.activations, "rceil", 2)
        values = np.moveaxis(values.reshape(self.groups, self.outputs, *window, -1), -1, 2)
        to_x, to_w, to_y = map(np.argsort, self._specs())
        y, size = (convolve(f(entered), f(values), self.axes) for f in (np.asarray, np.abs))
        x = x.reshape(self.batch, -1, *lengths).transpose(to_x)
        w = w.transpose(np.array([0, len(rows), *range(1, len(rows))])[to_w].tolist())
        others = []
        if self.is_finished:
            variance = rng.uniform(1, 4, (1, y.shape[1], *[1] * len(lengths))).astype(np.float32)
            residual = rng.standard_normal(y.shape, np.float32)
            others = [variance.transpose(to_y), residual.transpose(to_y)]
            y, size = np.maximum(y / np.sqrt(variance) + residual, 0), size + abs(residual)
        return (w, x, *others), y.transpose(to_y), 2.0**-20 * size.transpose(to_y)


class Pool(NamedTuple):
    kind: str
    axes: tuple[Axis, ...]

    @property
    def _neutral(self):
        return {"max": -np.inf, "min": np.inf, "add": 0.0}[self.kind]

    def cast(self, x):
        _, window, strides, low, high, dilation, _ = zip(*self.axes, strict=True)
        padding, combine = list(zip(low, high, strict=True)), getattr(lax, self.kind)
        return lax.reduce_window(
            x, self._neutral, combine, window, strides, padding, None, dilation
        )

    def draw(self, rng):
        """Whole numbers, whose sums are exact, and a NaN."""
        x = rng.integers(-99, 99, [axis.length for axis in self.axes]).astype(np.float32)
        x.flat[rng.integers(x.size)] = np.nan
        met = np.stack([values for _, values in windows_of(x, self.axes, self._neutral)])
        return (x,), {"max": np.max, "min": np.min, "add": np.sum}[self.kind](met, axis=0), 0


def check(rng, cases, jit=jaxmx.jit):
    """All from one compiled function."""
    drawn = [case.draw(rng) for case in cases]
    run = jit(lambda operands: [c.cast(*x) for c, x in zip(cases, operands, strict=True)])
    results = run([operands for operands, _, _ in drawn])
    for case, found, (_, expected, slack) in zip(cases, results, drawn, strict=True):
        try:
            reference.assert_within(found, expected, slack)
        except AssertionError as error:
            raise AssertionError(case) from error


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _random_axis(rng, longest, spacings):
    while True:
        low, high = (_pick(rng, 0, 0, 1, 1, 2, 4, -1) for _ in range(2))
        moves = _pick(rng, 1, 2, 3, 3), _pick(rng, 1, 1, 2, 2, 3, 5), low, high, _pick(rng, 1, 1, 2)
        axis = Axis(int(rng.integers(1, longest + 1)), *moves, _pick(rng, *spacings))
        if axis.count > 0:
            return axis


def random_convolution(rng):
    names = "012"[: _pick(rng, 1, 2, 2, 2, 3)]
    axes = tuple(
        _random_axis(rng, (400, 24, 6)[len(names) - 1], (1, 1, 1, 1, 2, 3, 4)) for _ in names
    )
    parts = (f"NC{names}", f"OI{names}", f"NC{names}")
    shuffled = " ".join("".join(rng.permutation(list(part))) for part in parts)
    layout = _pick(rng, " ".join(parts), f"N{names}C {names}IO N{names}C", shuffled)
    weights = _pick(rng, "f32", "f32", "f32", "mxfp4", "mxfp4", "mxint8", *reference.FORMATS)
    activations = _pick(rng, None, None, "mxint8", "mxint8", _pick(rng, *reference.FORMATS))
    sizes = _pick(rng, 1, 3, 8, 16, 33, 48, 64, 200, 1000), _pick(rng, 1, 5, 16, 40, 64, 70)
    sizes = _pick(rng, sizes, sizes, (*sizes, 3), (1, 1, _pick(rng, 3, 32, 70)))
    activations = None if weights == "f32" else activations
    options = {"batch": _pick(rng, 1, 2), "is_finished": _pick(rng, False, True)}
    return Convolution(weights, activations, layout, axes, *sizes, **options)


def random_pool(rng):
    count = _pick(rng, 1, 2, 2, 3)
    axes = [_random_axis(rng, (400, 70, 9)[count - 1], (1,)) for _ in range(count)]
    for _ in range(rng.integers(3)):
        axes.insert(_pick(rng, 0, len(axes)), Axis(_pick(rng, 1, 3, 16, 70)))
    return Pool(_pick(rng, "max", "min", "add"), tuple(axes))
