"""The matrix product that every convolution comes down to.

Its right operand is packed in panels: a few vectors' worth of columns, row after row, then the next few.
"""

from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.host import LANES, TILE_ROWS
from jaxcnn.kernels.memory import Floats, Ints, inline, routine
from jaxcnn.kernels.vector import load, multiply_panel, prefetch, store, transpose_square

PANEL = len(TILE_ROWS) * LANES  # columns
SPARE_ROWS = max(TILE_ROWS)  # that tables and results need after their last, for a tile that overshoots
DEPTH_BLOCK = max(4096 // PANEL, 128)  # rows of a panel that stay in the L1 cache while the tiles use them


def table(offsets: np.ndarray) -> np.ndarray:
    """Offsets, as `multiply` reads them."""
    return np.pad(offsets.ravel().astype(np.int32), (0, SPARE_ROWS))


class Weights(NamedTuple):
    """The kernel array as a matrix, with a row for each tap and input, and a column for each output."""

    taps: int
    inputs: int
    input_step: int
    output_step: int
    group_step: int


@inline
def packed(column: int, panel_size: int) -> int:
    """Where a column starts among panels that lie `panel_size` apart."""
    return column // PANEL * panel_size + column % PANEL


@routine
def pack(
    weights: Floats, layout: Weights, taps: Ints, columns: int, panels: Floats, pitch: int, size: int
) -> None:
    """Copy `columns` columns of the weights into panels of this `pitch` and `size`, filled up with zeros."""
    inputs, input_step, output_step = layout.inputs, layout.input_step, layout.output_step
    for tap in range(layout.taps):
        source, target = weights + taps[tap], panels + tap * inputs * pitch
        if output_step == 1:
            for c in range(inputs):
                for j in range(0, columns, LANES):
                    prefetch(source + ((c + LANES) * input_step + j))
                    value = load(source + (c * input_step + j), columns - j)
                    store(target + (c * pitch + packed(j, size)), value)
            continue
        for j in range(0, columns, LANES):
            column, rows = target + packed(j, size), source + j * output_step
            squares = inputs // LANES * LANES if j + LANES <= columns else 0
            for c in range(0, squares, LANES):
                for lane in range(LANES):
                    prefetch(rows + ((LANES + lane) * output_step + c))
                transpose_square(rows + c, output_step, column + c * pitch, pitch)
            for c in range(squares, inputs):
                for lane in range(LANES):
                    column[c * pitch + lane] = rows[lane * output_step + c] if j + lane < columns else 0


@routine
def multiply(
    a: Floats,
    rows: Ints,
    row_count: int,
    taps: Ints,
    depth: int,
    b: Floats,
    panel_size: int,
    b_pitch: int,
    c: Floats,
    c_pitch: int,
    columns: int,
    accumulate: bool,
    depthwise: bool,
) -> None:
    """`c[i, j] (+)= sum(a[rows[i] + taps[k]] * b[k, j])`, for `columns` columns; see `multiply_panel`."""
    blocks = max((depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK, 1)
    for block in range(blocks):
        k, end = depth * block // blocks, depth * (block + 1) // blocks
        for j in range(0, columns, PANEL):
            vectors = (min(columns - j, PANEL) + LANES - 1) // LANES
            panel = b + (packed(j, panel_size) + k * b_pitch)
            multiply_panel(
                a + j * depthwise,
                rows,
                row_count,
                taps + k,
                end - k,
                panel,
                b_pitch,
                c + j,
                c_pitch,
                vectors,
                accumulate + block,
                depthwise,
            )
