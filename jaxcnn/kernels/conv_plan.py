"""Convolution, and its gradient by the input, which is a convolution too: the plan for `convolve`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcnn.kernels import lookahead, stamps, winograd
from jaxcnn.kernels.boxes import Reach
from jaxcnn.kernels.bridge import ABSENT, launch
from jaxcnn.kernels.convolve import INPUTS, TAPS, Plan, convolve
from jaxcnn.kernels.epilogue import MOMENTS, SUMS, Epilogue, Steps, unpack
from jaxcnn.kernels.expand import SHORTEST_LINE, Expansion
from jaxcnn.kernels.gemm import DEPTH_BLOCK, PANEL, SPARE_ROWS, Weights, table
from jaxcnn.kernels.host import LANES, Scratch, ceil_div, even_piece, is_far, round_up, spread
from jaxcnn.kernels.normalise import activation_grad
from jaxcnn.kernels.reduce import join_moments, sum_rows
from jaxcnn.kernels.taps import Taps, backward_taps, forward_taps, reaches, simplified, tap_cells
from jaxcnn.kernels.tiling import Work
from jaxcnn.kernels.widen import best_run, block_diagonal, groups_to_merge, widen
from jaxcnn.kernels.winograd import POINTS
from jaxcnn.window import Shape, Window


def conv(
    x: Array,
    weights: Array,
    window: Window,
    groups: int,
    *,
    transposed: bool = False,
    expansion: Array | None = None,
    before: Epilogue | None = None,
    after: Epilogue | None = None,
    measure: bool = False,
) -> list[Array]:
    """The convolution or its transpose, with an epilogue on either side; and if asked, the result's moments.

    Before all that, a depthwise one may have an `expansion`: the kernel of a 1×1 convolution.
    """
    if expansion is not None and x.shape[-2] < SHORTEST_LINE:
        (x,) = conv(x, expansion, Window.over(window.input, 1, 1, 0, 1), 1, after=before)
        expansion = before = None
    (first, first_vectors, _), (last, vectors, residual) = unpack(before), unpack(after)
    operands = [x, expansion, first_vectors, weights, vectors, residual]
    y, totals, _ = _run(operands, window, groups, transposed, first, last._replace(measure=measure))
    return [y, *join_moments(totals)] if measure else [y]


def conv_input_grad(
    y: Array, weights: Array, window: Window, groups: int, before: tuple[Array, Epilogue] | None = None
) -> list[Array]:
    """The cotangent of a convolution's input, from that of its output.

    If that input was the epilogue of an array, `before`, the results are those of `activation_grad`.
    The last result is a zero, by which other work can be made to wait for this.
    """
    is_plain = groups == 1 and not winograd.pays(window, y.shape[-1], weights.shape[-2], len(y))
    if is_plain and stamps.pays(window, weights.shape, len(y)):
        narrow, reshaped = stamps.stamping(window, weights)
        parts, zero = conv_input_grad(y, reshaped, narrow, 1)
        plain = stamps.add_stamps(parts, window)
        return [*activation_grad(before[0], plain, before[1]), zero] if before else [plain, zero]
    x, epilogue = before or (ABSENT, None)
    steps, vectors, _ = unpack(epilogue)
    after = steps._replace(undo=before is not None)
    inner, totals, zero = _run([y, None, ABSENT, weights, vectors, x], window, groups, True, Steps(), after)
    return [inner, sum_rows(totals), zero] if before else [inner, zero]


def _geometry(
    batch: int, weights: Array, window: Window, groups: int, transposed: bool
) -> tuple[list[Taps], Weights, Shape]:
    """The axes, how to read the weights, and the result's shape."""
    taps, (narrow, wide) = math.prod(window.size), weights.shape[-2:]
    if not transposed:
        layout = Weights(taps, narrow, wide, 1, wide // groups)
        return forward_taps(window, batch), layout, (batch, *window.output, wide)
    depthwise = wide == groups and narrow == 1
    layout = Weights(taps, wide // groups, 1, 1 if depthwise else wide, wide // groups)
    return backward_taps(window, batch), layout, (batch, *window.input, narrow * groups)


def _slabs(
    axes: Sequence[Taps], cells: np.ndarray, inputs: int, use_winograd: bool
) -> tuple[np.ndarray, ...]:
    """The order in which to take the taps, which read these cells, and the table of slabs."""
    periods = [axis.period for axis in axes]
    phases = np.ravel_multi_index(
        np.meshgrid(*(axis.phases for axis in axes), indexing="ij"), periods
    ).ravel()
    counts = np.bincount(phases, minlength=math.prod(periods))
    piece, slabs = even_piece(inputs, 64 if use_winograd else DEPTH_BLOCK, LANES), []
    for end, count, shift in zip(np.cumsum(counts), counts, np.ndindex(*periods[1:]), strict=True):
        most = 9 if use_winograd else even_piece(max(count, 1), DEPTH_BLOCK // inputs)
        starts = itertools.product(range(end - count, end, most), range(0, inputs, piece))
        parts = [(tap, min(most, end - tap), c, min(piece, inputs - c)) for tap, c in starts]
        parts = parts or [(0, 0, 0, 0)]  # a phase that no tap reaches is zero
        slabs += [(*part, i > 0, i == len(parts) - 1, *shift) for i, part in enumerate(parts)]
    return np.lexsort((cells, phases)), np.array(slabs)


def _run(
    operands: list[Any], window: Window, groups: int, transposed: bool, before: Steps, after: Steps
) -> Sequence[Array]:
    x, expansion, first_vectors, weights, *others = operands
    expanded = 0 if expansion is None else x.shape[-1]
    merged = groups_to_merge(groups, weights.shape[-2], weights.shape[-1] // groups, transposed)
    weights, groups = block_diagonal(weights, groups, merged), groups // merged
    axes, layout, shape = _geometry(len(x), weights, window, groups, transposed)
    axes, inputs, channels = simplified(axes), layout.inputs, shape[-1]
    depthwise = 1 < groups == channels and inputs == 1
    groups = 1 if depthwise else groups
    outputs, totals = channels // groups, after.measure * MOMENTS + after.undo * SUMS
    use_winograd = not depthwise and winograd.pays(window, inputs, outputs, len(x))
    run = best_run(axes[3], channels) if groups == 1 and not (depthwise or use_winograd) else 1
    if run > 1:
        axes[3], weights = widen(axes[3], run, weights, transposed)
        layout = Weights(len(weights), inputs, run * channels, 1, 0)
    source_reach, target_reach = reaches(axes, use_winograd)
    if run > 1:
        target_reach[3] = Reach(axes[3].target, run, range(run))

    grid = tuple(ceil_div(reach.size, reach.stride) for reach in target_reach)
    depth = inputs * (layout.taps // 9 * POINTS if use_winograd else layout.taps)
    work = Work(grid, source_reach, groups, inputs, outputs * run, depth, depthwise, use_winograd, expanded)
    boxes, columns = work.tiling(sums_boxes=totals > 0)
    source, target = boxes.view(source_reach, x.shape[-1]), boxes.view(target_reach, channels)
    cells, blocks = tap_cells(axes, source), ceil_div(outputs, columns)
    order, slabs = _slabs(axes, cells, inputs, use_winograd)

    scratch, tiles = Scratch(lookahead.SIZE), math.prod(boxes.shape) * use_winograd
    pitch = spread(columns if depthwise else round_up(inputs, LANES) if use_winograd else inputs)
    panel_pitch, slab_inputs = min(PANEL, columns), slabs[:, INPUTS].max()
    plain_size = (slabs[:, TAPS] * slabs[:, INPUTS]).max() * panel_pitch
    panel_size = POINTS * spread(slab_inputs * panel_pitch) if use_winograd else plain_size
    slab_size = ceil_div(columns, PANEL) * panel_size
    slab_step = slab_size if boxes.total > 1 else 0
    rereads = after.affine and after.measure
    plan = Plan(
        source, target, boxes.last(), boxes.total, layout, outputs, columns, blocks, run, len(slabs),
        depthwise, use_winograd, Expansion.of(expanded, channels, columns, source.width.cells, scratch),
        before,
        after=after._replace(channels=channels, bypass=is_far(shape, outputs) and not rereads),
        totals=totals * channels,
        panels=scratch.take(slab_size + (len(slabs) - 1) * slab_step),
        slab_step=slab_step,
        panel_size=panel_size,
        plain=scratch.take(use_winograd * ceil_div(columns, PANEL) * plain_size),
        copy=scratch.take((math.prod(source.cells) + SPARE_ROWS) * pitch + LANES),
        pitch=pitch,
        sums=scratch.take((math.prod(target.cells) // run + SPARE_ROWS) * columns),
        patches=winograd.place(scratch, tiles, slab_inputs),
        products=winograd.place(scratch, tiles, columns),
    )  # fmt: skip
    tables = (
        boxes.corners(source) * pitch,
        np.arange(tiles) * plan.patches.tile_step,
        np.arange(inputs) + cells[order, None] * pitch,
        order * (weights.size // layout.taps),
        slabs,
    )
    operands = [*map(table, tables), x, expansion if expanded else ABSENT, first_vectors, weights, *others]
    shapes = [shape, (boxes.total, totals, channels), ()]
    with jax.named_scope("depthwise" if depthwise else "Winograd" if use_winograd else "direct"):
        return launch(
            convolve, plan, operands, shapes, tasks=boxes.total * groups * blocks, scratch=scratch.size
        )
