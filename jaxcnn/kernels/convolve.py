"""Convolution, and its gradient by the input, which is a convolution too."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxcnn.kernels import winograd
from jaxcnn.kernels.boxes import (
    Boxes,
    LastBox,
    Reach,
    View,
    cells_before,
    gather,
    line_at,
    positions_in,
    start,
)
from jaxcnn.kernels.bridge import ABSENT, kernel, launch
from jaxcnn.kernels.epilogue import MOMENTS, SUMS, Epilogue, Steps, finish, unpack
from jaxcnn.kernels.gemm import PANEL, SPARE_ROWS, Weights, multiply, pack, packed, table
from jaxcnn.kernels.host import CACHE, CORES, LANES, Scratch, ceil_div, even_piece, is_far, round_up, spread
from jaxcnn.kernels.memory import Floats, Ints, routine
from jaxcnn.kernels.reduce import join_moments, sum_rows
from jaxcnn.kernels.taps import backward_taps, forward_taps, reaches, simplified, tap_cells
from jaxcnn.kernels.widen import best_run, widen
from jaxcnn.kernels.winograd import POINTS, SIDE, TILE, Points, kernel_to_points, points_to_tile
from jaxcnn.window import Window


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
    phases: int
    depthwise: bool
    use_winograd: bool
    before: Steps
    after: Steps
    totals: int  # floats for each box
    # Scratch memory: the packed weights come first.
    panel_size: int
    copy: int
    pitch: int
    sums: int
    patches: Points
    products: Points


@routine
def multiply_by_winograd(
    plan: Plan, scratch: Floats, corners: Ints, tiles: int, rows: Ints, depths: Ints, columns: int
) -> None:
    """From the box's copy to its sums, by way of the 36 points."""
    inputs, patches, products = plan.weights.inputs, plan.patches, plan.products
    line, pitch = plan.source.width.cells * plan.pitch, min(PANEL, plan.columns)
    winograd.transform_patches(
        scratch + plan.copy, corners, tiles, line, plan.pitch, inputs, scratch, patches
    )
    for point in range(POINTS):
        a = scratch + (patches.start + point * patches.point_step)
        b = scratch + point * (plan.panel_size // POINTS)
        c = scratch + (products.start + point * products.point_step)
        multiply(
            a, rows, tiles, depths, inputs, b, plan.panel_size, pitch, c, products.tile_step, columns, 0, 0
        )
    across, line = plan.target.width.cells // TILE, plan.target.width.cells * plan.columns
    for tile in range(tiles):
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
    phases: Ints,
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
    pitch = min(PANEL, plan.columns)
    # The sums of a run lie side by side, so a row of them overlaps the spare lanes of the row before.
    pixel_pitch = plan.columns if plan.run == 1 else columns
    if memo[0] != block:
        memo[0] = block
        source = weights + (group * plan.weights.group_step + column * plan.weights.output_step)
        if plan.use_winograd:
            plain, size, step = scratch + plan.copy, 9 * inputs * pitch, plan.panel_size // POINTS
            pack(source, plan.weights, taps, columns, plain, pitch, size)
            for j in range(0, columns, LANES):
                for c in range(inputs):
                    cell, points = (
                        plain + (packed(j, size) + c * pitch),
                        packed(j, plan.panel_size) + c * pitch,
                    )
                    kernel_to_points(cell, size // 3, size // 9, scratch + points, SIDE * step, step)
        else:
            pack(source, plan.weights, taps, columns * plan.run, scratch, pitch, plan.panel_size)

    copy, sums, positions = scratch + plan.copy, scratch + plan.sums, positions_in(box, plan.sizes)
    first, count = (column, columns) if plan.depthwise else (group * inputs, inputs)
    gather(x + first, plan.source, box, count, copy, plan.pitch, plan.before, vectors + first)

    view, first = plan.target, group * plan.outputs + column
    totals, seen = totals + (box * plan.totals + first), 0
    for phase in range(plan.phases):
        entry = phases + 5 * phase  # first row of the weights, number of rows, then the offset of the pixels
        if plan.use_winograd:
            multiply_by_winograd(plan, scratch, corners, positions, rows, depths, columns)
        else:
            b, size = scratch + entry[0] * pitch, plan.panel_size
            multiply(
                copy, corners, positions, depths + entry[0], entry[1], b, size, pitch,
                sums, pixel_pitch * plan.run, columns * plan.run, 0, plan.depthwise,
            )  # fmt: skip
        n0, d0 = start(view.batch, box), start(view.depth, box) + entry[2]
        h0, w0 = start(view.height, box) + entry[3], start(view.width, box) + entry[4]
        pixels = cells_before(view.width, w0, view.width.size)
        step, line_sums = view.width.step * view.channels, sums
        for n in range(view.batch.cells):
            for d in range(view.depth.cells):
                for h in range(view.height.cells):
                    line = line_at(view, n0 + n, d0 + d * view.depth.step, h0 + h * view.height.step)
                    if line >= 0:
                        at = line + w0 * view.channels + first
                        finish(
                            line_sums, pixel_pitch, y + at, step, pixels, columns,
                            plan.after, vectors + first, other + at, other + at, totals, seen,
                        )  # fmt: skip
                        seen += pixels
                    line_sums = line_sums + view.width.cells * pixel_pitch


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


def _run(
    operands: list[Any], window: Window, groups: int, transposed: bool, before: Steps, after: Steps
) -> Sequence[Array]:
    x, weights, *others = operands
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
    depth = inputs * (POINTS if use_winograd else layout.taps)

    # Blocks are as wide, and boxes as large, as the caches allow and as leaves tasks for every core.
    columns = even_piece(outputs * run, min(256, 8 * CACHE // depth), PANEL if outputs > PANEL else LANES)
    cells, totals = math.prod(axis.stride for axis in axes), after.measure * MOMENTS + after.undo * SUMS
    if use_winograd:
        positions, fewest = max(CACHE // (POINTS * (inputs + columns)), 36), 18
    else:
        fewest = 48
        positions = min(max(CACHE // 2 // (cells * (columns if depthwise else inputs) + columns), 96), 1024)
    wanted = min(4 * CORES, ceil_div(math.prod(grid) * depth * channels, 2**20))
    while (boxes := Boxes.of(grid, positions)).total * groups * ceil_div(outputs, columns) < wanted:
        if columns > 2 * PANEL:
            columns = even_piece(outputs, columns // 2, PANEL)
        elif positions >= 2 * fewest and not totals:  # the cores must not change the order of a sum
            positions //= 2
        else:
            break

    source, target = boxes.view(source_reach, x.shape[-1]), boxes.view(target_reach, channels)
    pitch = spread(columns if depthwise else round_up(inputs, LANES) if use_winograd else inputs)
    cells_read = tap_cells(axes, source)
    phase_of = np.ravel_multi_index(
        np.meshgrid(*(axis.phases for axis in axes), indexing="ij"), [axis.period for axis in axes]
    ).ravel()
    order = np.lexsort((cells_read, phase_of))
    shifts = list(itertools.product(*(range(axis.period) for axis in axes[1:])))
    counts = np.bincount(phase_of, minlength=len(shifts)) * inputs
    phases = np.column_stack([np.cumsum(counts) - counts, counts, shifts])
    depths = np.arange(inputs) + (0 if use_winograd else cells_read[order, None] * pitch)

    scratch = Scratch()
    tiles, panel_pitch = math.prod(boxes.shape), min(PANEL, columns)
    panel_size = POINTS * spread(inputs * panel_pitch) if use_winograd else depth * panel_pitch
    scratch.take(ceil_div(columns, PANEL) * panel_size)
    plain_weights = (
        use_winograd * 9 * inputs * round_up(columns, panel_pitch)
    )  # pass through the copy's place
    copy = scratch.take(max(math.prod(source.cells) * pitch + LANES, plain_weights))
    sums = scratch.take((math.prod(target.cells) // run + SPARE_ROWS) * columns)
    patches, products = (winograd.place(scratch, tiles * use_winograd, size) for size in (inputs, columns))
    after = after._replace(channels=channels, bypass=is_far(shape, outputs))
    blocks = ceil_div(outputs, columns)
    plan = Plan(
        source, target, boxes.last(), boxes.total, layout, outputs, columns, blocks, run, len(shifts),
        depthwise, use_winograd, before, after, totals * channels, panel_size, copy, pitch, sums, patches, products,
    )  # fmt: skip
    tables = (
        boxes.corners(source) * pitch,
        np.arange(tiles * use_winograd) * patches.tile_step,
        depths,
        order * (weights.size // layout.taps),
        phases,
    )
    shapes, tasks = [shape, (boxes.total, totals, channels)], boxes.total * groups * blocks
    return launch(
        convolve, plan, [*map(table, tables), x, weights, *others], shapes, tasks=tasks, scratch=scratch.size
    )
