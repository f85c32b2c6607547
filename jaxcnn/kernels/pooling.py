"""Max pooling and its gradient.

Both build their result a line at a time in scratch memory. They follow links, made here, between a line of
the input and the lines of windows that hold it; and for each tap along the width, the range of windows that
have it. Padding is just an absent link.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels import tap_dtype
from jaxcnn.kernels.conv.geometry import forward_taps, three_axes
from jaxcnn.kernels.norms.batch_norm import MomentsGrad, through_moments
from jaxcnn.kernels.rows.epilogue import Epilogue, Steps, apply_rows, clear, copy_rows, unpack
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.access import load, prefetch, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, as_ints, inline
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector, splat, where
from jaxcnn.kernels.sizes import CACHE, ceil_div, is_far, round_up
from jaxcnn.window import Shape, Window


class Plan(NamedTuple):
    depth: int  # of the result
    height: int
    width: int
    channels: int
    pitch: int  # of pixels in scratch memory
    lines: int
    share: int  # lines per task
    image: int  # floats in one image of the array that the links lead to
    next_line: int  # and from one of its lines to the one that takes its part for the result's next line
    taps: int
    window: int  # along the width
    stride: int
    has_moments: bool
    steps: Steps


@inline
def link_line(plan: Plan, line: int, starts: Ints, offsets: Ints, taps: Ints, found: Ints) -> int:
    """List the (offset, tap) of each line that this line is linked to, and return the list's length."""
    image, d, h = line // (plan.depth * plan.height), line // plan.height % plan.depth, line % plan.height
    length = 0
    for i in range(starts[d], starts[d + 1]):
        for j in range(starts[plan.depth + h], starts[plan.depth + h + 1]):
            found[length], found[length + 1] = image * plan.image + offsets[i] + offsets[j], taps[i] + taps[j]
            length += 2
    return length


@inline
def list_window(plan: Plan, w: int, links: int, found: Ints, sweeps: Ints, cells: Ints, taps: Floats) -> int:
    """List the cells of the `w`th window of a line, as if it were the first, and their taps."""
    length = 0
    for i in range(0, links, 2):
        for j in range(plan.window):
            if sweeps[3 * j] <= w < sweeps[3 * j + 1]:
                cells[length], taps[length] = found[i] + sweeps[3 * j + 2] * plan.channels, found[i + 1] + j
                length += 1
    return length


