"""Experts: the matmul's own strategies, on pieces of `a` that each meet one matrix of the stack.

With few choices, each is a piece as it stands. With many, the rows are first sorted into pieces of
one height, so that those of an expert share a reading of it. An expert with no rows has no piece.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmx.kernels.builder import Buffer, Value, constant, fold, index, loop, maximum, minimum, when
from jaxmx.kernels.cpu import operands, strategies
from jaxmx.kernels.cpu.isa import InstructionSet
from jaxmx.kernels.cpu.kernel import Kernel, ceil_div, launch
from jaxmx.kernels.cpu.repeating import PIECE, SHARED, repeat
from jaxmx.kernels.launch import Array, Parts, Schedule
from jaxmx.kernels.problems import Experts, Tensor

# From this height on, reading an expert again for each choice is a small part of the work.
LEAST_UNSORTED_ROWS = 32
# The height of a piece, for groups of up to so many rows on average. These fill the registers.
_HEIGHTS = ((1, 1), (3, 2), (16, 4), (64, 16), (384, 48), (math.inf, 96))
_UNUSED = -1


class _Routes(NamedTuple):
    """A slot is a row of a piece, counted across the pieces."""

    experts: Any  # for each piece, or _UNUSED
    sources: Any  # for each slot, its row of `a`
    slots: Any  # for each row of the result, or _UNUSED


def solve(schedule: Schedule, problem: Experts, isa: InstructionSet) -> list[Array]:
    batch, m, a = problem.product.batch, problem.product.m, schedule.matrix("a")
    picks = batch * problem.choices if problem.choices else m
    if problem.choices and (2 * picks <= problem.experts or batch == 1 or m >= LEAST_UNSORTED_ROWS):
        chosen = schedule.operands["chosen"]
        multiply = _multiplier(schedule, problem, isa, a, chosen, m)
        return [repeat(schedule, picks, multiply, sharing=problem.choices)]

    rows, groups = batch * (problem.choices or 1) * m, min(problem.experts, picks)
    height = _height(rows / groups)
    # A choice could name any run of the stack, so the room has to allow for that.
    most_groups = min(picks, problem.product.b.layers or 0) if problem.choices else groups
    count = min(rows, (rows + most_groups * (height - 1)) // height)
    routes = _route(schedule, problem, rows, count, height)
    pieces = _gather(schedule, a, routes, count, height)
    multiply = _multiplier(schedule, problem, isa, pieces, routes.experts, height)
    return _scatter(
        schedule, problem, repeat(schedule, count, multiply, skipping=routes.experts), routes
    )


def _height(mean_rows: float) -> int:
    """Taller pieces decode an expert less often, and shorter ones have fewer slots to spare."""
    return next(height for most, height in _HEIGHTS if mean_rows <= most)


def _multiplier(
    schedule: Schedule,
    problem: Experts,
    isa: InstructionSet,
    a: Parts[Array],
    experts: Array,
    height: int,
) -> Callable[[Schedule], Array]:
    product = dataclasses.replace(problem.product, batch=1, m=height)
    number = dataclasses.replace(experts, numbered_by=PIECE)
    a = Parts(*(dataclasses.replace(x, numbered_by=SHARED) for x in a if x))
    b = Parts(*(dataclasses.replace(x, index=number) for x in schedule.matrix("b") if x))
    return lambda piece: strategies.multiply(piece, product, isa, a, b)


def _route(schedule: Schedule, problem: Experts, rows: int, count: int, height: int) -> _Routes:
    with launch(schedule, "route") as kernel:
        sizes = (count, count * height, rows)
        routes = _Routes(*(kernel.output(Tensor((size,), "i32")) for size in sizes))
        # A slot to spare multiplies the first row, and nothing reads its sums.
        for buffer, value in zip(routes, (_UNUSED, 0, _UNUSED), strict=True):
            _fill(buffer, value)
        route = _route_choices if problem.choices else _route_groups
        route(kernel, schedule, problem, routes, height)
    return _Routes(*kernel.results[:3])


def _route_groups(
    kernel: Kernel, schedule: Schedule, problem: Experts, routes: _Routes, height: int
) -> None:
    sizes = kernel.read(schedule.operands["sizes"])
    first = maximum(kernel.read(schedule.operands["first"]).load(0), 0).to("index")

    def place(group: Value, state: list[Value]) -> list[Value]:
        start, piece = state
        size = minimum(maximum(sizes.load(group), 0).to("index"), problem.product.m - start)
        for row in loop(0, size):
            _assign(routes, piece * height + row, start + row, start + row)
        return [start + size, _add_pieces(routes, piece, first + group, size, height)]

    fold(0, problem.experts, 1, [index(0), index(0)], place)


def _route_choices(
    kernel: Kernel, schedule: Schedule, problem: Experts, routes: _Routes, height: int
) -> None:
    """A counting sort."""
    chosen, m = kernel.read(schedule.operands["chosen"]), problem.product.m
    # Each expert's number of rows, and then its next free slot.
    tally = kernel.output(Tensor((problem.product.b.layers or 0,), "i32"))

    def take(pick: Value) -> Value:
        expert = minimum(maximum(chosen.load(pick), 0), tally.size - 1).to("index")
        before = tally.load(expert)
        tally.store(before + m, expert)
        return before.to("index")

    def place(expert: Value, state: list[Value]) -> list[Value]:
        size = tally.load(expert).to("index")
        tally.store((state[0] * height).to("i32"), expert)
        return [_add_pieces(routes, state[0], expert, size, height)]

    _fill(tally, 0)
    for pick in loop(0, chosen.size):
        take(pick)
    fold(0, tally.size, 1, [index(0)], place)
    for pick in loop(0, chosen.size):
        slot = take(pick)
        for row in loop(0, m):
            _assign(routes, slot + row, pick // problem.choices * m + row, pick * m + row)


def _add_pieces(routes: _Routes, first: Value, expert: Value, rows: Value, height: int) -> Value:
    """Returns the next free piece."""
    stop = first + (rows + (height - 1)) // height
    for piece in loop(first, stop):
        routes.experts.store(expert.to("i32"), piece)
    return stop


def _assign(routes: _Routes, slot: Value, source: Value, target: Value) -> None:
    routes.sources.store(source.to("i32"), slot)
    routes.slots.store(slot.to("i32"), target)


def _fill(buffer: Buffer, value: int) -> None:
    for position in loop(0, buffer.size):
        buffer.store(constant(value, "i32"), position)


def _gather(
    schedule: Schedule, a: Parts[Array], routes: _Routes, count: int, height: int
) -> Parts[Array]:
    with launch(schedule, "gather") as kernel:
        experts, sources = kernel.read(routes.experts), kernel.read(routes.sources)
        copies = []
        for part in filter(None, a):
            (_, _, *row), element = part.tensor
            pieces = kernel.output(Tensor((count, height, *row), element))
            copies.append((kernel.read(part), pieces, row[0] if row else 1))
        least = ceil_div(4 * operands.LEAST_ELEMENTS, copies[0][2])
        for slot in loop(*kernel.spread(0, count * height, least)):
            with when(experts.load(slot // height) != _UNUSED):
                source = sources.load(slot).to("index")
                for matrix, pieces, length in copies:
                    _copy_row(matrix, source, pieces, slot, length)
    return Parts(*kernel.results)


def _scatter(schedule: Schedule, problem: Experts, sums: Array, routes: _Routes) -> list[Array]:
    n = problem.product.n
    with launch(schedule, "scatter") as kernel:
        slots, pieces = kernel.read(routes.slots), kernel.read(sums)
        y = kernel.output(*problem.results)
        for row in loop(*kernel.spread(0, slots.size, operands.LEAST_ELEMENTS // n)):
            slot = slots.load(row)
            with when(slot != _UNUSED):
                _copy_row(pieces, slot.to("index"), y, row, n)
            with when(slot == _UNUSED):
                for column in loop(0, n):
                    y.store(constant(0, "f32"), row * n + column)
    return kernel.results


def _copy_row(source: Buffer, taken: Value, target: Buffer, given: Value, length: int) -> None:
    lanes = operands.line_elements(source)
    for step, present in operands.steps(length, lanes):
        values = source.load(taken * length + step * lanes, present)
        target.store(values, given * length + step * lanes)
