"""One task of a convolution, or of its gradient by the input. `conv_plan` lays the tasks out."""

from typing import NamedTuple

from jaxcnn.kernels import winograd
from jaxcnn.kernels.boxes import (
    LastBox,
    View,
    cells_before,
    expect_box,
    gather,
    line_at,
    positions_in,
    start,
)
from jaxcnn.kernels.bridge import kernel
from jaxcnn.kernels.epilogue import Steps, finish
from jaxcnn.kernels.expand import Expansion, pack_expansion
from jaxcnn.kernels.gemm import PANEL, Weights, multiply, pack, packed
from jaxcnn.kernels.host import LANES
from jaxcnn.kernels.lookahead import expect, start_lookahead
from jaxcnn.kernels.memory import Floats, Ints, Words, routine
from jaxcnn.kernels.winograd import POINTS, SIDE, TILE, Points, kernel_to_points, points_to_tile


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
    expansion: Expansion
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
    expansion: Floats,
    vectors_before: Floats,
    weights: Floats,
    vectors: Floats,
    other: Floats,
    y: Floats,
    totals: Floats,
    zero: Floats,
) -> None:
    """One box of positions by one block of output channels. `other` is a residual, or the input to undo."""
    block, box = task // plan.boxes, task % plan.boxes
    group, column = block // plan.blocks, block % plan.blocks * plan.columns
    columns, inputs = min(plan.columns, plan.outputs - column), plan.weights.inputs
    first_input, count = (column, columns) if plan.depthwise else (group * inputs, inputs)
    view, first = plan.target, group * plan.outputs + column
    weights = weights + (group * plan.weights.group_step + column * plan.weights.output_step)
    if task == 0:
        zero[0] = 0
    fresh, memo[0] = memo[0] != block, block

    copy, sums, positions = scratch + plan.copy, scratch + plan.sums, positions_in(box, plan.sizes)
    lookahead, expanded = start_lookahead(scratch), plan.expansion.weights.inputs
    if expanded and fresh:
        pack_expansion(plan.expansion, scratch, expansion + column, columns)
    x = x if expanded else x + first_input
    if plan.after.residual or plan.after.undo:
        expect_box(lookahead, 1, other + first, view, box, columns)
    if not plan.after.bypass:
        expect_box(lookahead, 2, y + first, view, box, columns)
    expect_box(lookahead, 3, x, plan.source, box + 1, expanded or count)
    gather(
        x, plan.source, box, count, copy, plan.pitch, plan.before, vectors_before + first_input,
        plan.expansion, scratch,
    )  # fmt: skip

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
