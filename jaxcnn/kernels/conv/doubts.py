"""Where Winograd's method cannot be trusted.

Its rounding errors follow the magnitude of a whole patch, and a NaN spoils the whole square. The windows of
each quarter of a square have a 2×2 block of the patch in common. So the square is in doubt if such a block is
tiny beside the patch: next to a value that means "no data", say, or in a black region.

The padding makes blocks zero too, so a block past the edge is excused, and one of a large window may lean on
the window's others. An outlier is never excused: it would cost digits even where its own weight is zero.
"""

import math

from jaxcnn.kernels.conv.gemm import SPARE_ROWS
from jaxcnn.kernels.conv.records import Plan
from jaxcnn.kernels.conv.tiles import start
from jaxcnn.kernels.conv.transforms import SQUARE
from jaxcnn.kernels.simd.access import load
from jaxcnn.kernels.simd.memory import Floats, Ints, as_ints, inline, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Mask, Vector, any_lane, first_lanes, splat, sum_of_lanes, where

RATIO = 2.0**18  # of a patch's sum of squares to a block's, which is 9 if all cells are alike


@inline
def add_square(total: Vector, cell: Floats) -> Vector:
    return total + load(cell) * load(cell)


@inline
def two(first: Floats, step: int) -> Vector:
    return add_square(load(first) * load(first), first + step)


@inline
def block(first: Floats, line: int, pitch: int) -> Vector:
    return add_square(add_square(two(first, pitch), first + line), first + (line + pitch))


@inline
def edge(first: Floats, step: int) -> Vector:
    """Five cells of a patch's rim."""
    return add_square(block(first, 2 * step, step), first + 4 * step)


@inline
def is_faint(part: Vector, least: Vector) -> Mask:
    return (part > 0.0) & (part < least)


@inline
def doubts_about(is_flat: bool, patch: Floats, line: int, pitch: int, channels: int) -> Vector:
    """A lane for each quarter of a patch's square, which is positive or NaN if its block is tiny.

    Those of the slabs of one sum add up. Values that could overflow a transform overflow here first.
    """
    rim = a = b = c = d = splat(0)
    for j in range(0, channels, LANES):
        cell, real = patch + j, first_lanes(channels - j)
        if is_flat:
            rim += where(real, two(cell, 5 * pitch), 0.0)
            a += where(real, two(cell + pitch, pitch), 0.0)
            b += where(real, two(cell + 3 * pitch, pitch), 0.0)
            c, d = a, b
            continue
        sides = edge(cell, pitch) + edge(cell + 5 * pitch, line)
        rim += where(real, sides + (edge(cell + line, line) + edge(cell + (5 * line + pitch), pitch)), 0.0)
        a += where(real, block(cell + (line + pitch), line, pitch), 0.0)
        b += where(real, block(cell + (line + 3 * pitch), line, pitch), 0.0)
        c += where(real, block(cell + (3 * line + pitch), line, pitch), 0.0)
        d += where(real, block(cell + (3 * line + 3 * pitch), line, pitch), 0.0)
    whole = rim + (a + b) + (c + d)
    least_above, least_below = where(a < b, a, b), where(c < d, c, d)
    bound = sum_of_lanes(whole * (1 / RATIO) - where(least_above < least_below, least_above, least_below))
    if any_lane(bound <= 0.0):  # most end here
        return bound
    above = where(first_lanes(1), sum_of_lanes(a), sum_of_lanes(b))
    blocks = where(first_lanes(2), above, where(first_lanes(3), sum_of_lanes(c), sum_of_lanes(d)))
    total = sum_of_lanes(whole)
    least = total * (1 / RATIO)
    in_one_channel = channels > 1 and any_lane(total - whole < least)
    if in_one_channel or any_lane(is_faint(blocks, least) | is_faint(sum_of_lanes(rim), least)):
        return splat(math.inf)
    return least - blocks


@inline
def doubts_in(plan: Plan, scratch: Floats, patch: int) -> Floats:
    return scratch + (plan.doubts + patch * LANES)


@inline
def is_in_doubt(plan: Plan, scratch: Floats, patch: int) -> bool:
    return any_lane(~(load(doubts_in(plan, scratch, patch)) <= 0.0))


@inline
def sources_in(plan: Plan, scratch: Floats) -> Ints:
    """For each pixel in doubt, where its window starts in the tile's copy."""
    return as_ints(doubts_in(plan, scratch, plan.sizes.whole))


@inline
def targets_in(plan: Plan, scratch: Floats) -> Ints:
    """And where it lies among the tile's outputs."""
    return sources_in(plan, scratch) + (SQUARE * plan.square.height * plan.sizes.whole + SPARE_ROWS)


@routine
def list_pixels(plan: Plan, scratch: Floats, tile: int, corners: Ints, patches: int) -> int:
    """Fill those two tables, and return their length. Doubts about pixels past the edge are dropped."""
    view, square, count = plan.target, plan.square, 0
    sources, targets = sources_in(plan, scratch), targets_in(plan, scratch)
    across, down = view.width.cells // SQUARE, view.height.cells // square.height
    rows, columns = view.height.size - start(view.height, tile), view.width.size - start(view.width, tile)
    for patch in range(patches):
        if not is_in_doubt(plan, scratch, patch):
            continue
        top, left = patch // across * square.height, patch % across * SQUARE
        height = min(rows - top % (down * square.height), square.height)
        width = min(columns - left, SQUARE)
        doubts = doubts_in(plan, scratch, patch)
        for quarter in range(LANES):
            if quarter // 2 * 2 >= height or quarter % 2 * 2 >= width:
                doubts[quarter] = 0
        for i in range(height if is_in_doubt(plan, scratch, patch) else 0):
            for j in range(width):
                sources[count] = corners[patch] + (i * plan.source.width.cells + j) * plan.pitch
                targets[count] = ((top + i) * view.width.cells + left + j) * plan.columns
                count += 1
    for i in range(SPARE_ROWS):
        sources[count + i] = 0
    return count
