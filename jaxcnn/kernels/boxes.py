"""Boxes: the pieces of an array that one task works on.

A convolution's positions, over the four axes batch, depth, height and width, are cut into boxes. A task
copies the cells that its box reads into scratch memory, padding included. After that, every window is whole
and lies at a fixed offset, whatever the stride, padding, dilation and number of dimensions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.epilogue import Steps, apply_rows, copy_rows
from jaxcnn.kernels.expand import Expansion, expand_rows
from jaxcnn.kernels.host import LANES, ceil_div, even_piece
from jaxcnn.kernels.lookahead import expect
from jaxcnn.kernels.memory import Floats, Words, inline, routine
from jaxcnn.kernels.vector import splat, store
from jaxcnn.window import Shape


class Axis(NamedTuple):
    """Cell `i` of the `n`th box along this axis is cell `origin + n * jump + i * step` of the array."""

    size: int
    origin: int
    jump: int
    step: int
    cells: int
    boxes: int
    later_boxes: int  # the product of `boxes` over the axes after this one


class View(NamedTuple):
    """How boxes lie in an array."""

    batch: Axis
    depth: Axis
    height: Axis
    width: Axis
    channels: int

    @property
    def cells(self) -> Shape:
        return tuple(axis.cells for axis in self[:4])


class Reach(NamedTuple):
    """Along one axis, position `q` touches the cells `q * stride + offset` for each of `offsets`."""

    size: int
    stride: int
    offsets: Sequence[int]


class Boxes(NamedTuple):
    """A grid of positions, cut up. Every box is whole along the axes after the one that is cut."""

    grid: Shape
    shape: Shape

    @classmethod
    def of(cls, grid: Shape, positions: int) -> "Boxes":
        """Boxes of about this many positions, or fewer."""
        shape: list[int] = []
        for size in reversed(grid):
            whole_tiles = 24 if not shape and size > positions >= 48 else 1  # a multiple of every tile height
            shape.insert(0, even_piece(size, positions, whole_tiles))
            positions //= size
        return cls(grid, tuple(shape))

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.grid, self.shape))

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def view(self, reaches: Sequence[Reach], channels: int) -> View:
        """The cells that each box's positions touch. A lone offset skips the cells between strides."""
        axes = []
        for axis, ((size, stride, offsets), length) in enumerate(zip(reaches, self.shape, strict=True)):
            step = stride if len(offsets) == 1 else 1
            cells = (length - 1) * stride // step + max(offsets) - min(offsets) + 1
            counts = self.counts[axis], math.prod(self.counts[axis + 1 :])
            axes.append(Axis(size, min(offsets), length * stride, step, cells, *counts))
        return View(axes[0], axes[1], axes[2], axes[3], channels)

    def corners(self, view: View) -> np.ndarray:
        """For each position of a box, the first cell that it touches, counted in the view's copy."""
        strides = [
            axis.jump // length // axis.step for axis, length in zip(view[:4], self.shape, strict=True)
        ]
        coordinates = np.indices(self.shape).reshape(4, -1) * np.array(strides)[:, None]
        return np.ravel_multi_index(tuple(coordinates), view.cells)

    def last(self) -> "LastBox":
        axis = max((axis for axis in range(4) if self.counts[axis] > 1), default=0)
        left = self.grid[axis] - (self.counts[axis] - 1) * self.shape[axis]
        whole = math.prod(self.shape)
        return LastBox(whole, self.counts[axis], whole // self.shape[axis] * left)


class LastBox(NamedTuple):
    """Boxes have `whole` positions, but the last of every `period` has `short`."""

    whole: int
    period: int
    short: int


def three_axes(values: Sequence[int], fill: int) -> Shape:
    """Values for one or two spatial axes, as depth, height and width."""
    return (fill,) * (3 - len(values)) + tuple(values)


@inline
def positions_in(box: int, sizes: LastBox) -> int:
    return sizes.short if (box + 1) % sizes.period == 0 else sizes.whole


@inline
def start(axis: Axis, box: int) -> int:
    """The array's cell at which a box starts."""
    return axis.origin + box // axis.later_boxes % axis.boxes * axis.jump


@inline
def cells_before(axis: Axis, first: int, bound: int) -> int:
    """How many cells of a box that starts at `first` lie before the array's cell `bound`."""
    return min(max((bound - first + axis.step - 1) // axis.step, 0), axis.cells)


@inline
def line_at(view: View, n: int, d: int, h: int) -> int:
    """Where a line of the array starts, or -1 if it lies in the padding."""
    if n < view.batch.size and 0 <= d < view.depth.size and 0 <= h < view.height.size:
        return ((n * view.depth.size + d) * view.height.size + h) * view.width.size * view.channels
    return -1


@inline
def extent(axis: Axis) -> int:
    return min(axis.cells * axis.step, axis.size)


@routine
def expect_box(lookahead: Words, slot: int, array: Floats, view: View, box: int, channels: int) -> None:
    """Ask for the first `channels` of a box's cells, which mostly lie in one stretch."""
    n, d, h = start(view.batch, box), max(start(view.depth, box), 0), max(start(view.height, box), 0)
    first = line_at(view, n, d, h) + max(start(view.width, box), 0) * view.channels
    cells = extent(view.batch) * extent(view.depth) * extent(view.height) * extent(view.width)
    expect(lookahead, slot, array + first, view.channels, channels, cells)


@inline
def clear(copy: Floats, floats: int) -> None:
    for i in range(0, floats, LANES):
        store(copy + i, splat(0))


@routine
def gather(
    array: Floats,
    view: View,
    box: int,
    channels: int,
    copy: Floats,
    pitch: int,
    steps: Steps,
    vectors: Floats,
    expansion: Expansion,
    scratch: Floats,
) -> None:
    """Copy the first `channels` of a box's cells, through any expansion and steps, to rows `pitch` apart.

    The padding is zero. It may write a vector past the copy's end, and an expansion its spare rows.
    """
    width = view.width
    n0, d0 = start(view.batch, box), start(view.depth, box)
    h0, w0 = start(view.height, box), start(width, box)
    first, end = cells_before(width, w0, 0), cells_before(width, w0, width.size)
    step = width.step * view.channels
    for n in range(view.batch.cells):
        for d in range(view.depth.cells):
            for h in range(view.height.cells):
                line = line_at(view, n0 + n, d0 + d * view.depth.step, h0 + h * view.height.step)
                low, high = (first, end) if line >= 0 else (0, 0)
                source, target = array + (line + w0 * view.channels + low * step), copy + low * pitch
                clear(copy, low * pitch)
                if expansion.weights.inputs:
                    expand_rows(expansion, scratch, source, step, target, pitch, high - low, channels)
                    apply_rows(target, pitch, target, pitch, high - low, channels, steps, vectors, source)
                elif steps.affine:
                    apply_rows(source, step, target, pitch, high - low, channels, steps, vectors, source)
                else:
                    copy_rows(source, step, target, pitch, high - low, channels, False)
                clear(copy + high * pitch, (width.cells - high) * pitch)
                copy = copy + width.cells * pitch
