"""The matrix product that every convolution comes down to.

Its right operand is packed in panels: a few vectors' worth of columns, row after row, then the next few.
A cell of either operand is a float or, in the mode `PAIRS`, two bfloat16 that follow each other in the sum.
"""

import numpy as np

from jaxcnn.kernels.conv.prefetch import fetch
from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Words, inline, routine
from jaxcnn.kernels.simd.microkernels import LANEWISE, PAIRS, multiply_panel
from jaxcnn.kernels.simd.target import LANES, STRIP_ROWS
from jaxcnn.kernels.simd.vector import Vector, first_of, is_minus_zero, second_of, splat, where

PANEL = len(STRIP_ROWS) * LANES  # columns
SPARE_ROWS = max(STRIP_ROWS)  # that tables and results need after their last, for a strip that overshoots
DEPTH_BLOCK = max(4096 // PANEL, 128)  # rows of a panel that stay in the L1 cache while the strips use them
SPARSE = 4  # added to a mode: a minus zero in the panels is no term at all, not even beside a NaN


def table(offsets: np.ndarray) -> np.ndarray:
    """Offsets, as `multiply` reads them."""
    return np.pad(offsets.ravel().astype(np.int32), (0, SPARE_ROWS))


@inline
def packed(column: int, panel_size: int) -> int:
    """Where a column starts among panels that lie `panel_size` apart."""
    return column // PANEL * panel_size + column % PANEL


@inline
def add_term(total: Vector, value: Vector, weight: Vector) -> Vector:
    return where(is_minus_zero(weight), total, total + value * weight)


@routine
def sparse_sum(a: Floats, taps: Ints, depth: int, b: Floats, b_pitch: int, mode: int) -> Vector:
    total = splat(0)
    for k in range(depth):
        value, weight = splat(a[taps[k]]), load(b + k * b_pitch)
        if mode == SPARSE + PAIRS:
            total = add_term(total, second_of(value), second_of(weight))
            value, weight = first_of(value), first_of(weight)
        total = add_term(total, value, weight)
    return total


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
    mode: int,
    queue: Words,
) -> None:
    """`c[i, j] (+)= sum(a[rows[i] + taps[k]] * b[k, j])`, for `columns` columns; see `multiply_panel`."""
    lanewise = int(mode == LANEWISE)
    most = DEPTH_BLOCK // 2 if lanewise else DEPTH_BLOCK  # there, `a` takes as much of the cache as `b`
    block = depth if depth <= most else (depth - 1) // ((depth - 1) // most + 1) + 1
    for k in range(0, max(depth, 1), max(block, 1)):
        count = min(block, depth - k)
        for j in range(0, columns, PANEL):
            vectors = (min(columns - j, PANEL) + LANES - 1) // LANES
            panel = b + (packed(j, panel_size) + k * b_pitch)
            if mode >= SPARSE:
                for i in range(row_count):
                    for v in range(0, vectors * LANES, LANES):
                        total = sparse_sum(a + rows[i], taps + k, count, panel + v, b_pitch, mode)
                        cell = c + (i * c_pitch + j + v)
                        store(cell, total + load(cell) if accumulate + k else total, columns - j - v)
                continue
            # Between strips, ask for about what memory can deliver.
            strip = STRIP_ROWS[vectors - 1] * (1 if count * vectors >= 128 else 4)
            for i in range(0, row_count, strip):
                fetch(queue, 2 * strip * count * vectors * (1 + 2 * lanewise))
                multiply_panel(
                    a + j * lanewise, rows + i, min(strip, row_count - i), taps + k, count, panel, b_pitch,
                    c + (i * c_pitch + j), c_pitch, accumulate + k, vectors, mode,
                )  # fmt: skip
