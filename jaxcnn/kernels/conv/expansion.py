"""A 1×1 convolution on the way into a depthwise one, so that the wide array between them is never stored."""

from jaxcnn.kernels.conv.gemm import SPARE_ROWS, multiply
from jaxcnn.kernels.conv.pack import pack
from jaxcnn.kernels.conv.prefetch import queue_in
from jaxcnn.kernels.conv.records import Expansion, Plan
from jaxcnn.kernels.rows.epilogue import clear, copy_rows
from jaxcnn.kernels.simd.memory import Floats, Maps, as_ints, like, routine
from jaxcnn.kernels.simd.microkernels import BROADCAST, PAIRS

SHORTEST_LINE = 12  # pixels; the product takes a line at a time, and a shorter one would waste its strips


@routine
def pack_expansion(shared: Plan, scratch: Floats, weights: Floats, columns: int) -> None:
    plan, rows = shared.expansion, shared.source.width.run + SPARE_ROWS
    pack(
        weights, plan.weights, plan.weights.inputs, columns, plan.pairs,
        scratch + plan.panels, plan.panel_pitch, plan.pitch * plan.panel_pitch, scratch,
    )  # fmt: skip
    clear(scratch + plan.line, rows * plan.pitch)
    for i in range(plan.pitch):
        as_ints(scratch + plan.depths)[i] = i
    for i in range(rows):
        as_ints(scratch + plan.rows)[i] = i * plan.pitch


@routine
def expand_rows(
    plan: Expansion,
    scratch: Floats,
    source: Maps,
    source_pitch: int,
    target: Floats,
    target_pitch: int,
    count: int,
    columns: int,
) -> None:
    """It may write `SPARE_ROWS` past the last."""
    line = scratch + plan.line
    if plan.pairs:
        copy_rows(source, source_pitch, like(source, line), 2 * plan.pitch, count, plan.weights.inputs, 0)
    else:
        copy_rows(source, source_pitch, line, plan.pitch, count, plan.weights.inputs, 0)
    multiply(
        line, as_ints(scratch + plan.rows), count, as_ints(scratch + plan.depths), plan.pitch,
        scratch + plan.panels, plan.pitch * plan.panel_pitch, plan.panel_pitch,
        target, target_pitch, columns, 0, PAIRS if plan.pairs else BROADCAST, queue_in(scratch),
    )  # fmt: skip
