"""One task of a convolution or of its gradient by the input, and one of that by the kernel."""

from jaxcnn.kernels.conv import direct, winograd
from jaxcnn.kernels.conv.expansion import pack_expansion
from jaxcnn.kernels.conv.gather import gather, gather_pairs, lines_shared
from jaxcnn.kernels.conv.gemm import SPARE_ROWS
from jaxcnn.kernels.conv.pack import columns_in, expect_slab, first_weight, pack_slab
from jaxcnn.kernels.conv.prefetch import empty_queue, expect, expect_tile
from jaxcnn.kernels.conv.records import (
    DEPTHWISE,
    ENDS,
    SHIFT,
    SLAB,
    WINOGRAD,
    ConvolutionPlan,
    KernelGradPlan,
)
from jaxcnn.kernels.conv.tiles import cells_before, line_at, positions_in, start
from jaxcnn.kernels.rows.epilogue import clear, copy_rows, finish
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, as_floats, item_size, like, routine


@routine
def write_tile(
    plan: ConvolutionPlan,
    sums: Floats,
    tile: int,
    shift: Ints,
    columns: int,
    y: Maps,
    vectors: Floats,
    other: Maps,
    totals: Floats,
    seen: int,
) -> int:
    """Take the sums of one phase through the epilogue, and return how many rows the totals hold now."""
    view, pitch = plan.shared.target, plan.shared.columns if plan.run == 1 else columns
    n0, d0 = start(view.batch, tile), start(view.depth, tile) + shift[0]
    h0, w0 = start(view.height, tile) + shift[1], start(view.width, tile) + shift[2]
    images, planes, lines = view.batch.cells, view.depth.cells, view.height.cells
    pixels, step = cells_before(view.width, w0, view.width.size), view.width.step * view.channels
    if plan.is_one_line:
        pixels *= cells_before(view.batch, n0, view.batch.size) * cells_before(
            view.depth, d0, view.depth.size
        )
        pixels *= cells_before(view.height, h0, view.height.size)
        images = planes = lines = 1
    for n in range(images):
        for d in range(planes):
            for h in range(lines):
                line = line_at(view, n0 + n, d0 + d * view.depth.step, h0 + h * view.height.step)
                if line >= 0:
                    at = line + w0 * view.channels
                    finish(
                        sums, pitch, y + at, step, pixels, columns,
                        plan.after, vectors, other + at, other + at, totals, seen,
                    )  # fmt: skip
                    seen += pixels
                sums = sums + view.width.cells * pitch
    return seen


def convolve(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: ConvolutionPlan,
    corners: Ints,
    rows: Ints,
    depths: Ints,
    taps: Ints,
    slabs: Ints,
    x: Maps,
    expansion: Floats,
    vectors_before: Floats,
    weights: Floats,
    packed: Floats,
    vectors: Floats,
    other: Maps,
    y: Maps,
    totals: Floats,
    zero: Floats,
) -> None:
    """One tile of positions by one block of output channels. `other` is a residual, or the input to undo."""
    shared = plan.shared
    block, tile = task // shared.tiles, task % shared.tiles
    group, column = block // shared.blocks, block % shared.blocks * shared.columns
    columns, first = columns_in(plan, block), group * shared.outputs + column
    first_input, count = (
        (column, columns) if shared.method == DEPTHWISE else (group * shared.inputs, shared.inputs)
    )
    weights = weights + first_weight(plan, block)
    if task == 0:
        zero[0] = 0
    kept = lines_shared(shared.source, tile) if memo[0] == task - 1 else 0
    fresh, memo[0] = memo[0] // shared.tiles != block, task

    queue, expanded = empty_queue(scratch), shared.expansion.weights.inputs
    if expanded and fresh:
        pack_expansion(shared, scratch, expansion + column, columns)
    x = x if expanded else x + first_input
    if plan.after.residual or plan.after.undo:
        expect_tile(queue, 1, other + first, shared.target, tile, columns)
    if not plan.after.bypass:
        expect_tile(queue, 2, y + first, shared.target, tile, columns)
    expect_tile(queue, 3, x, shared.source, tile + 1, expanded or count)
    copy, before = scratch + shared.copy, vectors_before + first_input
    positions = positions_in(tile, shared.sizes)
    if plan.is_in_place:
        copy = as_floats(x) + tile * shared.sizes.whole * shared.pitch
        corners = corners + (positions < shared.sizes.whole) * (shared.sizes.whole + SPARE_ROWS)
    elif item_size(x) == 2 and shared.pairs:
        clear(copy, shared.copy_size if fresh and count % 2 else 0)  # nothing else writes the spare halves
        gather(
            shared, scratch, x, shared.source, tile, count, like(x, copy), 2 * shared.pitch, before, 1, kept
        )
    else:
        gather(shared, scratch, x, shared.source, tile, count, copy, shared.pitch, before, 1, kept)

    all_panels = packed + block * plan.slabs * plan.slab_step if plan.is_packed else scratch + shared.panels
    mode, seen = direct.mode_for_tile(plan, scratch), 0
    for index in range(plan.slabs):
        slab, panels = slabs + index * SLAB, all_panels + index * plan.slab_step
        if fresh and plan.is_packed:
            expect(queue, 0, panels + plan.slab_step, 1, 1, plan.slab_step)
        elif fresh:
            pack_slab(plan, scratch, slab, taps, weights, columns * plan.run, panels)
            if index + 1 < plan.slabs:
                expect_slab(queue, plan, slab + SLAB, taps, weights, columns)
            else:
                expect_slab(queue, plan, slabs, taps, weights + columns * plan.weights.output_step, columns)
        if shared.method == WINOGRAD:
            winograd.add_slab(
                plan, scratch, tile, slab, corners, rows, depths, taps, weights, panels, columns, mode
            )
        else:
            direct.add_slab(plan, scratch, slab, copy, corners, positions, depths, panels, columns, mode)
        if slab[ENDS]:
            seen = write_tile(
                plan, scratch + shared.sums, tile, slab + SHIFT, columns,
                y + first, vectors + first, other + first, totals + (tile * plan.totals + first), seen,
            )  # fmt: skip


