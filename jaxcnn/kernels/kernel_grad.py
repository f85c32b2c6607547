"""The gradient of a convolution by its kernel.

It is the product of `convolve` with the two tables swapped: taps are the rows, and the sum runs over the
positions. How that sum is split depends on shapes alone, so the bits do not depend on the number of cores.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcnn.kernels import lookahead, winograd
from jaxcnn.kernels.boxes import Boxes, LastBox, View, expect_box, gather, positions_in
from jaxcnn.kernels.bridge import kernel, launch
from jaxcnn.kernels.epilogue import Epilogue, Steps, unpack
from jaxcnn.kernels.expand import Expansion
from jaxcnn.kernels.gemm import PANEL, SPARE_ROWS, multiply, packed, table
from jaxcnn.kernels.host import CACHE, LANES, Scratch, ceil_div, even_piece, spread
from jaxcnn.kernels.lookahead import start_lookahead
from jaxcnn.kernels.memory import Floats, Ints, Words, routine
from jaxcnn.kernels.reduce import sum_rows
from jaxcnn.kernels.taps import forward_taps, reaches, simplified, tap_cells
from jaxcnn.kernels.vector import load, store
from jaxcnn.kernels.widen import best_run, diagonal_blocks, groups_to_merge, join_shares, wider_window
from jaxcnn.kernels.winograd import POINTS, SIDE, TILE, Points, points_to_kernel, tile_to_points
from jaxcnn.window import Window

MOST_TASKS = 64


class Plan(NamedTuple):
    source: View
    target: View
    sizes: LastBox
    boxes: int
    parts: int  # of the sum over boxes
    planes: int  # of the window that are separate tasks: for Winograd, each of a volume's
    taps: int  # per plane
    plane_step: int  # in a box's copy
    inputs: int  # per group
    outputs: int
    rows: int  # inputs per task
    columns: int  # outputs per task
    row_blocks: int
    column_blocks: int
    depthwise: bool
    use_winograd: bool
    before: Steps
    plain: Steps
    expansion: Expansion
    # Scratch memory.
    panels: int
    panel_size: int
    copy: int
    pitch: int
    sums: int
    patches: Points
    tiles: int
    point_sums: Points


@routine
def add_by_winograd(
    plan: Plan,
    scratch: Floats,
    copy: Floats,
    corners: Ints,
    tiles: int,
    rows: Ints,
    depths: Ints,
    inputs: int,
    columns: int,
    accumulate: bool,
    lookahead: Words,
) -> None:
    """Add a box's share to the sums at the 36 points."""
    patches, sums = plan.patches, plan.point_sums
    line, pitch = plan.source.width.cells * plan.pitch, min(PANEL, plan.columns)
    winograd.transform_patches(copy, corners, tiles, line, plan.pitch, inputs, scratch, patches)
    across, line = plan.target.width.cells // TILE, plan.target.width.cells * plan.columns
    step = plan.panel_size // POINTS
    for tile in range(tiles):
        corner = scratch + (plan.tiles + TILE * (tile // across * line + tile % across * plan.columns))
        for j in range(0, columns, LANES):
            points = scratch + (plan.panels + packed(j, plan.panel_size) + tile * pitch)
            tile_to_points(corner + j, line, plan.columns, points, SIDE * step, step)
    for point in range(POINTS):
        a, b = scratch + (patches.start + point * patches.point_step), scratch + (plan.panels + point * step)
        c = scratch + (sums.start + point * sums.point_step)
        multiply(
            a, rows, inputs, depths, tiles, b, plan.panel_size, pitch,
            c, sums.tile_step, columns, accumulate, 0, lookahead,
        )  # fmt: skip


@kernel
def correlate(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    corners: Ints,
    rows: Ints,
    depths: Ints,
    x: Floats,
    y: Floats,
    vectors: Floats,
    result: Floats,
) -> None:
    """One block of inputs by one block of outputs, summed over one part of the boxes."""
    block, part, plane = (
        task // plan.planes // plan.parts,
        task // plan.planes % plan.parts,
        task % plan.planes,
    )
    column = block % plan.column_blocks * plan.columns
    row = block // plan.column_blocks % plan.row_blocks * plan.rows
    group = block // plan.column_blocks // plan.row_blocks
    inputs, columns = min(plan.rows, plan.inputs - row), min(plan.columns, plan.outputs - column)
    first_input, count = (column, columns) if plan.depthwise else (group * plan.inputs + row, inputs)
    first_output, channels = group * plan.outputs + column, plan.target.channels
    copy, sums, pitch = scratch + plan.copy, scratch + plan.sums, min(PANEL, plan.columns)

    panels, lookahead = scratch + plan.panels, start_lookahead(scratch)
    first_box = plan.boxes * part // plan.parts
    for box in range(first_box, plan.boxes * (part + 1) // plan.parts):
        positions, accumulate = positions_in(box, plan.sizes), box - first_box
        expect_box(lookahead, 0, x + first_input, plan.source, box + 1, count)
        expect_box(lookahead, 1, y + first_output, plan.target, box + 1, columns)
        gather(
            x + first_input, plan.source, box, count, copy, plan.pitch, plan.before,
            vectors + first_input, plan.expansion, scratch,
        )  # fmt: skip
        if plan.use_winograd:
            gather(
                y + first_output, plan.target, box, columns, scratch + plan.tiles, plan.columns,
                plan.plain, y, plan.expansion, scratch,
            )  # fmt: skip
            add_by_winograd(
                plan, scratch, copy + plane * plan.plane_step, corners, positions, rows, depths,
                inputs, columns, accumulate, lookahead,
            )  # fmt: skip
        else:
            for j in range(0, columns, PANEL):
                panel, width = panels + packed(j, plan.panel_size), min(PANEL, columns - j)
                gather(
                    y + (first_output + j), plan.target, box, width, panel, pitch, plan.plain, y,
                    plan.expansion, scratch,
                )  # fmt: skip
            multiply(
                copy, rows, inputs * plan.taps, corners, positions, panels, plan.panel_size, pitch,
                sums, plan.columns, columns, accumulate, plan.depthwise, lookahead,
            )  # fmt: skip

    for c in range(inputs):
        cell = sums + c * plan.taps * plan.columns
        if plan.use_winograd:
            points, step = (
                scratch + (plan.point_sums.start + c * plan.point_sums.tile_step),
                plan.point_sums.point_step,
            )
            for j in range(0, columns, LANES):
                points_to_kernel(points + j, SIDE * step, step, sums + j, 3 * plan.columns, plan.columns)
            cell = sums
        for tap in range(plan.taps):
            target = result + (
                (((part * plan.planes + plane) * plan.taps + tap) * plan.inputs + row + c) * channels
                + first_output
            )
            for j in range(0, columns, LANES):
                store(target + j, load(cell + (tap * plan.columns + j)), columns - j)


def conv_kernel_grad(
    x: Array, y: Array, window: Window, groups: int, before: Epilogue | None = None
) -> Array:
    """The cotangent of a convolution's kernel, from its output's and from its input before any epilogue."""
    merged = groups_to_merge(groups, x.shape[-1] // groups, y.shape[-1] // groups)
    is_plain = groups == 1 and not winograd.pays(window, x.shape[-1], y.shape[-1], len(x))
    run = best_run(forward_taps(window, len(x))[3], y.shape[-1], whole=True) if is_plain else 1
    if run == 1 or window.dilation[-1] > 1:
        return diagonal_blocks(_run(x, y, window, groups // merged, before), groups, merged)
    runs = y.reshape(*y.shape[:-2], -1, run * y.shape[-1])
    return join_shares(_run(x, runs, wider_window(window, run), 1, before), window, run)


def _run(x: Array, y: Array, window: Window, groups: int, before: Epilogue | None) -> Array:
    inputs, channels, taps = x.shape[-1] // groups, y.shape[-1], math.prod(window.size)
    depthwise = 1 < groups == channels == x.shape[-1]
    groups = 1 if depthwise else groups
    outputs = channels // groups
    use_winograd = not depthwise and winograd.pays(window, inputs, outputs, len(x))
    axes, (steps, vectors, _) = simplified(forward_taps(window, len(x))), unpack(before)
    source_reach, target_reach = reaches(axes, use_winograd)
    grid = tuple(ceil_div(reach.size, reach.stride) for reach in target_reach)

    planes, taps = (taps // 9, 9) if use_winograd else (1, taps)
    columns = even_piece(outputs, 128 if use_winograd else 256, PANEL if outputs > PANEL else LANES)
    if use_winograd:
        rows = even_piece(inputs, 64, LANES)
        positions = max(CACHE // (POINTS * (rows + columns)), 64)
    else:
        rows = inputs if inputs <= 32 else even_piece(inputs, min(max(CACHE // (taps * columns), 16), 256), 8)
        cells = math.prod(axis.stride for axis in axes)
        positions = min(max(CACHE // 2 // (cells * (columns if depthwise else rows) + columns), 96), 1024)
    boxes = Boxes.of(grid, positions)
    blocks = ceil_div(inputs, rows), ceil_div(outputs, columns)
    # A part is worth a copy of the result only if it sums many positions.
    worthwhile = math.prod(grid) // (128 if use_winograd else 512)
    parts = max(min(MOST_TASKS // (groups * planes * math.prod(blocks)), worthwhile, boxes.total), 1)
    parts = 2 ** int(math.log2(parts))

    source, target = boxes.view(source_reach, x.shape[-1]), boxes.view(target_reach, channels)
    pitch = spread(columns if depthwise else rows)
    scratch = Scratch(lookahead.SIZE)
    tiles, panel_pitch = math.prod(boxes.shape), min(PANEL, columns)
    panel_size = (POINTS if use_winograd else 1) * spread(tiles * panel_pitch)
    panels = scratch.take(ceil_div(columns, PANEL) * panel_size)
    copy = scratch.take(math.prod(source.cells) * pitch + LANES)
    sums = scratch.take(((1 if use_winograd else rows) * taps + SPARE_ROWS) * columns)
    patches = winograd.place(scratch, tiles * use_winograd, rows)
    cotangents = scratch.take(use_winograd * math.prod(target.cells) * columns)
    point_sums = winograd.place(scratch, rows * use_winograd, columns)
    cells_read = tap_cells(axes, source) * pitch
    plane_step = cells_read[taps % len(cells_read)]
    plan = Plan(
        source, target, boxes.last(), boxes.total, parts, planes, taps, plane_step, inputs, outputs,
        rows, columns, *blocks, depthwise, use_winograd, steps, Steps(), Expansion(),
        panels, panel_size, copy, pitch, sums, patches, cotangents, point_sums,
    )  # fmt: skip
    tables = (
        boxes.corners(source) * pitch,
        np.arange(rows)[:, None] + (0 if use_winograd else cells_read),
        np.arange(tiles * use_winograd) * patches.tile_step,
    )
    shape, tasks = (parts, *window.size, inputs, channels), parts * groups * planes * math.prod(blocks)
    with jax.named_scope("depthwise" if depthwise else "Winograd" if use_winograd else "direct"):
        operands = [*map(table, tables), x, y, vectors]
        (partial,) = launch(correlate, plan, operands, [shape], tasks=tasks, scratch=scratch.size)
    return sum_rows(partial)
