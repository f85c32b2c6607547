"""Winograd's method: the product works between `transforms`, and pixels in `doubts` are computed directly."""

from jaxcnn.kernels.conv.doubts import (
    doubts_about,
    doubts_in,
    is_in_doubt,
    list_pixels,
    sources_in,
    targets_in,
)
from jaxcnn.kernels.conv.gather import gather
from jaxcnn.kernels.conv.gemm import PANEL, multiply, packed
from jaxcnn.kernels.conv.pack import pack_taps
from jaxcnn.kernels.conv.prefetch import queue_in
from jaxcnn.kernels.conv.records import (
    ADDS,
    ENDS,
    FIRST_INPUT,
    FIRST_TAP,
    INPUTS,
    SLAB,
    TAPS,
    ConvolutionPlan,
    KernelGradPlan,
    Plan,
)
from jaxcnn.kernels.conv.tiles import positions_in
from jaxcnn.kernels.conv.transforms import (
    SIDE,
    SQUARE,
    patch_to_points,
    points_to_kernel,
    points_to_square,
    square_to_points,
)
from jaxcnn.kernels.rows.epilogue import clear, copy_rows
from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, inline, routine
from jaxcnn.kernels.simd.microkernels import BROADCAST
from jaxcnn.kernels.simd.target import LANES


@routine
def transform_patches(
    plan: Plan, scratch: Floats, copy: Floats, corners: Ints, patches: int, channels: int, adds: bool
) -> None:
    """Take each patch of a tile's copy to its points, and note the doubts about it, or add to them."""
    line, pitch, step = plan.source.width.cells * plan.pitch, plan.pitch, plan.patches.point_step
    is_flat = plan.square.is_flat
    for patch in range(patches):
        cell, points = copy + corners[patch], scratch + (plan.patches.start + patch * plan.patches.row_step)
        for c in range(0, channels, LANES):
            patch_to_points(is_flat, cell + c, line, pitch, points + c, SIDE * step, step)
        doubts, place = doubts_about(is_flat, cell, line, pitch, channels), doubts_in(plan, scratch, patch)
        store(place, doubts + load(place) if adds else doubts)


