"""The matrix product that every convolution comes down to.

Its right operand is packed in panels: a few vectors' worth of columns, row after row, then the next few.
"""

from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.host import LANES, TILE_ROWS
from jaxcnn.kernels.lookahead import fetch
from jaxcnn.kernels.memory import Floats, Ints, Words, inline, routine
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
    source: Floats, layout: Weights, rows: int, columns: int, panels: Floats, pitch: int, size: int
) -> None:
    """Copy part of one tap's weights into panels of this `pitch` and `size`, filled up with zeros."""
    input_step, output_step = layout.input_step, layout.output_step
    if output_step == 1:
        for c in range(rows):
            for j in range(0, columns, LANES):
                prefetch(source + ((c + LANES) * input_step + j))
                store(
                    panels + (c * pitch + packed(j, size)), load(source + (c * input_step + j), columns - j)
                )
        return
    for j in range(0, columns, LANES):
        column, square = panels + packed(j, size), source + j * output_step
        whole = rows // LANES * LANES if j + LANES <= columns else 0
        for c in range(0, whole, LANES):
            for lane in range(LANES):
                prefetch(square + ((LANES + lane) * output_step + c))
            transpose_square(square + c, output_step, column + c * pitch, pitch)
        for c in range(whole, rows):
            for lane in range(LANES):
                column[c * pitch + lane] = square[lane * output_step + c] if j + lane < columns else 0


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
    lookahead: Words,
) -> None:
    """`c[i, j] (+)= sum(a[rows[i] + taps[k]] * b[k, j])`, for `columns` columns; see `multiply_panel`."""
    most = DEPTH_BLOCK // 2 if depthwise else DEPTH_BLOCK  # there, `a` takes as much of the cache as `b`
    block = depth if depth <= most else (depth - 1) // ((depth - 1) // most + 1) + 1
    for k in range(0, max(depth, 1), max(block, 1)):
        count = min(block, depth - k)
        for j in range(0, columns, PANEL):
            vectors = (min(columns - j, PANEL) + LANES - 1) // LANES
            panel = b + (packed(j, panel_size) + k * b_pitch)
            # Between strips, ask for about what memory can deliver.
            strip = TILE_ROWS[vectors - 1] * (1 if count * vectors >= 128 else 4)
            for i in range(0, row_count, strip):
                fetch(lookahead, strip * count * vectors * (1 + 2 * depthwise) // 2)
                multiply_panel(
                    a + j * depthwise, rows + i, min(strip, row_count - i), taps + k, count, panel, b_pitch,
                    c + (i * c_pitch + j), c_pitch, vectors, accumulate + k, depthwise,
                )  # fmt: skip