def correlate(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: KernelGradPlan,
    corners: Ints,
    rows: Ints,
    point_rows: Ints,
    depths: Ints,
    planes: Ints,
    x: Maps,
    y: Maps,
    vectors: Floats,
    result: Floats,
) -> None:
    """One block of inputs by one block of outputs, summed over one part of the tiles."""
    shared = plan.shared
    block, part, plane = (
        task // plan.planes // plan.parts,
        task // plan.planes % plan.parts,
        task % plan.planes,
    )
    column, row = block % shared.blocks * shared.columns, block // shared.blocks % plan.row_blocks * plan.rows
    group = block // shared.blocks // plan.row_blocks
    inputs, columns = min(plan.rows, shared.inputs - row), min(shared.columns, shared.outputs - column)
    first_input, count = (
        (column, columns) if shared.method == DEPTHWISE else (group * shared.inputs + row, inputs)
    )
    first_output, source, copy = group * shared.outputs + column, shared.source, scratch + shared.copy
    x, y, vectors = x + first_input, y + first_output, vectors + first_input

    queue, first_tile, has_sums = empty_queue(scratch), shared.tiles * part // plan.parts, 0
    for tile in range(first_tile, shared.tiles * (part + 1) // plan.parts):
        expect_tile(queue, 0, x, source, tile + 1, count)
        expect_tile(queue, 1, y, shared.target, tile + 1, columns)
        if item_size(x) == 2 and shared.pairs:
            expect_tile(queue, 2, x, plan.second_source, tile + 1, count)
            expect_tile(queue, 3, y, plan.second_target, tile + 1, columns)
            gather_pairs(
                shared, scratch, x, source, plan.second_source, tile, count, copy, shared.pitch, vectors, 1
            )
        else:
            kept = lines_shared(source, tile) if tile > first_tile else 0
            gather(shared, scratch, x, source, tile, count, copy, shared.pitch, vectors, 1, kept)
        if shared.method == WINOGRAD:
            has_sums = winograd.add_tile(
                plan, scratch, tile, y, copy + planes[plane], corners, rows, point_rows, depths,
                inputs, columns, tile - first_tile, has_sums,
            )  # fmt: skip
        else:
            direct.add_tile(plan, scratch, tile, y, corners, rows, inputs, columns, tile - first_tile)

    channels = shared.target.channels
    result = result + (
        ((part * plan.planes + plane) * plan.taps * shared.inputs + row) * channels + first_output
    )
    for c in range(inputs):
        sums = scratch + (shared.sums + c * plan.taps * shared.columns)
        if shared.method == WINOGRAD:
            sums = winograd.kernel_row(shared, scratch, c, columns, has_sums)
        copy_rows(
            sums, shared.columns, result + c * channels, shared.inputs * channels, plan.taps, columns, 0
        )
