"""Choosing a method, and how to cut its work into tasks."""

import functools
import itertools
import math
from collections.abc import Iterator

from jaxcnn.cores import CORES
from jaxcnn.kernels.conv import costs
from jaxcnn.kernels.conv.gemm import PANEL
from jaxcnn.kernels.conv.records import COL2IM, DEPTHWISE, DIRECT, WINOGRAD
from jaxcnn.kernels.conv.tiles import Tiles
from jaxcnn.kernels.conv.work import INPUT, KERNEL, Problem, Work
from jaxcnn.kernels.simd.target import LANES, MULTIPLIES_PAIRS
from jaxcnn.kernels.sizes import CACHE, FAR, ceil_div, even_piece, round_up


def cheapest(problem: Problem, may_split: bool = False) -> Work:
    """The best method. If the work `may_split` into two calls, col2im is one of them."""
    return min(_candidates(problem, may_split), key=costs.of_method)


def _candidates(problem: Problem, may_split: bool) -> Iterator[Work]:
    window, groups, axes = problem.window, problem.groups, problem.axes
    if groups > 1 == problem.inputs == problem.outputs:
        yield Work(problem, DEPTHWISE)
        return
    outputs, width, is_kernel = Work(problem).outputs, axes[3], problem.solve_for == KERNEL
    merged = max(count for count in range(1, max(LANES // outputs, 1) + 1) if groups % count == 0)
    if is_kernel:
        has_pairs = problem.batch > 1 or all(axis.is_pointwise for axis in axes)
    else:
        has_pairs = Work(problem, merged=merged).inputs > 1
    pairs = problem.narrow and MULTIPLIES_PAIRS and has_pairs
    yield Work(problem, DIRECT, merged, 1, pairs)
    fits = len(axes[2].offsets) != 2 and len(width.offsets) > 2
    if fits and {*window.stride[-2:], *window.dilation[-2:]} == {1}:
        yield Work(problem, WINOGRAD, merged)  # in float32: with bfloat16 products it is too inexact
    if groups > 1 or outputs > min(LANES, 8):
        return
    is_dense = window.dilation[-1:] <= (1,)
    for run in range(max(width.period, 2), 2 * LANES // outputs + 1, width.period):
        if not is_kernel or (is_dense and width.target % run == 0):
            yield Work(problem, DIRECT, 1, run, pairs and not (is_kernel and axes[0].source == 1))
    if may_split and problem.solve_for == INPUT and is_dense and len(width.offsets) > 1:
        columns = problem.batch * math.prod(window.input) * len(width.offsets) * outputs
        if columns < FAR * width.period:  # or they would leave the cache
            yield Work(problem, COL2IM, pairs=pairs)


def _positions(work: Work, cells: int, floats: int, columns: int, share: int) -> int:
    """How many positions of a direct product fit in `1 / share` of the cache, with their sums."""
    if work.method == DEPTHWISE:  # no weights compete, and a small tile would be mostly rim
        return min(max(CACHE // ((cells + 1) * columns), 192) // share, 1024)
    room = CACHE * LANES // 16  # CPUs with narrower vectors have smaller caches
    return min(max(max(room // (cells * floats + columns), 3 * PANEL) // share, 48), 1024)


def tiling(work: Work, sums_tiles: bool) -> tuple[Tiles, int]:
    """For a convolution, the tiles and the columns of a block.

    Where totals are summed tile by tile, the tiles must not depend on the cores, or the bits would.
    """
    outputs, is_winograd = work.outputs * work.run, work.method == WINOGRAD
    widest = min(128 if work.has_many_points else 256, max(8 * CACHE // costs.depth_of(work), PANEL))
    limits = itertools.product((widest, 128, 64, 32), (PANEL, LANES))
    pieces = {even_piece(outputs, min(limit, widest), multiple) for limit, multiple in limits}
    widths = sorted({min(piece, round_up(outputs, LANES)) for piece in pieces})
    if is_winograd:
        most = max(2 * CACHE // (work.square.points * (work.inputs + widths[-1])), costs.FEWEST_PATCHES)
    else:
        most = _positions(work, work.cells, work.floats, widths[-1], share=1)
    most = min(most, math.prod(work.grid))
    cuts = [Tiles.of(work.grid, ceil_div(most, parts)) for parts in (1, 2, 4, 8, 16)]
    if sums_tiles:
        cuts = [min(itertools.product(cuts, widths), key=functools.partial(costs.of_tiling, work, 4))[0]]
    return min(itertools.product(cuts, widths), key=functools.partial(costs.of_tiling, work, CORES))


def kernel_grad_tiling(work: Work) -> tuple[Tiles, int, int]:
    """For the kernel's gradient, the tiles and the rows and columns of a block, whatever the cores."""
    inputs, outputs, is_winograd = work.inputs, work.outputs * work.run, work.method == WINOGRAD
    columns = even_piece(outputs, 128 if work.has_many_points else 256, PANEL if outputs > PANEL else LANES)
    if is_winograd:
        rows = even_piece(inputs, 64 if work.has_many_points else 256, LANES)
        positions = max(CACHE // (work.square.points * (rows + columns)), 64)
    else:
        most = min(max(CACHE // (work.taps * columns), 16), 256)
        rows = inputs if inputs <= 32 else even_piece(inputs, most, 8)
        positions = _positions(work, math.prod(axis.stride for axis in work.axes), rows, columns, share=2)
    return Tiles.of(work.grid, positions), rows, columns
