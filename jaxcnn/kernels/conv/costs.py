"""The one cost model, in vector multiply-adds. It goes by shapes, never by timing, so results repeat."""

import math

from jaxcnn.kernels.conv.gemm import PANEL
from jaxcnn.kernels.conv.records import COL2IM, DEPTHWISE, WINOGRAD
from jaxcnn.kernels.conv.tiles import Tiles
from jaxcnn.kernels.conv.transforms import SIDE
from jaxcnn.kernels.conv.work import KERNEL, Work
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.sizes import CACHE, ceil_div

MOVE = 8  # a vector from beyond the L2 cache
TASK = 2000
STRIP = 4  # to start a vector of sums and to store it
TRANSFORM = 250  # of a patch of vectors, or back to a square
KERNEL_TRANSFORM = 400
GATHER = 500  # a patch of vectors into the cache
FEWEST_PATCHES = 50  # in a tile, or the product would wait for its weights
COLUMN = 24  # for col2im, to store a vector and to add it


def _row(columns: int) -> float:
    """One term of a row of sums. A strip that is one vector wide waits for its loads."""
    return max(ceil_div(columns, LANES), 1.5)


def of_method(work: Work) -> float:
    """The arithmetic of one of the problem's groups."""
    positions, width = math.prod(work.grid), work.axes[3]
    if work.method == COL2IM:
        taps = len(width.offsets)
        depth = work.floats * work.taps / taps
        return positions / work.grid[3] * width.source * (depth + COLUMN) * _row(taps * work.outputs)
    terms = work.floats * work.taps * _row(work.outputs * work.run)
    if work.method != WINOGRAD:
        return positions * terms / work.merged
    square, inputs, outputs = work.square, ceil_div(work.inputs, LANES), ceil_div(work.outputs, LANES)
    blocks, share = work.taps // square.taps, square.points / SIDE**2
    around = TRANSFORM * (blocks * inputs + outputs)
    if work.problem.solve_for == KERNEL:  # each block is a task, which starts from the arrays
        around += (blocks - 1) * (TRANSFORM * outputs + GATHER * (inputs + outputs))
    patch = terms / square.taps * square.points * (1 + STRIP / work.floats) + share * around
    weights = terms / square.taps * share * KERNEL_TRANSFORM
    if work.problem.solve_for != KERNEL and depth_of(work) * PANEL > 4 * CACHE:  # they leave the cache
        weights += terms / square.taps * square.points * MOVE * (2 + positions / FEWEST_PATCHES / 2)
    if work.axes != work.problem.axes:  # they are split in passes of their own
        weights += 4 * MOVE * terms
    return (positions * patch + weights) / work.merged


def depth_of(work: Work) -> int:
    """The rows of the packed weights."""
    return work.floats * (
        work.taps // work.square.taps * work.square.points if work.method == WINOGRAD else work.taps
    )


def of_tiling(work: Work, cores: int, tiling: tuple[Tiles, int]) -> float:
    """The work of the busiest core, with these tiles and this many columns in a block."""
    (tiles, columns), depth, expanded = tiling, depth_of(work), work.problem.expanded
    positions, vectors = math.prod(tiles.shape), columns // LANES
    idle = {0: 0.0, 1: 0.5}.get(columns % PANEL // LANES, 0.15)  # a narrow strip waits for its loads
    product = (positions + 8) * depth * (vectors + idle)  # the first strip waits for the weights
    read = math.prod(tiles.view(work.reaches[0], 0).cells)
    inputs = (columns if work.method == DEPTHWISE else work.floats) / LANES
    reading = MOVE * inputs
    if expanded:
        reading = MOVE * expanded / LANES + (expanded + 4) * (vectors + idle)
    transforms = (work.method == WINOGRAD) * TRANSFORM * work.square.points / SIDE**2
    task = TASK + product + reading * read + transforms * positions * inputs
    task += MOVE * positions * work.cells * (vectors + 12)  # short runs of a row are slow to write
    weights = MOVE * (depth + expanded) * vectors
    if tiles.total > 1 and depth * columns > 2 * CACHE:  # they do not stay in the cache
        task, weights = task + weights / 2, 2 * weights
    blocks = work.groups * ceil_div(work.outputs * work.run, columns)
    # Cores never finish together: one waits for part of a task.
    return (ceil_div(blocks * tiles.total, cores) + 0.25) * task + ceil_div(blocks, cores) * weights
