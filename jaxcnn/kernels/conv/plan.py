"""The planner: it lays out the tasks of a convolution or of either gradient, and their scratch memory."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.kernels.conv import blocks, choose, prefetch
from jaxcnn.kernels.conv.gemm import DEPTH_BLOCK, PANEL, SPARE_ROWS, table
from jaxcnn.kernels.conv.records import (
    DEPTHWISE,
    DIRECT,
    INPUTS,
    TAPS,
    WINOGRAD,
    ConvolutionPlan,
    Expansion,
    KernelGradPlan,
    Plan,
    Points,
    Weights,
)
from jaxcnn.kernels.conv.tiles import Tiles, View
from jaxcnn.kernels.conv.transforms import SQUARE
from jaxcnn.kernels.conv.work import INPUT, Work
from jaxcnn.kernels.rows.epilogue import MOMENTS, SUMS, Steps
from jaxcnn.kernels.simd.microkernels import BROADCAST, LANEWISE, PAIRS
from jaxcnn.kernels.simd.target import LANES, MULTIPLIES_PAIRS
from jaxcnn.kernels.sizes import FAR, Scratch, ceil_div, even_piece, is_far, round_up, spread

MOST_TASKS = 64  # of a kernel's gradient, if more would only split its sum


class Planned(NamedTuple):
    plan: Any
    tables: list[np.ndarray]
    tasks: int
    scratch: int


def _points(work: Work, scratch: Scratch, rows: int, channels: int) -> Points:
    row_step = round_up(channels, LANES)
    point_step = spread((rows + SPARE_ROWS) * row_step)
    return Points(scratch.take(work.square.points * point_step), point_step, row_step)


def _shared(
    work: Work,
    tiles: Tiles,
    scratch: Scratch,
    *,
    channels: tuple[int, int],
    columns: int,
    floats: int,
    **places: Any,
) -> Plan:
    """For tasks that read this many `floats` of each cell, between arrays of these `channels`."""
    source, target = map(tiles.view, work.reaches, channels, strict=True)
    pitch = spread(columns if work.method == DEPTHWISE else floats)
    copy_size, patches = math.prod(source.cells) * pitch, math.prod(tiles.shape) * (work.method == WINOGRAD)
    return Plan(
        source, target, tiles.last(), tiles.total, work.method,
        mode=LANEWISE if work.method == DEPTHWISE else PAIRS if work.pairs else BROADCAST,
        pairs=work.pairs,
        inputs=work.inputs,
        outputs=work.outputs,
        columns=columns,
        blocks=ceil_div(work.outputs * work.run, columns),
        pitch=pitch,
        copy=scratch.take(copy_size + SPARE_ROWS * pitch + LANES),
        copy_size=copy_size,
        doubts=scratch.take(LANES * patches + 2 * (SQUARE * work.square.height * patches + SPARE_ROWS)),
        square=work.square,
        **places,
    )  # fmt: skip


def _slabs(work: Work) -> tuple[np.ndarray, np.ndarray]:
    """The phase of each tap, and the table of slabs."""
    periods, is_winograd = [axis.period for axis in work.axes], work.method == WINOGRAD
    grids = np.meshgrid(*(axis.phases for axis in work.axes), indexing="ij")
    phases, floats = np.ravel_multi_index(grids, periods).ravel(), work.floats
    counts = np.bincount(phases, minlength=math.prod(periods))
    piece, slabs = even_piece(floats, 64 if work.has_many_points else DEPTH_BLOCK, LANES), []
    for end, count, shift in zip(np.cumsum(counts), counts, np.ndindex(*periods[1:]), strict=True):
        most = work.square.taps if is_winograd else even_piece(int(count) or 1, DEPTH_BLOCK // floats)
        starts = itertools.product(range(end - count, end, most), range(0, floats, piece))
        parts = [(tap, min(most, end - tap), c, min(piece, floats - c)) for tap, c in starts]
        parts = parts or [(0, 0, 0, 0)]  # a phase that no tap reaches is zero
        slabs += [(*part, i > 0, i == len(parts) - 1, *shift) for i, part in enumerate(parts)]
    return phases, np.array(slabs)


def _blocks(work: Work) -> np.ndarray:
    """For each tap, which of Winograd's blocks it lies in."""
    if work.method != WINOGRAD:
        return np.zeros(work.taps, int)
    return blocks.numbers([len(axis.offsets) for axis in work.axes])


