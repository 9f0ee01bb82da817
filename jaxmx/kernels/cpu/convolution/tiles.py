"""A convolution's main loops. A tile is a few output pixels by a panel's output channels."""

from typing import Any

from jaxmx.kernels.builder import (
    Value,
    constant,
    first_lanes,
    fma,
    fold,
    index,
    loop,
    minimum,
    when,
)
from jaxmx.kernels.cpu.convolution.forms import Form
from jaxmx.kernels.cpu.convolution.image import Image
from jaxmx.kernels.cpu.convolution.weights import Chunk, Panel
from jaxmx.kernels.cpu.indices import coordinates, flat_index
from jaxmx.kernels.cpu.kernel import MOST_WORKGROUPS, Kernel, ceil_div, share
from jaxmx.kernels.launch import Array, Parts
from jaxmx.kernels.problems import Convolution, Tensor

# Each block of tiles decodes its panels again, which takes about as long as two tiles do.
LEAST_BLOCK_TILES = 32
# With more, a block's part of the image and of the result would not stay in L2.
MOST_BLOCK_TILES = 96
LEAST_PRODUCTS = 1 << 21
MOST_ROWS = 8  # each takes a register for its address


class Tiles:
    def __init__(
        self, kernel: Kernel, problem: Convolution, form: Form, image: Image, w: Parts[Array]
    ) -> None:
        self.kernel, self.problem, self.form, self.lanes = kernel, problem, form, form.isa.lanes
        self.image, self.axes = kernel.read(image.array), image.axes
        self.panel = Panel(kernel, problem, form, w)
        self.channels = problem.groups * problem.outputs
        shape = (problem.batch, *(axis.count for axis in problem.axes), self.channels)
        self.y = kernel.output(Tensor(shape, "f32"))
        most_rows = min(form.tile_rows * form.tile_vectors // self.panel.vectors, MOST_ROWS)
        self.rows = ceil_div(problem.pixels, ceil_div(problem.pixels, most_rows))

    def emit(self) -> None:
        panel, pixels = self.panel, self.problem.pixels
        in_group = ceil_div(panel.outputs, panel.width)
        panels, tiles = self.channels // panel.outputs * in_group, ceil_div(pixels, self.rows)
        products = self.rows * panel.width * self.problem.taps * self.problem.inputs  # of a tile
        least = max(LEAST_BLOCK_TILES, LEAST_PRODUCTS // (products * panels))
        block_tiles = min(
            share(tiles, max(least, tiles * panels // MOST_WORKGROUPS)), MOST_BLOCK_TILES
        )
        first_tile = self.kernel.workgroup(1, ceil_div(tiles, block_tiles)) * block_tiles
        stop_tile = first_tile + block_tiles
        least = LEAST_PRODUCTS // (products * block_tiles)
        for number in loop(*self.kernel.spread(0, panels, least)):
            self.group, self.column = number // in_group, number % in_group * panel.width
            for chunk in self._chunks():
                panel.fill(chunk, self.group * panel.outputs, self.column)
                for tile in loop(first_tile, minimum(stop_tile, pixels // self.rows)):
                    self._add_tile(chunk, tile * self.rows, self.rows)
                if rest := pixels % self.rows:
                    with when(stop_tile >= tiles):
                        self._add_tile(chunk, index(pixels - rest), rest)

    def _chunks(self) -> Any:
        def ranges(total: int, each: int) -> Any:
            for first in loop(0, total, each):
                yield first, minimum(total - first, each) if total % each else index(each)

        for runs in ranges(self.panel.runs, self.panel.chunk_runs):
            for steps in ranges(self.form.steps, self.panel.chunk_steps):
                yield Chunk(*runs, *steps)

    def _add_tile(self, chunk: Chunk, first_pixel: Value, rows: int) -> None:
        corners = [self._corner(first_pixel + row) for row in range(rows)]
        zeros = [constant(0, "f32", self.lanes)] * (rows * self.panel.vectors)
        has_sums = chunk.first_run + chunk.first_step > 0

        def add_run(run: Value, totals: list[Value]) -> list[Value]:
            return self._add_run(chunk, run, corners, totals)

        if self.form.takes_factors:
            self._add_to_result(fold(0, chunk.runs, 1, zeros, add_run), first_pixel, has_sums)
            return
        for run in loop(0, chunk.runs):
            self._add_to_result(add_run(run, zeros), first_pixel, has_sums | (run > 0), run)

    def _words_before(self, batch: Any, places: list[Value]) -> Value:
        shape = (self.problem.batch, *(axis.length for axis in self.axes))
        return flat_index([batch, *places], shape) * (self.problem.groups * self.form.words)

    def _corner(self, pixel: Value) -> Value:
        """Where an output pixel's window starts in the image."""
        counts = (axis.count for axis in self.axes)
        batch, *places = coordinates(pixel, (self.problem.batch, *counts))
        strided = [place * axis.stride for place, axis in zip(places, self.axes, strict=True)]
        return self._words_before(batch, strided)

    def _add_run(
        self, chunk: Chunk, run: Value, corners: list[Value], totals: list[Value]
    ) -> list[Value]:
        form, panel = self.form, self.panel
        tap = (chunk.first_run + run) * form.merged_taps
        places = coordinates(tap, [axis.window for axis in self.axes])
        dilated = [place * axis.dilation for place, axis in zip(places, self.axes, strict=True)]
        start = self._words_before(0, dilated)
        if self.problem.is_depthwise:
            weights = panel.columns(run, index(0), 0) * len(corners)
            values = (
                self.image.load(corner + start + first, self.lanes, mask)
                for corner in corners
                for first, mask in self._vectors()
            )
            triples = zip(values, weights, totals, strict=True)
            return [fma(x.view("f32"), w.view("f32"), total) for x, w, total in triples]
        start += self.group * form.words + chunk.first_step * form.record

        def advance(step: Value, totals: list[Value]) -> list[Value]:
            def word(row: int, place: Any) -> Value:
                position = corners[row] + start + step * form.record + place
                return self.image.load(position).broadcast(self.lanes)

            return form.multiply(totals, len(corners), lambda i: panel.columns(run, step, i), word)

        return fold(0, chunk.steps, 1, totals, advance)

    def _vectors(self) -> list[tuple[Value, Value | None]]:
        """Each register's first output channel in its group, and which of its lanes exist."""
        outputs, width = self.panel.outputs, self.panel.width
        in_last_panel = outputs % width or width
        found = []
        for start in range(0, width, self.lanes):
            first, is_whole = self.column + start, start + self.lanes <= in_last_panel
            found.append((first, None if is_whole else first_lanes(outputs - first, self.lanes)))
        return found

    def _add_to_result(
        self, totals: list[Value], first_pixel: Value, has_sums: Value, run: Value | None = None
    ) -> None:
        """With a `run`, the totals are its alone, and still lack its factors."""
        panel = self.panel
        most_runs = panel.chunk_runs if run is None else 1
        is_only = panel.runs <= most_runs and panel.chunk_steps == self.form.steps
        origin = first_pixel * self.channels + self.group * panel.outputs
        factors = None if run is None else panel.factors(run)
        for vector, (first, mask) in enumerate(self._vectors()):
            for row, total in enumerate(totals[vector :: panel.vectors]):
                position = origin + first + row * self.channels
                if is_only:
                    total = total * factors[vector] if factors else total
                else:
                    present = has_sums.broadcast(self.lanes) if mask is None else mask & has_sums
                    earlier = self.y.load(position, self.lanes, present)
                    total = fma(total, factors[vector], earlier) if factors else total + earlier
                self.y.store(total, position, mask)
