"""A convolution's input, padded, and rounded or quantized once for all the windows that read it."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmx.formats import FORMATS
from jaxmx.kernels.builder import Value, constant, loop, minimum, when
from jaxmx.kernels.cpu.convolution.forms import Form
from jaxmx.kernels.cpu.decoders import GROUP
from jaxmx.kernels.cpu.indices import coordinates, flat_index
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div, launch
from jaxmx.kernels.cpu.operands import LEAST_ELEMENTS, steps
from jaxmx.kernels.launch import Array, Schedule
from jaxmx.kernels.problems import Axis, Convolution, Tensor


class Image(NamedTuple):
    """`[batch, *lengths, words]`. Its axes have neither padding nor spacing."""

    array: Array
    axes: tuple[Axis, ...]


def prepare_image(schedule: Schedule, problem: Convolution, form: Form, x: Array) -> Image:
    is_unpadded = all((axis.low, axis.high, axis.spacing) == (0, 0, 1) for axis in problem.axes)
    if is_unpadded and problem.activations == "f32":
        return Image(x, problem.axes)
    axes = tuple(map(_prepared, problem.axes))
    shape = (problem.batch, *(axis.length for axis in axes))
    channels, words = problem.groups * problem.inputs, problem.groups * form.words
    # Only blocks start afresh in each group.
    groups = problem.groups if problem.activations in FORMATS else 1
    with launch(schedule, "prepare") as kernel:
        values, convert = kernel.read(x), form.converter(kernel)
        image = kernel.output(Tensor((*shape, words), "i32"))
        for place in _each_pixel(kernel, shape, channels):
            pixel, (source, is_inside) = flat_index(place, shape), _source(problem, place)
            with when(is_inside):
                for group in loop(0, groups):
                    for block, length in steps(channels // groups, GROUP):
                        start = (source * groups + group) * (channels // groups) + block * GROUP
                        position = (pixel * groups + group) * (words // groups)
                        position += block * (form.group_steps * form.record)
                        for part in convert(values.load(start, length)):
                            image.store(part, position)
                            position += len(part)
            with when(is_inside == 0):
                for block, length in steps(words, GROUP):
                    image.store(constant(0, "i32", length), pixel * words + block * GROUP)
    return Image(kernel.results[0], axes)


def _each_pixel(kernel: Kernel, shape: Sequence[int], channels: int) -> Iterator[list[Value]]:
    """Wrap a `for` body in loops over the image's coordinates, with few divisions."""
    *outer, length = shape
    piece = min(length, ceil_div(LEAST_ELEMENTS // 4, channels))
    grid = (*outer, ceil_div(length, piece))
    for number in loop(*kernel.spread(0, math.prod(grid), LEAST_ELEMENTS // (piece * channels))):
        *row, part = coordinates(number, grid)
        for column in loop(part * piece, minimum((part + 1) * piece, length)):
            yield [*row, column]


def _sampling(axis: Axis) -> int:
    """Windows read only every so many of the padded input's elements."""
    return math.gcd(axis.stride, axis.dilation if axis.window > 1 else 0)


def _prepared(axis: Axis) -> Axis:
    stride, dilation = axis.stride // _sampling(axis), max(axis.dilation // _sampling(axis), 1)
    length = (axis.count - 1) * stride + (axis.window - 1) * dilation + 1
    return Axis(length, axis.window, stride, dilation=dilation)


def _source(problem: Convolution, place: list[Value]) -> tuple[Value, Value]:
    """The input's pixel at a place of the image, and whether there is one."""
    found, checks = place[:1], []
    for axis, coordinate in zip(problem.axes, place[1:], strict=True):
        spaced = coordinate * _sampling(axis) - axis.low
        found.append(spaced // axis.spacing)
        checks += [spaced >= 0, found[-1] < axis.length, spaced % axis.spacing == 0]
    shape = (problem.batch, *(axis.length for axis in problem.axes))
    return flat_index(found, shape), functools.reduce(operator.and_, checks)
