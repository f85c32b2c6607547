"""Convolution, and its gradient by the input, which is a convolution too.

With a stride, that gradient falls into phases: the pixels at each offset within a stride take their own
subset of the kernel's taps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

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
    three_axes,
)
from jaxcnn.kernels.bridge import kernel, launch
from jaxcnn.kernels.epilogue import Epilogue, Steps, finish, unpack
from jaxcnn.kernels.gemm import PANEL, SPARE_ROWS, multiply, packed, table
from jaxcnn.kernels.host import CACHE, CORES, LANES, Scratch, ceil_div, even_piece, round_up, spread
from jaxcnn.kernels.memory import Floats, Ints, routine
from jaxcnn.kernels.vector import load, store
from jaxcnn.kernels.winograd import POINTS, SIDE, TILE, Points, kernel_to_points, points_to_tile
from jaxcnn.window import Window


class Weights(NamedTuple):
    """The kernel array as a matrix, with a row for each tap and input, and a column for each output."""

    taps: int
    inputs: int
    input_step: int
    output_step: int
    group_step: int


class Plan(NamedTuple):
    source: View
    target: View
    sizes: LastBox
    boxes: int
    weights: Weights
    outputs: int  # per group
    columns: int  # outputs per task
    blocks: int  # of columns, per group
    phases: int
    depthwise: bool
    use_winograd: bool
    steps: Steps
    # Scratch memory: the packed weights come first.
    panel_size: int
    copy: int
    pitch: int
    sums: int
    patches: Points
    products: Points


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
                    store(
                        target + (c * pitch + packed(j, size)),
                        load(source + (c * input_step + j), columns - j),
                    )
        else:
            for j in range((columns + LANES - 1) // LANES * LANES):
                column, row = target + packed(j, size), source + j * output_step
                for c in range(inputs):
                    column[c * pitch] = row[c] if j < columns else 0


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
    mean: Floats,
    gain: Floats,
    bias: Floats,
    residual: Floats,
    y: Floats,
) -> None:
    """One box of positions by one block of output channels."""
    block, box = task // plan.boxes, task % plan.boxes
    group, column = block // plan.blocks, block % plan.blocks * plan.columns
    columns, inputs = min(plan.columns, plan.outputs - column), plan.weights.inputs
    pitch = min(PANEL, plan.columns)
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
            pack(source, plan.weights, taps, columns, scratch, pitch, plan.panel_size)

    copy, sums, positions = scratch + plan.copy, scratch + plan.sums, positions_in(box, plan.sizes)
    first, count = (column, columns) if plan.depthwise else (group * inputs, inputs)
    gather(x + first, plan.source, box, count, copy, plan.pitch, PANEL)

    view, first = plan.target, group * plan.outputs + column
    for phase in range(plan.phases):
        entry = phases + 5 * phase  # first row of the weights, number of rows, then the offset of the pixels
        if plan.use_winograd:
            multiply_by_winograd(plan, scratch, corners, positions, rows, depths, columns)
        else:
            b, size = scratch + entry[0] * pitch, plan.panel_size
            multiply(
                copy, corners, positions, depths + entry[0], entry[1], b, size, pitch,
                sums, plan.columns, columns, 0, plan.depthwise,
            )  # fmt: skip
        n0, d0 = start(view.batch, box), start(view.depth, box) + entry[2]
        h0, w0 = start(view.height, box) + entry[3], start(view.width, box) + entry[4]
        pixels, step, line_sums = (
            cells_before(view.width, w0, view.width.size),
            view.width.step * view.channels,
            sums,
        )
        for n in range(view.batch.cells):
            for d in range(view.depth.cells):
                for h in range(view.height.cells):
                    line = line_at(view, n0 + n, d0 + d * view.depth.step, h0 + h * view.height.step)
                    if line >= 0:
                        at = line + w0 * view.channels + first
                        finish(
                            line_sums, plan.columns, y + at, step, pixels, columns,
                            plan.steps, mean + first, gain + first, bias + first, residual + at,
                        )  # fmt: skip
                    line_sums = line_sums + view.width.cells * plan.columns


class Taps(NamedTuple):
    """Along one axis, target cell `q * period + phase` sums source cells `q * stride + offset`."""

    source: int
    target: int
    stride: int
    period: int
    phases: Sequence[int]  # for each tap of the kernel
    offsets: Sequence[int]


def forward_taps(window: Window, batch: int) -> list[Taps]:
    """The four axes of a convolution."""
    lows = three_axes([low for low, _ in window.padding], 0)
    fields = (window.input, window.output, window.size, window.stride, window.dilation)
    axes = zip(*(three_axes(field, 1) for field in fields), lows, strict=True)
    return [Taps(batch, batch, 1, 1, [0], [0])] + [
        Taps(source, target, stride, 1, [0] * size, [k * dilation - low for k in range(size)])
        for source, target, size, stride, dilation, low in axes
    ]


def conv(x: Array, weights: Array, window: Window, groups: int, epilogue: Epilogue | None = None) -> Array:
    """The convolution of `x`."""
    *_, inputs, channels = weights.shape
    layout = Weights(math.prod(window.size), inputs, channels, 1, channels // groups)
    return _run(x, weights, forward_taps(window, len(x)), layout, channels, groups, window, epilogue)


def conv_input_grad(y: Array, weights: Array, window: Window, groups: int) -> Array:
    """The cotangent of a convolution's input, from that of its output."""
    *_, outputs, channels = weights.shape
    axes = [
        Taps(target, source, 1, stride, [o % stride for o in offsets], [-(o // stride) for o in offsets])
        for source, target, stride, _, _, offsets in forward_taps(window, len(y))
    ]
    output_step = 1 if channels == groups and outputs == 1 else channels
    layout = Weights(math.prod(window.size), channels // groups, 1, output_step, channels // groups)
    return _run(y, weights, axes, layout, outputs * groups, groups, window, None)


def reaches(axes: Sequence[Taps], use_winograd: bool) -> tuple[list[Reach], list[Reach]]:
    """The cells of the source and of the target that a position touches. For Winograd it is a whole tile."""
    source = [Reach(axis.source, axis.stride, axis.offsets) for axis in axes]
    target = [Reach(axis.target, axis.period, [0]) for axis in axes]
    for i in (2, 3) if use_winograd else ():
        source[i] = Reach(axes[i].source, TILE, range(min(axes[i].offsets), min(axes[i].offsets) + SIDE))
        target[i] = Reach(axes[i].target, TILE, range(TILE))
    return source, target


def tap_cells(axes: Sequence[Taps], view: View) -> np.ndarray:
    """For each tap, in the kernel's order, the cell that it reads, counted from a position's corner."""
    offsets = np.meshgrid(*(np.subtract(axis.offsets, min(axis.offsets)) for axis in axes), indexing="ij")
    return np.ravel_multi_index(offsets, view.cells).ravel()


def _run(
    x: Array,
    weights: Array,
    axes: Sequence[Taps],
    layout: Weights,
    channels: int,
    groups: int,
    window: Window,
    epilogue: Epilogue | None,
) -> Array:
    inputs, depthwise = layout.inputs, 1 < groups == channels == x.shape[-1]
    groups = 1 if depthwise else groups
    outputs = channels // groups
    use_winograd = not depthwise and winograd.pays(window, inputs, outputs, len(x))
    source_reach, target_reach = reaches(axes, use_winograd)
    grid = tuple(ceil_div(reach.size, reach.stride) for reach in target_reach)
    depth = inputs * (POINTS if use_winograd else layout.taps)

    # Blocks are as wide, and boxes as large, as the caches allow and as leaves tasks for every core.
    columns = even_piece(outputs, min(256, 8 * CACHE // depth), PANEL if outputs > PANEL else LANES)
    cells = math.prod(axis.stride for axis in axes)
    if use_winograd:
        positions, fewest = max(CACHE // (POINTS * (inputs + columns)), 36), 18
    else:
        fewest = 48
        positions = min(max(CACHE // 2 // (cells * (columns if depthwise else inputs) + columns), 96), 1024)
    wanted = min(4 * CORES, ceil_div(math.prod(grid) * depth * channels, 2**20))
    while (boxes := Boxes.of(grid, positions)).total * groups * ceil_div(outputs, columns) < wanted:
        if columns > 2 * PANEL:
            columns = even_piece(outputs, columns // 2, PANEL)
        elif positions >= 2 * fewest:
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
    sums = scratch.take((math.prod(target.cells) + SPARE_ROWS) * columns)
    patches, products = (winograd.place(scratch, tiles * use_winograd, size) for size in (inputs, columns))
    steps, vectors = unpack(epilogue)
    blocks = ceil_div(outputs, columns)
    plan = Plan(
        source, target, boxes.last(), boxes.total, layout, outputs, columns, blocks, len(shifts),
        depthwise, use_winograd, steps, panel_size, copy, pitch, sums, patches, products,
    )  # fmt: skip
    tables = (
        boxes.corners(source) * pitch,
        np.arange(tiles * use_winograd) * patches.tile_step,
        depths,
        order * (weights.size // layout.taps),
        phases,
    )
    shape = (len(x), *(axis.target for axis in axes[-len(window.size) :]), channels)
    operands = [*map(table, tables), x, weights, *vectors]
    return launch(
        convolve, plan, operands, [shape], tasks=boxes.total * groups * blocks, scratch=scratch.size
    )[0]
