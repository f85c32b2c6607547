"""Convolution, and its gradient by the input, which is a convolution too."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxcnn.kernels import lookahead, winograd
from jaxcnn.kernels.boxes import (
    LastBox,
    Reach,
    View,
    cells_before,
    expect_box,
    gather,
    line_at,
    positions_in,
    start,
)
from jaxcnn.kernels.bridge import ABSENT, kernel, launch
from jaxcnn.kernels.epilogue import MOMENTS, SUMS, Epilogue, Steps, finish, unpack
from jaxcnn.kernels.gemm import DEPTH_BLOCK, PANEL, SPARE_ROWS, Weights, multiply, pack, packed, table
from jaxcnn.kernels.host import LANES, Scratch, ceil_div, even_piece, is_far, round_up, spread
from jaxcnn.kernels.lookahead import expect, start_lookahead
from jaxcnn.kernels.memory import Floats, Ints, Words, routine
from jaxcnn.kernels.reduce import join_moments, sum_rows
from jaxcnn.kernels.taps import backward_taps, forward_taps, reaches, simplified, tap_cells
from jaxcnn.kernels.tiling import Work
from jaxcnn.kernels.widen import best_run, block_diagonal, groups_to_merge, widen
from jaxcnn.kernels.winograd import POINTS, SIDE, TILE, Points, kernel_to_points, points_to_tile
from jaxcnn.window import Shape, Window


class Plan(NamedTuple):
    source: View
    target: View
    sizes: LastBox
    boxes: int
    weights: Weights
    outputs: int  # per group
    columns: int  # outputs per task
    blocks: int  # of columns, per group
    run: int  # pixels per position; see `widen`
    slabs: int
    depthwise: bool
    use_winograd: bool
    before: Steps
    after: Steps
    totals: int  # floats for each box
    # Scratch memory.
    panels: int
    slab_step: int  # zero if there is no other box to keep the packed weights for
    panel_size: int
    plain: int  # the weights before Winograd's transform
    copy: int
    pitch: int
    sums: int
    patches: Points
    products: Points


# The sum is taken a slab at a time: a range of taps and of inputs whose weights stay in the cache. A slab
# may start the sums of a phase, and may end them; those belong to pixels at a shift within the stride.
FIRST_TAP, TAPS, FIRST_INPUT, INPUTS, ADDS, ENDS, SHIFT = range(7)
SLAB = SHIFT + 3


@routine
def pack_slab(
    plan: Plan, scratch: Floats, slab: Ints, taps: Ints, weights: Floats, columns: int, panels: Floats
) -> None:
    inputs, pitch = slab[INPUTS], min(PANEL, plan.columns)
    plain, size = (
        (scratch + plan.plain, 9 * inputs * pitch) if plan.use_winograd else (panels, plan.panel_size)
    )
    for tap in range(slab[TAPS]):
        source = weights + (taps[slab[FIRST_TAP] + tap] + slab[FIRST_INPUT] * plan.weights.input_step)
        pack(source, plan.weights, inputs, columns, plain + tap * inputs * pitch, pitch, size)
    step = plan.panel_size // POINTS
    for c in range(inputs * plan.use_winograd):
        for j in range(0, columns, LANES):
            cell, points = plain + (packed(j, size) + c * pitch), packed(j, plan.panel_size) + c * pitch
            kernel_to_points(cell, size // 3, size // 9, panels + points, SIDE * step, step)


@routine
def expect_slab(lookahead: Words, plan: Plan, slab: Ints, taps: Ints, weights: Floats, columns: int) -> None:
    layout = plan.weights
    first = weights + (taps[slab[FIRST_TAP]] + slab[FIRST_INPUT] * layout.input_step)
    if layout.output_step == 1:
        expect(lookahead, 0, first, layout.input_step, columns, slab[INPUTS])
    else:
        expect(lookahead, 0, first, layout.output_step, slab[INPUTS], columns)


@routine
def multiply_by_winograd(
    plan: Plan,
    scratch: Floats,
    slab: Ints,
    corners: Ints,
    tiles: int,
    rows: Ints,
    depths: Ints,
    panels: Floats,
    columns: int,
    lookahead: Words,
) -> None:
    """From the box's copy to its sums, by way of the 36 points."""
    inputs, patches, products = slab[INPUTS], plan.patches, plan.products
    line, pitch = plan.source.width.cells * plan.pitch, min(PANEL, plan.columns)
    copy = scratch + (plan.copy + depths[slab[FIRST_TAP] * plan.weights.inputs + slab[FIRST_INPUT]])
    winograd.transform_patches(copy, corners, tiles, line, plan.pitch, inputs, scratch, patches)
    for point in range(POINTS):
        a = scratch + (
            patches.start + point * patches.point_step - depths[0]
        )  # a tap's depths count up by one
        b = panels + point * (plan.panel_size // POINTS)
        c = scratch + (products.start + point * products.point_step)
        multiply(
            a, rows, tiles, depths, inputs, b, plan.panel_size, pitch,
            c, products.tile_step, columns, slab[ADDS], 0, lookahead,
        )  # fmt: skip
    across, line = plan.target.width.cells // TILE, plan.target.width.cells * plan.columns
    for tile in range(tiles * slab[ENDS]):
        points = scratch + (products.start + tile * products.tile_step)
        corner = scratch + (plan.sums + TILE * (tile // across * line + tile % across * plan.columns))
        for j in range(0, columns, LANES):
            step = products.point_step
            points_to_tile(points + j, SIDE * step, step, corner + j, line, plan.columns)


@kernel
def convolve(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    corners: Ints,
    rows: Ints,
    depths: Ints,
    taps: Ints,
    slabs: Ints,
    x: Floats,
    weights: Floats,
    vectors: Floats,
    other: Floats,
    y: Floats,
    totals: Floats,
) -> None:
    """One box of positions by one block of output channels. `other` is a residual, or the input to undo."""
    block, box = task // plan.boxes, task % plan.boxes
    group, column = block // plan.blocks, block % plan.blocks * plan.columns
    columns, inputs = min(plan.columns, plan.outputs - column), plan.weights.inputs
    first_input, count = (column, columns) if plan.depthwise else (group * inputs, inputs)
    view, first = plan.target, group * plan.outputs + column
    weights = weights + (group * plan.weights.group_step + column * plan.weights.output_step)
    fresh, memo[0] = memo[0] != block, block

    copy, sums, positions = scratch + plan.copy, scratch + plan.sums, positions_in(box, plan.sizes)
    gather(x + first_input, plan.source, box, count, copy, plan.pitch, plan.before, vectors + first_input)
    lookahead = start_lookahead(scratch)
    if plan.after.residual or plan.after.undo:
        expect_box(lookahead, 1, other + first, view, box, columns)
    if not plan.after.bypass:
        expect_box(lookahead, 2, y + first, view, box, columns)
    expect_box(lookahead, 3, x + first_input, plan.source, box + 1, count)

    # The sums of a run lie side by side, so a row of them overlaps the spare lanes of the row before.
    pitch = plan.columns if plan.run == 1 else columns
    totals, seen = totals + (box * plan.totals + first), 0
    for index in range(plan.slabs):
        slab, panels = slabs + index * SLAB, scratch + (plan.panels + index * plan.slab_step)
        if fresh:
            pack_slab(plan, scratch, slab, taps, weights, columns * plan.run, panels)
            if index + 1 < plan.slabs:
                expect_slab(lookahead, plan, slab + SLAB, taps, weights, columns)
            else:
                expect_slab(
                    lookahead, plan, slabs, taps, weights + columns * plan.weights.output_step, columns
                )
        if plan.use_winograd:
            multiply_by_winograd(
                plan, scratch, slab, corners, positions, rows, depths, panels, columns, lookahead
            )
        else:
            multiply(
                copy, corners, positions, depths + (slab[FIRST_TAP] * inputs + slab[FIRST_INPUT]),
                slab[TAPS] * slab[INPUTS], panels, plan.panel_size, min(PANEL, plan.columns),
                sums, pitch * plan.run, columns * plan.run, slab[ADDS], plan.depthwise, lookahead,
            )  # fmt: skip
        n0, d0 = start(view.batch, box), start(view.depth, box) + slab[SHIFT]
        h0, w0 = start(view.height, box) + slab[SHIFT + 1], start(view.width, box) + slab[SHIFT + 2]
        pixels = cells_before(view.width, w0, view.width.size)
        step, line_sums = view.width.step * view.channels, sums
        for n in range(view.batch.cells * slab[ENDS]):
            for d in range(view.depth.cells):
                for h in range(view.height.cells):
                    line = line_at(view, n0 + n, d0 + d * view.depth.step, h0 + h * view.height.step)
                    if line >= 0:
                        at = line + w0 * view.channels + first
                        finish(
                            line_sums, pitch, y + at, step, pixels, columns,
                            plan.after, vectors + first, other + at, other + at, totals, seen,
                        )  # fmt: skip
                        seen += pixels
                    line_sums = line_sums + view.width.cells * pitch


def conv(
    x: Array,
    weights: Array,
    window: Window,
    groups: int,
    epilogue: Epilogue | None = None,
    *,
    before: bool = False,
    measure: bool = False,
) -> list[Array]:
    """The convolution, with an epilogue after it or `before` it; and if asked, its mean and variance."""
    steps, vectors, residual = unpack(epilogue)
    both = (steps, Steps(measure=measure)) if before else (Steps(), steps._replace(measure=measure))
    y, totals = _run([x, weights, vectors, residual], window, groups, False, *both)
    return [y, *join_moments(totals)] if measure else [y]


def conv_input_grad(
    y: Array, weights: Array, window: Window, groups: int, before: tuple[Array, Epilogue] | None = None
) -> list[Array]:
    """The cotangent of a convolution's input, from that of its output.

    If that input was the epilogue of an array, `before`, the results are those of `activation_grad`.
    """
    x, epilogue = before or (ABSENT, None)
    steps, vectors, _ = unpack(epilogue)
    after = steps._replace(undo=before is not None)
    inner, totals = _run([y, weights, vectors, x], window, groups, True, Steps(), after)
    return [inner, sum_rows(totals)] if before else [inner]


def _slabs(tap_counts: np.ndarray, shifts: Sequence[Shape], inputs: int, use_winograd: bool) -> np.ndarray:
    """The table of slabs for phases that have these numbers of taps."""
    piece = even_piece(inputs, 64 if use_winograd else DEPTH_BLOCK, LANES)
    slabs = []
    for end, count, shift in zip(np.cumsum(tap_counts), tap_counts, shifts, strict=True):
        most = 9 if use_winograd else even_piece(max(count, 1), DEPTH_BLOCK // inputs)
        starts = itertools.product(range(end - count, end, most), range(0, inputs, piece))
        parts = [(tap, min(most, end - tap), c, min(piece, inputs - c)) for tap, c in starts] or [
            (0, 0, 0, 0)
        ]
        slabs += [(*part, i > 0, i == len(parts) - 1, *shift) for i, part in enumerate(parts)]
    return np.array(slabs)


def _run(
    operands: list[Any], window: Window, groups: int, transposed: bool, before: Steps, after: Steps
) -> Sequence[Array]:
    x, weights, *others = operands
    merged = groups_to_merge(groups, weights.shape[-2], weights.shape[-1] // groups, transposed)
    weights, groups = block_diagonal(weights, groups, merged), groups // merged
    taps, (narrow, wide) = math.prod(window.size), weights.shape[-2:]
    if transposed:
        axes, shape = backward_taps(window, len(x)), (len(x), *window.input, narrow * groups)
        layout = Weights(
            taps, wide // groups, 1, 1 if wide == groups == narrow * groups else wide, wide // groups
        )
    else:
        axes, shape = forward_taps(window, len(x)), (len(x), *window.output, wide)
        layout = Weights(taps, narrow, wide, 1, wide // groups)
    axes, channels = simplified(axes), shape[-1]
    inputs, depthwise = layout.inputs, 1 < groups == channels == x.shape[-1]
    groups = 1 if depthwise else groups
    outputs = channels // groups
    use_winograd = not depthwise and winograd.pays(window, inputs, outputs, len(x))
    run = best_run(axes[3], channels) if groups == 1 and not (depthwise or use_winograd) else 1
    if run > 1:
        width, weights = widen(axes[3], run, weights, transposed)
        axes, layout = [*axes[:3], width], Weights(len(weights), inputs, run * channels, 1, 0)
    source_reach, target_reach = reaches(axes, use_winograd)
    if run > 1:
        target_reach[3] = Reach(axes[3].target, run, range(run))
    grid = tuple(ceil_div(reach.size, reach.stride) for reach in target_reach)
    depth = inputs * (layout.taps // 9 * POINTS if use_winograd else layout.taps)

    halo = [max(max(r.offsets) - min(r.offsets) + 1 - r.stride, 0) / r.stride for r in source_reach]
    cells = math.prod(min(reach.stride, len(reach.offsets)) for reach in source_reach)
    totals = after.measure * MOMENTS + after.undo * SUMS
    work = Work(grid, halo, cells, groups, inputs, outputs * run, depth, depthwise, use_winograd)
    boxes, columns = work.tiling(sums_boxes=totals > 0)

    source, target = boxes.view(source_reach, x.shape[-1]), boxes.view(target_reach, channels)
    pitch = spread(columns if depthwise else round_up(inputs, LANES) if use_winograd else inputs)
    cells_read = tap_cells(axes, source)
    phase_of = np.ravel_multi_index(
        np.meshgrid(*(axis.phases for axis in axes), indexing="ij"), [axis.period for axis in axes]
    ).ravel()
    order = np.lexsort((cells_read, phase_of))
    shifts = list(itertools.product(*(range(axis.period) for axis in axes[1:])))
    slabs = _slabs(np.bincount(phase_of, minlength=len(shifts)), shifts, inputs, use_winograd)
    depths = np.arange(inputs) + cells_read[order, None] * pitch

    scratch = Scratch(lookahead.SIZE)
    tiles, panel_pitch, slab_inputs = math.prod(boxes.shape), min(PANEL, columns), slabs[:, INPUTS].max()
    panel_size = (slabs[:, TAPS] * slabs[:, INPUTS]).max() * panel_pitch
    plain = scratch.take(use_winograd * ceil_div(columns, PANEL) * panel_size)
    panel_size = POINTS * spread(slab_inputs * panel_pitch) if use_winograd else panel_size
    slab_size = ceil_div(columns, PANEL) * panel_size
    slab_step = slab_size if boxes.total > 1 else 0
    panels = scratch.take(slab_size + (len(slabs) - 1) * slab_step)
    copy = scratch.take(math.prod(source.cells) * pitch + LANES)
    sums = scratch.take((math.prod(target.cells) // run + SPARE_ROWS) * columns)
    patches, products = (winograd.place(scratch, tiles * use_winograd, n) for n in (slab_inputs, columns))
    after = after._replace(channels=channels, bypass=is_far(shape, outputs))
    blocks = ceil_div(outputs, columns)
    plan = Plan(
        source, target, boxes.last(), boxes.total, layout, outputs, columns, blocks, run, len(slabs),
        depthwise, use_winograd, before, after, totals * channels,
        panels, slab_step, panel_size, plain, copy, pitch, sums, patches, products,
    )  # fmt: skip
    tables = (
        boxes.corners(source) * pitch,
        np.arange(tiles * use_winograd) * patches.tile_step,
        depths,
        order * (weights.size // layout.taps),
        slabs,
    )
    shapes, tasks = [shape, (boxes.total, totals, channels)], boxes.total * groups * blocks
    return launch(
        convolve, plan, [*map(table, tables), x, weights, *others], shapes, tasks=tasks, scratch=scratch.size
    )
