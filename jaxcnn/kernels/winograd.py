"""Winograd's F(4×4, 3×3): 36 multiplications for a tile of 16 outputs, where a direct sum takes 144.

A 6×6 patch and a 3×3 kernel are each transformed to 36 points. At each point the channels mix by a matrix
product, and the 36 results transform back to a 4×4 tile. Lavin and Gray, "Fast Algorithms for Convolutional
Neural Networks", 2015. A volume is a sum of such planes.
"""

from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.gemm import SPARE_ROWS
from jaxcnn.kernels.host import LANES, Scratch, round_up, spread
from jaxcnn.kernels.memory import Floats, Ints, routine
from jaxcnn.kernels.vector import both_sides
from jaxcnn.window import Window

TILE, SIDE = 4, 6
POINTS = SIDE * SIDE
TRANSFORM = 250  # what it costs to transform a square of vectors, in vector multiply-adds

# With infinity, where the polynomials are evaluated. These round better than the usual 0, ±1, ±2.
_NODES = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_NODES, terms, increasing=True), np.eye(terms)[-1]])


# The nodes come in ± pairs, so taking sums and differences apart leaves sparser matrices.
_PAIRS = np.eye(SIDE)
_PAIRS[1:3, 1:3] = _PAIRS[3:5, 3:5] = [[1, 1], [1, -1]]
_interpolation = np.linalg.inv(_evaluation(SIDE)).T
_scale = np.array([*_interpolation[:-1, -2], 1])[:, None]  # moved to the kernel, which is transformed once
_PATCH, _KERNEL, _TILE = (
    np.linalg.solve(_PAIRS, matrix)
    for matrix in (_interpolation / _scale, _evaluation(3) * _scale, _evaluation(TILE))
)
patch_to_points = both_sides(_PAIRS, _PATCH)
kernel_to_points, points_to_kernel = both_sides(_PAIRS, _KERNEL), both_sides(_KERNEL.T, _PAIRS)
tile_to_points, points_to_tile = both_sides(_PAIRS, _TILE), both_sides(_TILE.T, _PAIRS)


class Points(NamedTuple):
    """Where transformed tiles lie in scratch memory."""

    start: int
    point_step: int
    tile_step: int


def place(scratch: Scratch, tiles: int, channels: int) -> Points:
    """Make room for the points of some tiles."""
    tile_step = round_up(channels, LANES)
    point_step = spread((tiles + SPARE_ROWS) * tile_step)
    return Points(scratch.take(POINTS * point_step if tiles else 0), point_step, tile_step)


def pays(window: Window, inputs: int, outputs: int, batch: int) -> bool:
    """Whether Winograd applies, and saves more multiplications than its transforms cost."""
    if (window.size[-2:], window.stride[-2:], window.dilation[-2:]) != ((3, 3), (1, 1), (1, 1)):
        return False
    tiles = batch * np.prod(window.output[:-2]) * np.prod(np.ceil(np.array(window.output[-2:]) / TILE))
    pixels = batch * int(np.prod(window.output))
    # In vector operations.
    products = inputs * np.ceil(outputs / LANES)
    transforms = tiles * TRANSFORM * np.ceil(np.array([inputs, outputs]) / LANES).sum() + 400 * products
    return bool(POINTS * tiles * products + transforms < 9 * pixels * products)


@routine
def transform_patches(
    box: Floats, corners: Ints, tiles: int, line: int, pitch: int, channels: int, scratch: Floats, to: Points
) -> None:
    """Take each tile's patch of a box, whose lines and cells lie `line` and `pitch` apart, to its points."""
    for tile in range(tiles):
        points = scratch + (to.start + tile * to.tile_step)
        for c in range(0, channels, LANES):
            patch_to_points(
                box + (corners[tile] + c), line, pitch, points + c, SIDE * to.point_step, to.point_step
            )
