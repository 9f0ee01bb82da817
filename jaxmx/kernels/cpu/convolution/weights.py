"""A panel of a convolution's weights: some output channels, by as much of the window as fits."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxmx.kernels.builder import Value, concatenate, first_lanes, loop, minimum
from jaxmx.kernels.cpu import operands
from jaxmx.kernels.cpu.convolution.forms import Form, as_matmul
from jaxmx.kernels.cpu.decoders import GROUP
from jaxmx.kernels.cpu.kernel import STACK_BYTES, Kernel, ceil_div
from jaxmx.kernels.launch import Array, Parts
from jaxmx.kernels.problems import Convolution, Operand


class Chunk(NamedTuple):
    """What a panel holds at one time: a few whole runs, or some steps of one."""

    first_run: Value
    runs: Value
    first_step: Value
    steps: Value


class Panel:
    """`[runs, steps, depth, width]` words. Unless the form takes factors, each run's follow it."""

    def __init__(
        self, kernel: Kernel, problem: Convolution, form: Form, w: Parts[Array], runs: int
    ) -> None:
        self._kernel, self._problem, self._form = kernel, problem, form
        self._w, self._lanes = kernel.read_matrix(w), form.isa.lanes
        self.outputs = as_matmul(problem, problem.inputs).n  # that can share a panel
        vectors = ceil_div(self.outputs, self._lanes)
        self.vectors = ceil_div(vectors, ceil_div(vectors, form.tile_vectors))
        self.width = self.vectors * self._lanes
        self.runs = runs

        self._step_words = form.depth * self.width
        factor_words = 0 if form.takes_factors else self.width
        room = (STACK_BYTES // 4 - factor_words) // (self._step_words * form.group_steps)
        groups = _even_share(ceil_div(form.steps, form.group_steps), room)
        self.chunk_steps = min(groups * form.group_steps, form.steps)
        self._factors_start = self.chunk_steps * self._step_words
        self._run_words = self._factors_start + factor_words
        fitting = STACK_BYTES // 4 // self._run_words if self.chunk_steps == form.steps else 1
        self.chunk_runs = _even_share(self.runs, fitting)
        self._words = kernel.stack("i32", self.chunk_runs * self._run_words)

    def columns(self, run: Value, step: Value, place: Value | int) -> list[Value]:
        """Runs and steps count from the chunk's first."""
        return self._vectors(run * self._run_words + step * self._step_words + place * self.width)

    def factors(self, run: Value) -> list[Value]:
        return [x.view("f32") for x in self._vectors(run * self._run_words + self._factors_start)]

    def _vectors(self, position: Value) -> list[Value]:
        starts = range(0, self.width, self._lanes)
        return [self._words.load(position + start, self._lanes) for start in starts]

    def fill(self, chunk: Chunk, run: Value, tap: Value, origin: Value, column: Value) -> None:
        """`origin` is the group's first output channel, and `column` counts from there."""
        (self._decode if self._problem.format else self._copy)(chunk, run, tap, origin, column)

    def _copy(self, chunk: Chunk, run: Value, tap: Value, origin: Value, column: Value) -> None:
        problem, form = self._problem, self._form
        width = self.width // form.spread
        mask = first_lanes(self.outputs - column, width) if self.outputs % width else None
        by_output = np.arange(self.width).reshape(form.spread, width).T.ravel()

        def read(element: Value) -> Value:
            line = tap * problem.inputs + element
            if problem.outputs_first:
                line = line % problem.inputs * problem.taps + line // problem.inputs
            start = line * (problem.groups * problem.outputs) + origin + column
            return self._w.values.load(start, width, mask)

        for word in loop(0, chunk.steps * form.depth):
            first = (chunk.first_step * form.depth + word) * form.spread
            values = concatenate([read(first + i) for i in range(form.spread)]).shuffle(by_output)
            self._words.store(values.view("i32"), run * self._run_words + word * self.width)

    def _decode(self, chunk: Chunk, run: Value, tap: Value, origin: Value, column: Value) -> None:
        problem, form, lanes = self._problem, self._form, self._lanes
        w, row_stride = self._of_tap(tap)
        assert problem.format
        k = row_stride * problem.format.blocks(problem.inputs) * problem.format.block
        read = form.column_reader(self._kernel, w, as_matmul(problem, k))
        first_group = chunk.first_step // form.group_steps
        stop_group = first_group + ceil_div(self.chunk_steps, form.group_steps)
        stop_group = minimum(stop_group, ceil_div(problem.inputs, GROUP))
        last = origin + (self.outputs - 1)
        for start in loop(0, self.width, lanes):
            # Past the last output, the last vector repeats. Its sums are never stored.
            first = origin + minimum(column + start, (self.outputs - 1) // lanes * lanes)
            if row_stride == 1 and self.outputs % lanes == 0:
                factors = w.factors.load(first, lanes)
            else:
                rows = (minimum(first + lane, last) for lane in range(lanes))
                factors = concatenate([w.factors.load(row * row_stride, 1) for row in rows])
            start += run * self._run_words
            if not form.takes_factors:
                self._words.store(factors, start + self._factors_start)
            groups = operands.steps_between(problem.inputs, GROUP, first_group, stop_group)
            for group, length in groups:
                position = start + (group - first_group) * (form.group_steps * self._step_words)
                for place, words in enumerate(read(first, last, group, length)):
                    if form.takes_factors:
                        words = (words.view("f32") * factors.view("f32")).view("i32")
                    self._words.store(words, position + place * self.width)

    def _of_tap(self, tap: Value) -> tuple[Parts, int]:
        """The weights from a tap's first row on, and how many rows apart its outputs are."""
        problem = self._problem
        first_row = tap if problem.outputs_first else tap * (problem.groups * problem.outputs)
        sizes = [*operands.row_sizes(Operand(problem.weights), problem.inputs), 1]
        pairs = zip(self._w, sizes, strict=True)
        moved = [dataclasses.replace(buffer, origin=first_row * size) for buffer, size in pairs]
        return Parts(*moved), problem.taps if problem.outputs_first else 1


def _even_share(items: int, most: int) -> int:
    return ceil_div(items, ceil_div(items, most))