def _layout(work: Work) -> Weights:
    """How to read the weights, once they are widened or merged."""
    if work.problem.solve_for == INPUT and work.run == 1 and work.method != DEPTHWISE:
        return Weights(work.taps, work.inputs, 1, work.inputs * work.groups, work.inputs)
    return Weights(work.taps, work.inputs, work.outputs * work.groups * work.run, 1, work.outputs)


def _expansion(work: Work, plan: Plan, scratch: Scratch) -> Expansion:
    inputs, pairs = work.problem.expanded, work.problem.narrow and MULTIPLIES_PAIRS
    floats, pitch, cells = ceil_div(inputs, 1 + pairs), min(PANEL, plan.columns), plan.source.width.run
    return Expansion(
        Weights(1, inputs, work.outputs, 1, 0), pairs,
        line=scratch.take((cells + SPARE_ROWS) * floats + LANES),
        pitch=floats,
        panels=scratch.take(ceil_div(plan.columns, PANEL) * floats * pitch),
        panel_pitch=pitch,
        depths=scratch.take(floats),
        rows=scratch.take(cells + SPARE_ROWS),
    )  # fmt: skip


def _is_one_line(target: View) -> bool:
    """Whether the cells of each tile follow each other in the array, and only the last can be missing."""
    axes = target[:4]
    cut = max((i for i, axis in enumerate(axes) if axis.cells != axis.size), default=0)
    return all(axis.step == 1 for axis in axes) and math.prod(target.cells[:cut]) == 1


def _is_matrix(work: Work, before: Steps) -> bool:
    """Whether the source is already the left operand that the product needs, and likely in a cache."""
    is_near = math.prod(work.grid) * work.inputs * work.groups < FAR  # from memory, a copy streams better
    is_plain = work.method == DIRECT and not (work.is_sparse or before.affine)
    is_typed = work.pairs == work.problem.narrow and not (work.pairs and work.inputs % 2)
    return is_near and is_plain and is_typed and all(axis.is_pointwise for axis in work.axes)


def convolution(work: Work, before: Steps, after: Steps) -> Planned:
    """A convolution, or its gradient by the input, which is a convolution too."""
    problem, is_winograd, scratch = work.problem, work.method == WINOGRAD, Scratch(prefetch.SIZE)
    channels, totals = work.outputs * work.groups, after.measure * MOMENTS + after.undo * SUMS
    (tiles, columns), (phases, slabs) = choose.tiling(work, sums_tiles=totals > 0), _slabs(work)
    patches, panel_count = math.prod(tiles.shape) * is_winograd, ceil_div(columns, PANEL)
    panel_pitch, slab_inputs = min(PANEL, columns), slabs[:, INPUTS].max()
    plain_size = (slabs[:, TAPS] * slabs[:, INPUTS]).max() * panel_pitch
    panel_size = work.square.points * spread(slab_inputs * panel_pitch) if is_winograd else plain_size
    slab_size = panel_count * panel_size
    slab_step = slab_size if tiles.total > 1 or problem.is_packed else 0
    pixels = SQUARE * work.square.height * patches or math.prod(tiles.shape)
    read = problem.expanded or (channels if work.method == DEPTHWISE else work.inputs * work.groups)
    shared = _shared(
        work, tiles, scratch,
        channels=(read, channels),
        columns=columns,
        floats=round_up(work.floats, LANES) if is_winograd else work.floats,
        staging=scratch.take(LANES * LANES),
        sums=scratch.take((pixels + SPARE_ROWS) * columns),
        panels=scratch.take(0 if problem.is_packed else slab_size + (len(slabs) - 1) * slab_step),
        panel_size=panel_size,
        patches=_points(work, scratch, patches, slab_inputs) if is_winograd else Points(),
        products=_points(work, scratch, patches, columns) if is_winograd else Points(),
        plain=scratch.take(is_winograd * panel_count * plain_size),
        before=before,
    )  # fmt: skip
    if problem.expanded:
        shared = shared._replace(expansion=_expansion(work, shared, scratch))
    corners = tiles.corners(shared.source)
    if is_in_place := _is_matrix(work, before):
        shared = shared._replace(pitch=work.floats * work.groups)
        corners = np.concatenate([table(corners), corners[: shared.sizes.short]])
    shape, rereads = (*(axis.target for axis in work.axes), channels), after.affine and after.measure
    bypass = is_far(shape, work.outputs) and not (rereads or problem.narrow)
    layout, cells = _layout(work), shared.source.tap_cells(work.axes)
    plan = ConvolutionPlan(
        shared, layout, work.run, work.is_sparse, problem.is_packed, is_in_place, len(slabs), slab_step,
        _is_one_line(shared.target), after._replace(channels=channels, bypass=bypass), totals * channels,
    )  # fmt: skip
    order = np.lexsort((cells, _blocks(work), phases))
    tables = (
        corners * shared.pitch,
        np.arange(patches) * shared.patches.row_step,
        np.arange(work.floats) + cells[order, None] * shared.pitch,
        order * (work.inputs * channels * work.run),
        slabs,
    )
    return Planned(plan, list(map(table, tables)), tiles.total * work.groups * shared.blocks, scratch.size)


