"""The direct method, which is also the depthwise one: the product itself sums over taps and inputs."""

from jaxcnn.kernels.conv.gather import gather, gather_pairs
from jaxcnn.kernels.conv.gemm import PANEL, SPARSE, multiply, packed
from jaxcnn.kernels.conv.prefetch import queue_in
from jaxcnn.kernels.conv.records import (
    ADDS,
    FIRST_INPUT,
    FIRST_TAP,
    INPUTS,
    TAPS,
    ConvolutionPlan,
    KernelGradPlan,
    Plan,
)
from jaxcnn.kernels.conv.tiles import positions_in
from jaxcnn.kernels.simd.access import load
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, inline, item_size, routine
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import any_lane, first_of, splat


@inline
def floats_in(plan: Plan) -> int:
    """That the inputs of a cell take."""
    return (plan.inputs + plan.pairs) >> plan.pairs


@routine
def mode_for_tile(plan: ConvolutionPlan, scratch: Floats) -> int:
    """Among widened weights, a NaN or an infinity would reach outputs whose window does not hold it."""
    shared, total = plan.shared, splat(0)
    if not plan.is_sparse:
        return shared.mode
    length = shared.copy_size if shared.pitch == floats_in(shared) else floats_in(shared)
    for row in range(0, shared.copy_size, max(length, shared.pitch)):
        for i in range(0, length, LANES):
            value = load(scratch + (shared.copy + row + i), length - i)
            total += value * 0.0 + first_of(value) * 0.0 if shared.pairs else value * 0.0
    return shared.mode + SPARSE * any_lane(~(total == 0.0))


@routine
def add_slab(
    plan: ConvolutionPlan,
    scratch: Floats,
    slab: Ints,
    copy: Floats,
    corners: Ints,
    positions: int,
    depths: Ints,
    panels: Floats,
    columns: int,
    mode: int,
) -> None:
    """From the tile's copy to its sums."""
    shared = plan.shared
    # The sums of a run lie side by side, so a row of them overlaps the spare lanes of the row before.
    pitch = shared.columns if plan.run == 1 else columns * plan.run
    multiply(
        copy, corners, positions,
        depths + (slab[FIRST_TAP] * floats_in(shared) + slab[FIRST_INPUT]), slab[TAPS] * slab[INPUTS],
        panels, shared.panel_size, min(PANEL, shared.columns),
        scratch + shared.sums, pitch, columns * plan.run, slab[ADDS], mode, queue_in(scratch),
    )  # fmt: skip


@routine
def add_tile(
    plan: KernelGradPlan,
    scratch: Floats,
    tile: int,
    y: Maps,
    corners: Ints,
    rows: Ints,
    inputs: int,
    columns: int,
    accumulate: bool,
) -> None:
    """Add a tile's share to the kernel's gradient."""
    shared = plan.shared
    panels, pitch = scratch + shared.panels, min(PANEL, shared.columns)
    for j in range(0, columns, PANEL):
        panel, width, view = panels + packed(j, shared.panel_size), min(PANEL, columns - j), shared.target
        if item_size(y) == 2 and shared.pairs:
            gather_pairs(
                shared, scratch, y + j, view, plan.second_target, tile, width, panel, pitch, scratch, 0
            )
        else:
            gather(shared, scratch, y + j, view, tile, width, panel, pitch, scratch, 0, 0)
    multiply(
        scratch + shared.copy, rows, inputs * plan.taps, corners, positions_in(tile, shared.sizes),
        panels, shared.panel_size, pitch,
        scratch + shared.sums, shared.columns, columns, accumulate, shared.mode, queue_in(scratch),
    )  # fmt: skip