@routine
def multiply_points(
    plan: Plan,
    scratch: Floats,
    shift: int,
    rows: Ints,
    row_count: int,
    depths: Ints,
    depth: int,
    panels: Floats,
    columns: int,
    accumulate: bool,
) -> None:
    pitch = min(PANEL, plan.columns)
    for point in range(plan.square.points):
        multiply(
            scratch + (plan.patches.start + point * plan.patches.point_step + shift), rows, row_count,
            depths, depth, panels + point * (plan.panel_size // plan.square.points), plan.panel_size, pitch,
            scratch + (plan.products.start + point * plan.products.point_step), plan.products.row_step,
            columns, accumulate, BROADCAST, queue_in(scratch),
        )  # fmt: skip


@inline
def square_at(plan: Plan, patch: int) -> int:
    """Where a patch's outputs start among the tile's."""
    across = plan.target.width.cells // SQUARE
    return (patch // across * across * plan.square.height + patch % across) * SQUARE * plan.columns


@routine
def add_slab(
    plan: ConvolutionPlan,
    scratch: Floats,
    tile: int,
    slab: Ints,
    corners: Ints,
    rows: Ints,
    depths: Ints,
    taps: Ints,
    weights: Floats,
    panels: Floats,
    columns: int,
    mode: int,
) -> None:
    """From the tile's copy to its sums, by way of the points."""
    shared, inputs = plan.shared, slab[INPUTS]
    patches, copy, sums = positions_in(tile, shared.sizes), scratch + shared.copy, scratch + shared.sums
    first = depths[slab[FIRST_TAP] * shared.inputs + slab[FIRST_INPUT]]
    transform_patches(shared, scratch, copy + first, corners, patches, inputs, slab[ADDS])
    # The first tap's depths count up by one.
    multiply_points(shared, scratch, -depths[0], rows, patches, depths, inputs, panels, columns, slab[ADDS])
    if not slab[ENDS]:
        return
    products, step = scratch + shared.products.start, shared.products.point_step
    line, pitch = shared.target.width.cells * shared.columns, shared.columns
    for patch in range(patches):
        points, square = products + patch * shared.products.row_step, sums + square_at(shared, patch)
        for j in range(0, columns, LANES):
            points_to_square(shared.square.is_flat, points + j, SIDE * step, step, square + j, line, pitch)

    count, adds = list_pixels(shared, scratch, tile, corners, patches), 0
    while count:  # back through the slabs of this phase
        plain, inputs, width = scratch + shared.plain, slab[INPUTS], min(PANEL, pitch)
        size = shared.square.taps * inputs * width
        pack_taps(plan, scratch, slab, taps, weights, columns, plain, size)
        for tap in range(slab[TAPS]):
            multiply(
                copy, sources_in(shared, scratch), count,
                depths + ((slab[FIRST_TAP] + tap) * shared.inputs + slab[FIRST_INPUT]), inputs,
                plain + tap * inputs * width, size, width,
                products, pitch, columns, adds + tap, mode, queue_in(scratch),
            )  # fmt: skip
        if not slab[ADDS]:
            break
        slab, adds = slab + -SLAB, 1
    for i in range(count):
        copy_rows(products + i * pitch, 0, sums + targets_in(shared, scratch)[i], 0, 1, pitch, 0)


@routine
def add_tile(
    plan: KernelGradPlan,
    scratch: Floats,
    tile: int,
    y: Maps,
    copy: Floats,
    corners: Ints,
    rows: Ints,
    point_rows: Ints,
    depths: Ints,
    inputs: int,
    columns: int,
    accumulate: bool,
    has_sums: bool,
) -> int:
    """Add a tile's share of the kernel's gradient to the points, or where in doubt, to the plain sums.

    Returns whether those hold anything now.
    """
    shared = plan.shared
    patches, cotangents = positions_in(tile, shared.sizes), scratch + shared.plain
    panels, pitch, is_flat = scratch + shared.panels, min(PANEL, shared.columns), shared.square.is_flat
    step = shared.panel_size // shared.square.points
    gather(shared, scratch, y, shared.target, tile, columns, cotangents, shared.columns, scratch, 0, 0)
    transform_patches(shared, scratch, copy, corners, patches, inputs, False)
    count = list_pixels(shared, scratch, tile, corners, patches)
    line = shared.target.width.cells * shared.columns
    for patch in range(patches):
        square = cotangents + square_at(shared, patch)
        for j in range(0, columns, LANES):
            points = panels + (packed(j, shared.panel_size) + patch * pitch)
            square_to_points(is_flat, square + j, line, shared.columns, points, SIDE * step, step)
        row = scratch + (shared.patches.start + patch * shared.patches.row_step)
        for point in range(shared.square.points if count and is_in_doubt(shared, scratch, patch) else 0):
            clear(row + point * shared.patches.point_step, inputs)
    multiply_points(shared, scratch, 0, point_rows, inputs, depths, patches, panels, columns, accumulate)
    if not count:
        return has_sums
    for i in range(count):
        cell = cotangents + targets_in(shared, scratch)[i]
        for j in range(0, columns, LANES):
            store(panels + (packed(j, shared.panel_size) + i * pitch), load(cell + j))
    multiply(
        copy, rows, plan.taps * inputs, sources_in(shared, scratch), count, panels, shared.panel_size, pitch,
        scratch + shared.sums, shared.columns, columns, has_sums, BROADCAST, queue_in(scratch),
    )  # fmt: skip
    return True


@routine
def kernel_row(plan: Plan, scratch: Floats, row: int, columns: int, has_sums: bool) -> Floats:
    """The gradient of a block's taps for one input."""
    points, step = scratch + (plan.products.start + row * plan.products.row_step), plan.products.point_step
    result, pitch, taps = scratch + plan.plain, plan.columns, plan.square.taps
    for j in range(0, columns, LANES):
        points_to_kernel(plan.square.is_flat, points + j, SIDE * step, step, result + j, 3 * pitch, pitch)
    for i in range(0, taps * pitch if has_sums else 0, LANES):
        store(result + i, load(result + i) + load(scratch + (plan.sums + taps * row * pitch + i)))
    return result