def kernel_grad(work: Work, before: Steps) -> Planned:
    """It is a convolution's product with the two tables swapped: taps are rows, and positions are summed.

    How that sum is split depends on shapes alone, so the bits do not depend on the number of cores.
    """
    is_winograd, scratch = work.method == WINOGRAD, Scratch(prefetch.SIZE)
    (tiles, rows, columns), outputs = choose.kernel_grad_tiling(work), work.outputs * work.run
    planes, taps = (work.taps // work.square.taps, work.square.taps) if is_winograd else (1, work.taps)
    positions, row_blocks = math.prod(tiles.shape), ceil_div(work.inputs, rows)
    panel_size = (work.square.points if is_winograd else 1) * spread(positions * min(PANEL, columns))
    shared = _shared(
        work, tiles, scratch,
        channels=(work.problem.inputs * work.problem.groups, outputs * work.groups),
        columns=columns,
        floats=rows,
        staging=0,
        sums=scratch.take((rows * taps + SPARE_ROWS) * columns),
        panels=scratch.take(ceil_div(columns, PANEL) * panel_size + LANES),
        panel_size=panel_size,
        patches=_points(work, scratch, positions, rows) if is_winograd else Points(),
        products=_points(work, scratch, rows, columns) if is_winograd else Points(),
        plain=scratch.take(is_winograd * positions * SQUARE * work.square.height * columns),
        before=before,
    )  # fmt: skip
    staging = scratch.take(work.pairs * (max(shared.copy_size, panel_size) + 4 * LANES))
    shared = shared._replace(outputs=outputs, staging=staging)
    pieces = work.groups * planes * row_blocks * shared.blocks
    # A part is worth a copy of the result only if it sums many positions.
    worthwhile = math.prod(work.grid) // (512 // work.square.height if is_winograd else 512)
    parts = 2 ** int(math.log2(max(min(MOST_TASKS // pieces, worthwhile, tiles.total), 1)))
    cells = shared.source.tap_cells(work.axes)[np.argsort(_blocks(work), stable=True)] * shared.pitch
    plan = KernelGradPlan(
        shared, _second_half(work, shared.source), _second_half(work, shared.target),
        parts, planes, taps, rows, row_blocks,
    )  # fmt: skip
    tables = (
        tiles.corners(shared.source) * shared.pitch,
        np.arange(rows)[:, None] + cells[:taps],
        np.arange(rows * is_winograd),
        np.arange(positions * is_winograd) * shared.patches.row_step,
        cells[::taps],
    )
    return Planned(plan, list(map(table, tables)), parts * pieces, scratch.size)


def _second_half(work: Work, view: View) -> View:
    if (i := work.halved_axis) is None:
        return view
    name = View._fields[i]
    return view._replace(**{name: getattr(view, name)._replace(origin=work.grid[i])})
