"""Copying a tile's cells into scratch memory."""

from jaxcnn.kernels.conv.expansion import expand_rows
from jaxcnn.kernels.conv.records import Plan
from jaxcnn.kernels.conv.tiles import View, cells_before, distance, line_at, start
from jaxcnn.kernels.rows.epilogue import apply_rows, clear, copy_rows
from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import Floats, Maps, as_floats, inline, item_size, like, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import pair


@inline
def lines_shared(view: View, tile: int) -> int:
    """How many lines of a tile the one before holds too."""
    height = view.height
    is_band = view.batch.cells == view.depth.cells == view.width.tiles == height.step == 1 and not height.skip
    return max(height.cells - height.jump, 0) if is_band and tile % height.tiles else 0


@routine
def gather(
    plan: Plan,
    scratch: Floats,
    array: Maps,
    view: View,
    tile: int,
    channels: int,
    copy: Maps,
    pitch: int,
    vectors: Floats,
    is_source: bool,
    kept: int,
) -> None:
    """Copy the first `channels` of a tile's cells to rows `pitch` apart; a source's, through what precedes.

    The first `kept` lines are the last of the copy before. The padding is zero.
    It may write a vector past the copy's end, and an expansion its spare rows.
    """
    width, steps = view.width, plan.before
    affine = is_source and steps.affine
    expands = item_size(copy) == 4 and is_source and plan.expansion.weights.inputs
    n0, d0, h0, w0 = (
        start(view.batch, tile),
        start(view.depth, tile),
        start(view.height, tile),
        start(width, tile),
    )
    step, run = width.step * view.channels, width.run
    first, end = cells_before(width, w0, 0), cells_before(width, w0, width.size)
    line = width.cells * pitch
    copy_rows(copy + (view.height.cells - kept) * line, line, copy, line, kept, line, False)
    copy = copy + kept * line
    for n in range(view.batch.cells):
        for d in range(view.depth.cells):
            for h in range(kept, view.height.cells):
                line = line_at(view, n0 + n, d0 + distance(view.depth, d), h0 + distance(view.height, h))
                w, left = w0, width.cells
                while left > 0:
                    if width.skip:
                        first, end = cells_before(width, w, 0), cells_before(width, w, width.size)
                    low, high = (first, end) if line >= 0 else (0, 0)
                    source, target = array + (line + w * view.channels + low * step), copy + low * pitch
                    clear(copy, low * pitch)
                    if expands:
                        wide = as_floats(target)
                        expand_rows(plan.expansion, scratch, source, step, wide, pitch, high - low, channels)
                        apply_rows(wide, pitch, wide, pitch, high - low, channels, steps, vectors, source)
                    elif affine:
                        apply_rows(source, step, target, pitch, high - low, channels, steps, vectors, source)
                    else:
                        copy_rows(source, step, target, pitch, high - low, channels, False)
                    clear(copy + high * pitch, (run - high) * pitch)
                    copy, w, left = copy + run * pitch, w + run + width.skip, left - run


@routine
def gather_pairs(
    plan: Plan,
    scratch: Floats,
    array: Maps,
    view: View,
    second_view: View,
    tile: int,
    channels: int,
    copy: Floats,
    pitch: int,
    vectors: Floats,
    is_source: bool,
) -> None:
    """`gather` through two views, with each cell of the one beside that of the other."""
    size = view.batch.cells * view.depth.cells * view.height.cells * view.width.cells * pitch
    first = like(array, scratch + plan.staging)
    second = first + (size // (2 * LANES) + 2) * (2 * LANES)
    gather(plan, scratch, array, view, tile, channels, first, pitch, vectors, is_source, 0)
    gather(plan, scratch, array, second_view, tile, channels, second, pitch, vectors, is_source, 0)
    for i in range(0, size, LANES):
        store(copy + i, pair(load(first + i), load(second + i)))