@inline
def pick(
    source: Maps,
    count: int,
    sign: Vector,
    cells: Ints,
    taps: Floats,
    length: int,
    ahead: int,
    best: Floats,
    best_tap: Floats,
) -> None:
    """The first cell that is largest times `sign`, or the first NaN."""
    value, tap = splat(-math.inf), splat(-1)
    if length:
        value, tap = load(source + cells[0], count), splat(taps[0])
        prefetch(source + (cells[length - 1] + ahead))
        prefetch(source + (cells[length // 2] + ahead))
    key = value * sign
    for i in range(1, length):
        other = load(source + cells[i], count)
        wins = ~(other * sign <= key) & (value == value)
        value, key, tap = (
            where(wins, other, value),
            where(wins, other * sign, key),
            where(wins, splat(taps[i]), tap),
        )
    store(best, value)
    store(best_tap, tap)


def pick_maxima(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    x: Maps,
    vectors: Floats,
    starts: Ints,
    offsets: Ints,
    taps: Ints,
    sweeps: Ints,
    winners: Maps,
    winning_taps: Maps,
    y: Maps,
) -> None:
    channels, pitch, width, step = plan.channels, plan.pitch, plan.width, plan.stride * plan.channels
    signs, best, best_taps = scratch, scratch + pitch, scratch + (width + 1) * pitch
    numbers = best_taps + width * pitch
    cells = as_ints(numbers + plan.taps)
    found, length = cells + plan.taps, 0
    for c in range(0, channels, LANES):
        gain = load(vectors + (channels + c), channels - c) if plan.steps.affine else splat(1)
        store(signs + c, where(gain > 0.0, 1.0, where(gain < 0.0, -1.0, 0.0)))
    for line in range(task * plan.share, min((task + 1) * plan.share, plan.lines)):
        links = link_line(plan, line, starts, offsets, taps, found)
        for w in range(width):
            if not sweeps[0] < w < sweeps[3 * plan.window - 2]:  # between those, no window meets the padding
                length = list_window(plan, w, links, found, sweeps, cells, numbers)
            for c in range(0, channels, LANES):
                source, sign, cell = x + (w * step + c), load(signs + c), w * pitch + c
                if channels - c < LANES:
                    pick(
                        source,
                        channels - c,
                        sign,
                        cells,
                        numbers,
                        length,
                        plan.next_line,
                        best + cell,
                        best_taps + cell,
                    )
                else:
                    pick(
                        source,
                        LANES,
                        sign,
                        cells,
                        numbers,
                        length,
                        plan.next_line,
                        best + cell,
                        best_taps + cell,
                    )
        here = line * width * channels
        copy_rows(best, pitch, winners + here, channels, width, channels, plan.steps.bypass)
        copy_rows(best_taps, pitch, winning_taps + here, channels, width, channels, plan.steps.bypass)
        if plan.steps.affine:
            apply_rows(best, pitch, y + here, channels, width, channels, plan.steps, vectors, y)


def route_to_maxima(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    x: Maps,
    cotangent: Maps,
    winning_taps: Maps,
    vectors: Floats,
    starts: Ints,
    offsets: Ints,
    taps: Ints,
    sweeps: Ints,
    result: Maps,
) -> None:
    channels, pitch, width, step = plan.channels, plan.pitch, plan.width, plan.stride * plan.pitch
    found, has_moments = as_ints(scratch + width * pitch), plan.has_moments
    for line in range(task * plan.share, min((task + 1) * plan.share, plan.lines)):
        here = line * width * channels
        clear(scratch, 0 if has_moments else width * pitch)
        for w in range(width * has_moments):
            for c in range(0, channels, LANES):
                value = through_moments(x + (here + w * channels + c), vectors + c, channels, channels - c)
                store(scratch + (w * pitch + c), value)
        for i in range(0, link_line(plan, line, starts, offsets, taps, found), 2):
            for j in range(plan.window):
                first, end, tap = sweeps[3 * j], sweeps[3 * j + 1], splat(found[i + 1] + j)
                for c in range(0, channels, LANES):
                    target, count = scratch + (sweeps[3 * j + 2] * pitch + c), channels - c
                    gain, source = load(vectors + c, count), found[i] + c
                    for w in range(first, end):
                        cell = source + w * channels
                        share = where(
                            load(winning_taps + cell, count) == tap, load(cotangent + cell, count), 0.0
                        )
                        store(target + w * step, load(target + w * step) + share * gain)
        copy_rows(scratch, pitch, result + here, channels, width, channels, plan.steps.bypass)


def max_pool(x: Array, window: Window, epilogue: Epilogue | None = None) -> list[Array]:
    """Each window's largest cell and the number of its tap.

    With an epilogue that never decreases, its maxima come first, and then the cells that give them.
    """
    shape, (steps, vectors, _) = (len(x), *window.output, x.shape[-1]), unpack(epilogue)
    x = x.astype(tap_dtype(x.dtype, window))
    shapes = [shape, shape, shape if epilogue else (0,)]
    winners, taps, y = _run(pick_maxima, window, x.shape, [x, vectors], shapes, steps, False)
    return [y, winners, taps] if epilogue else [winners, taps]


def max_pool_grad(
    cotangent: Array,
    taps: Array,
    window: Window,
    gain: Array | None = None,
    moments: MomentsGrad | None = None,
) -> Array:
    """The cotangent of a max pool's input, and of the normalising before it if there is a `gain`."""
    shape, (x, *vectors) = (len(taps), *window.input, taps.shape[-1]), moments or [None]
    stacked = jnp.stack([jnp.ones(shape[-1], jnp.float32) if gain is None else gain, *vectors])
    operands = [x, cotangent, taps, stacked]
    return _run(route_to_maxima, window, taps.shape, operands, [shape], Steps(), moments is not None)[0]


def _run(
    function: Any,
    window: Window,
    other: Shape,
    operands: list,
    shapes: list[Shape],
    steps: Steps,
    has_moments: bool,
) -> list[Array]:
    """Link each coordinate of the first result, axis after axis, to the `other` array, and launch."""
    (batch, *space, channels), backwards = shapes[0], function is route_to_maxima
    sizes, other_sizes, tap_counts = (three_axes(s, 1) for s in (space, other[1:-1], window.size))
    _, depth, height, width = forward_taps(window, batch)
    counts, offsets, taps = [], [], []
    for i, axis in enumerate([depth, height]):
        cells = np.arange(axis.target)[:, None] * axis.stride + np.array(axis.offsets)
        output, tap = np.nonzero((cells >= 0) & (cells < axis.source))
        here, there = (cells[output, tap], output) if backwards else (output, cells[output, tap])
        order = np.argsort(here, kind="stable")
        counts.append(np.bincount(here, minlength=sizes[i]))
        offsets.append(there[order] * math.prod(other_sizes[i + 1 :]) * channels)
        taps.append(tap[order] * math.prod(tap_counts[i + 1 :]))
    # For each tap along the width: the first window in which it is not padding, the end of those, its offset.
    sweeps = [
        (
            max(-(offset // width.stride), 0),
            min(ceil_div(width.source - offset, width.stride), width.target),
            offset,
        )
        for offset in width.offsets
    ]
    tables = [
        np.cumsum(np.concatenate([[0], *counts])),
        [*np.concatenate(offsets), 0],
        [*np.concatenate(taps), 0],
        sweeps,
    ]
    lines, pitch = batch * sizes[0] * sizes[1], round_up(channels, LANES)
    plan = Plan(
        sizes[0], sizes[1], sizes[2], channels, pitch, lines, ceil_div(CACHE // 4, sizes[2] * pitch),
        math.prod(other[1:]), height.stride * width.source * channels, math.prod(tap_counts), tap_counts[2],
        width.stride,
        has_moments, steps._replace(bypass=is_far(shapes[0], channels) and not has_moments),
    )  # fmt: skip
    operands = [*operands, *(np.array(table, np.int32).ravel() for table in tables)]
    scratch = (2 * sizes[2] + 1) * pitch + 4 * plan.taps
    tasks = ceil_div(lines, plan.share)
    return list(launch(function, plan, operands, shapes, tasks=tasks, scratch=scratch, in_place=has_moments))
