"""Tiles: the pieces of an array that one task works on.

A convolution's positions, over the four axes batch, depth, height and width, are cut into tiles. A task
copies the cells that its tile reads into scratch memory, padding included. After that, every window is whole
and lies at a fixed offset, whatever the stride, padding, dilation and number of dimensions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.conv.geometry import Reach, Taps
from jaxcnn.kernels.simd.memory import inline
from jaxcnn.kernels.sizes import ceil_div, even_piece
from jaxcnn.window import Shape


class Axis(NamedTuple):
    """Cell `i` of the `n`th tile is cell `origin + n * jump + i * step + i // run * skip` of the array.

    Where a dilation is wider than the tile, each tap has a run of cells, and what lies between is skipped.
    """

    size: int
    origin: int
    jump: int
    step: int
    cells: int
    run: int
    skip: int
    tiles: int
    later_tiles: int  # the product of `tiles` over the axes after this one


class View(NamedTuple):
    """How tiles lie in an array."""

    batch: Axis
    depth: Axis
    height: Axis
    width: Axis
    channels: int

    @property
    def cells(self) -> Shape:
        return tuple(axis.cells for axis in self[:4])

    def tap_cells(self, axes: Sequence[Taps]) -> np.ndarray:
        """For each tap, in the kernel's order, the cell that it reads, counted from a position's corner."""
        cells = []
        for taps, axis in zip(axes, self[:4], strict=True):
            offsets, ranks = np.unique(taps.offsets, return_inverse=True)
            cells.append(offsets[ranks] - offsets[0] - ranks * axis.skip)
        return np.ravel_multi_index(np.meshgrid(*cells, indexing="ij"), self.cells).ravel()


class LastTile(NamedTuple):
    """Tiles have `whole` positions, but the last of every `period` has `short`."""

    whole: int
    period: int
    short: int


class Tiles(NamedTuple):
    """A grid of positions, cut up. Every tile is whole along the axes after the one that is cut."""

    grid: Shape
    shape: Shape

    @classmethod
    def of(cls, grid: Shape, positions: int) -> Tiles:
        """Tiles of about this many positions, or fewer."""
        shape: list[int] = []
        for size in reversed(grid):
            whole_strips = 24 if not shape and size > positions >= 48 else 1  # a multiple of every height
            shape.insert(0, even_piece(size, positions, whole_strips))
            positions //= size
        return cls(grid, tuple(shape))

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.grid, self.shape, strict=True))

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def view(self, reaches: Sequence[Reach], channels: int) -> View:
        """The cells that each tile's positions touch. A lone offset skips the cells between strides."""
        axes, counts = [], self.counts
        for i, (reach, length) in enumerate(zip(reaches, self.shape, strict=True)):
            step = reach.stride if reach.count == 1 else 1
            run = (length - 1) * reach.stride // step + 1 + reach.drift
            skip = max(reach.hop - run, 0)
            cells = run + (reach.count - 1) * (reach.hop - skip)
            place = reach.size, reach.first, length * reach.stride, step
            axes.append(
                Axis(*place, cells, run if skip else cells, skip, counts[i], math.prod(counts[i + 1 :]))
            )
        return View(axes[0], axes[1], axes[2], axes[3], channels)

    def corners(self, view: View) -> np.ndarray:
        """For each position of a tile, the first cell that it touches, counted in the view's copy."""
        strides = [
            axis.jump // length // axis.step for axis, length in zip(view[:4], self.shape, strict=True)
        ]
        coordinates = np.indices(self.shape).reshape(4, -1) * np.array(strides)[:, None]
        return np.ravel_multi_index(tuple(coordinates), view.cells)

    def last(self) -> LastTile:
        axis = max((axis for axis in range(4) if self.counts[axis] > 1), default=0)
        left = self.grid[axis] - (self.counts[axis] - 1) * self.shape[axis]
        whole = math.prod(self.shape)
        return LastTile(whole, self.counts[axis], whole // self.shape[axis] * left)


@inline
def positions_in(tile: int, sizes: LastTile) -> int:
    return sizes.short if (tile + 1) % sizes.period == 0 else sizes.whole


@inline
def start(axis: Axis, tile: int) -> int:
    """The array's cell at which a tile starts."""
    return axis.origin + (tile // axis.later_tiles % axis.tiles * axis.jump if axis.tiles > 1 else 0)


@inline
def distance(axis: Axis, cell: int) -> int:
    """How far a cell of a tile lies from the tile's start, in the array."""
    return cell * axis.step + (cell // axis.run * axis.skip if axis.skip else 0)


@inline
def cells_before(axis: Axis, first: int, bound: int) -> int:
    """How many cells of a run that starts at `first` lie before the array's cell `bound`."""
    return min(max((bound - first + axis.step - 1) // axis.step, 0), axis.run)


@inline
def line_at(view: View, n: int, d: int, h: int) -> int:
    """Where a line of the array starts, or -1 if it lies in the padding."""
    if n < view.batch.size and 0 <= d < view.depth.size and 0 <= h < view.height.size:
        return ((n * view.depth.size + d) * view.height.size + h) * view.width.size * view.channels
    return -1
