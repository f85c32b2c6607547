"""Packing weights into the panels that the product reads: by each task for itself, or once and ahead."""

from jaxcnn.kernels.conv.gemm import PANEL, packed
from jaxcnn.kernels.conv.prefetch import expect
from jaxcnn.kernels.conv.records import (
    FIRST_INPUT,
    FIRST_TAP,
    INPUTS,
    SLAB,
    TAPS,
    WINOGRAD,
    ConvolutionPlan,
    Weights,
)
from jaxcnn.kernels.conv.transforms import SIDE, kernel_to_points
from jaxcnn.kernels.rows.epilogue import clear, copy_rows
from jaxcnn.kernels.simd.access import load, prefetch, rounded, store
from jaxcnn.kernels.simd.memory import Floats, Halves, Ints, Words, address_of, at, inline, routine
from jaxcnn.kernels.simd.microkernels import transpose_square
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import pair


@routine
def pack(
    source: Floats,
    layout: Weights,
    rows: int,
    columns: int,
    pairs: bool,
    panels: Floats,
    pitch: int,
    size: int,
    staging: Floats,
) -> None:
    """Copy part of one tap's weights into panels of this `pitch` and `size`, filled up with zeros."""
    input_step, output_step, halves = layout.input_step, layout.output_step, at(address_of(staging), Halves)
    if output_step == 1:
        for c in range(0, rows, 1 + pairs):
            for j in range(0, columns, LANES):
                cell = source + (c * input_step + j)
                prefetch(cell + LANES * input_step)
                value = load(cell, columns - j)
                if pairs:
                    prefetch(cell + (LANES + 1) * input_step)
                    second = load(cell + input_step, columns - j if c + 1 < rows else 0)
                    value = pair(rounded(halves, value), rounded(halves, second))
                store(panels + ((c >> pairs) * pitch + packed(j, size)), value)
        return
    side = LANES << pairs
    for j in range(0, columns, LANES):
        for c in range(0, rows, side):
            square, target = source + (j * output_step + c), panels + ((c >> pairs) * pitch + packed(j, size))
            height, width, step = min(columns - j, LANES), min(rows - c, side), output_step
            for lane in range(LANES):
                prefetch(square + (LANES + lane) * step)
                prefetch(square + ((LANES + lane) * step + side - 1))
            if pairs or height < LANES or width < side:
                for lane in range(LANES):
                    row, count = square + lane * step, width if lane < height else 0
                    if pairs:
                        store(halves + lane * side, load(row, count))
                        store(halves + (lane * side + LANES), load(row + LANES, count - LANES))
                    else:
                        store(staging + lane * side, load(row, count))
                square, step = staging, LANES
            if width == side:
                transpose_square(square, step, target, pitch)
            else:
                transpose_square(staging, LANES, staging, LANES)
                copy_rows(staging, LANES, target, pitch, (width + pairs) >> pairs, LANES, 0)


@inline
def first_weight(plan: ConvolutionPlan, block: int) -> int:
    """Where the weights of a block of columns start."""
    group, column = block // plan.shared.blocks, block % plan.shared.blocks * plan.shared.columns
    return group * plan.weights.group_step + column * plan.weights.output_step


@inline
def columns_in(plan: ConvolutionPlan, block: int) -> int:
    """The output channels of a block."""
    return min(plan.shared.columns, plan.shared.outputs - block % plan.shared.blocks * plan.shared.columns)


@routine
def pack_taps(
    plan: ConvolutionPlan,
    scratch: Floats,
    slab: Ints,
    taps: Ints,
    weights: Floats,
    columns: int,
    panels: Floats,
    size: int,
) -> None:
    """A slab's weights as they are, one tap after another."""
    pairs, pitch = plan.shared.pairs, min(PANEL, plan.shared.columns)
    first = slab[FIRST_INPUT] << pairs
    rows = min(slab[INPUTS] << pairs, plan.weights.inputs - first)
    for tap in range(slab[TAPS]):
        source = weights + (taps[slab[FIRST_TAP] + tap] + first * plan.weights.input_step)
        target = panels + tap * slab[INPUTS] * pitch
        pack(source, plan.weights, rows, columns, pairs, target, pitch, size, scratch + plan.shared.staging)


@routine
def pack_slab(
    plan: ConvolutionPlan,
    scratch: Floats,
    slab: Ints,
    taps: Ints,
    weights: Floats,
    columns: int,
    panels: Floats,
) -> None:
    """A slab's weights as its method needs them."""
    shared = plan.shared
    if shared.method != WINOGRAD:
        pack_taps(plan, scratch, slab, taps, weights, columns, panels, shared.panel_size)
        return
    pitch, plain, square = min(PANEL, shared.columns), scratch + shared.plain, shared.square
    tap, step = slab[INPUTS] * pitch, shared.panel_size // square.points
    pack_taps(plan, scratch, slab, taps, weights, columns, plain, square.taps * tap)
    for c in range(slab[INPUTS]):
        for j in range(0, columns, LANES):
            cell = plain + (packed(j, square.taps * tap) + c * pitch)
            points = panels + (packed(j, shared.panel_size) + c * pitch)
            kernel_to_points(square.is_flat, cell, 3 * tap, tap, points, SIDE * step, step)


@routine
def expect_slab(
    queue: Words, plan: ConvolutionPlan, slab: Ints, taps: Ints, weights: Floats, columns: int
) -> None:
    layout, pairs = plan.weights, plan.shared.pairs
    first = weights + (taps[slab[FIRST_TAP]] + (slab[FIRST_INPUT] << pairs) * layout.input_step)
    if layout.output_step == 1:
        expect(queue, 0, first, layout.input_step, columns, slab[INPUTS] << pairs)
    else:
        expect(queue, 0, first, layout.output_step, slab[INPUTS] << pairs, columns)


def pack_ahead(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: ConvolutionPlan,
    taps: Ints,
    slabs: Ints,
    weights: Floats,
    panels: Floats,
) -> None:
    """The panels of one block of columns."""
    weights, columns = weights + first_weight(plan, task), columns_in(plan, task) * plan.run
    panels = panels + task * plan.slabs * plan.slab_step
    clear(panels, plan.slabs * plan.slab_step)
    for index in range(plan.slabs):
        pack_slab(
            plan, scratch, slabs + index * SLAB, taps, weights, columns, panels + index * plan.slab_step
        )
