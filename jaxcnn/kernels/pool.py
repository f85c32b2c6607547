"""Max pooling and its gradient.

Both go through their result a line at a time and follow links, made here for each axis, between a cell of
the input and the windows that hold it. Padding is just an absent link.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxcnn.kernels.boxes import three_axes
from jaxcnn.kernels.bridge import ABSENT, kernel, launch
from jaxcnn.kernels.convolve import forward_taps
from jaxcnn.kernels.host import CACHE, LANES, ceil_div
from jaxcnn.kernels.memory import Floats, Ints, address_of, at, routine
from jaxcnn.kernels.normalise import MomentsGrad, through_moments
from jaxcnn.kernels.vector import load, splat, store, where
from jaxcnn.window import Shape, Window


class Plan(NamedTuple):
    depth: int  # of the result
    height: int
    width: int
    channels: int
    lines: int
    share: int  # lines per task
    image: int  # floats in one image of the array that the links lead to
    has_gain: bool
    has_moments: bool


@routine
def link_line(plan: Plan, line: int, starts: Ints, offsets: Ints, taps: Ints, found: Ints) -> int:
    """List the (offset, tap) of each line that this line is linked to, and return the list's length."""
    image, d, h = line // (plan.depth * plan.height), line // plan.height % plan.depth, line % plan.height
    length = 0
    for i in range(starts[d], starts[d + 1]):
        for j in range(starts[plan.depth + h], starts[plan.depth + h + 1]):
            found[length], found[length + 1] = image * plan.image + offsets[i] + offsets[j], taps[i] + taps[j]
            length += 2
    return length


@kernel
def pick_maxima(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    starts: Ints,
    offsets: Ints,
    taps: Ints,
    x: Floats,
    gain: Floats,
    winners: Floats,
    winning_taps: Floats,
) -> None:
    channels, found, along = plan.channels, at(address_of(scratch), Ints), starts + (plan.depth + plan.height)
    for line in range(task * plan.share, min((task + 1) * plan.share, plan.lines)):
        length = link_line(plan, line, starts, offsets, taps, found)
        for w in range(plan.width):
            first, end = along[w], along[w + 1]
            for c in range(0, channels, LANES):
                count, sign = channels - c, splat(1)
                if plan.has_gain:
                    scale = load(gain + c, count)
                    sign = where(scale > 0.0, 1.0, where(scale < 0.0, -1.0, 0.0))
                winner, tap = splat(-math.inf), splat(-1)
                if length and first < end:
                    winner, tap = (
                        load(x + (found[0] + offsets[first] + c), count),
                        splat(found[1] + taps[first]),
                    )
                best = winner * sign
                for i in range(0, length, 2):
                    for j in range(first + (i == 0), end):
                        value = load(x + (found[i] + offsets[j] + c), count)
                        wins = ~(value * sign <= best) & (best == best)  # the first NaN wins too
                        best, winner = where(wins, value * sign, best), where(wins, value, winner)
                        tap = where(wins, splat(found[i + 1] + taps[j]), tap)
                index = (line * plan.width + w) * channels + c
                store(winners + index, winner, count)
                store(winning_taps + index, tap, count)


@kernel
def route_to_maxima(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    starts: Ints,
    offsets: Ints,
    taps: Ints,
    cotangent: Floats,
    winning_taps: Floats,
    gain: Floats,
    x: Floats,
    mean: Floats,
    slope: Floats,
    offset: Floats,
    result: Floats,
) -> None:
    channels, found, along = plan.channels, at(address_of(scratch), Ints), starts + (plan.depth + plan.height)
    for line in range(task * plan.share, min((task + 1) * plan.share, plan.lines)):
        length = link_line(plan, line, starts, offsets, taps, found)
        for w in range(plan.width):
            pixel = (line * plan.width + w) * channels
            for c in range(0, channels, LANES):
                count, total = channels - c, splat(0)
                for i in range(0, length, 2):
                    for j in range(along[w], along[w + 1]):
                        index = found[i] + offsets[j] + c
                        won = load(winning_taps + index, count) == splat(found[i + 1] + taps[j])
                        total += where(won, load(cotangent + index, count), 0.0)
                if plan.has_gain:
                    total *= load(gain + c, count)
                if plan.has_moments:
                    total += through_moments(x + pixel, mean, slope, offset, c, count)
                store(result + (pixel + c), total, count)


def max_pool(x: Array, window: Window, gain: Array | None = None) -> list[Array]:
    """Each window's cell for which `x * gain` is largest, and the number of its tap."""
    shape = (len(x), *window.output, x.shape[-1])
    plan, links = _link(window, shape, x.shape, False, gain is not None, False)
    return _run(pick_maxima, plan, window, [*links, x, ABSENT if gain is None else gain], [shape, shape])


def max_pool_grad(
    cotangent: Array,
    taps: Array,
    window: Window,
    gain: Array | None = None,
    moments: MomentsGrad | None = None,
) -> Array:
    """The cotangent of a max pool's input, and of the normalising before it if there is a `gain`."""
    shape = (len(taps), *window.input, taps.shape[-1])
    plan, links = _link(window, shape, taps.shape, True, gain is not None, moments is not None)
    operands = [*links, cotangent, taps, ABSENT if gain is None else gain, *(moments or MomentsGrad())]
    return _run(route_to_maxima, plan, window, operands, [shape])[0]


def _run(function: Any, plan: Plan, window: Window, operands: list, shapes: list[Shape]) -> list[Array]:
    tasks, scratch = ceil_div(plan.lines, plan.share), 2 * math.prod(window.size[:-1])
    return list(launch(function, plan, operands, shapes, tasks=tasks, scratch=scratch))


def _link(
    window: Window, shape: Shape, other: Shape, backwards: bool, has_gain: bool, has_moments: bool
) -> tuple[Plan, list[np.ndarray]]:
    """For each coordinate of a result of this shape, axis after axis, its links into the `other` array."""
    sizes, other_sizes, tap_counts = (three_axes(s, 1) for s in (shape[1:-1], other[1:-1], window.size))
    counts, offsets, taps = [], [], []
    for i, axis in enumerate(forward_taps(window, shape[0])[1:]):
        cells = np.arange(axis.target)[:, None] * axis.stride + np.array(axis.offsets)
        output, tap = np.nonzero((cells >= 0) & (cells < axis.source))
        here, there = (cells[output, tap], output) if backwards else (output, cells[output, tap])
        order = np.argsort(here, kind="stable")
        counts.append(np.bincount(here, minlength=sizes[i]))
        offsets.append(there[order] * math.prod(other_sizes[i + 1 :]) * shape[-1])
        taps.append(tap[order] * math.prod(tap_counts[i + 1 :]))
    links = [
        np.cumsum(np.concatenate([[0], *counts])),
        np.concatenate([*offsets, [0]]),
        np.concatenate([*taps, [0]]),
    ]
    lines, share = shape[0] * sizes[0] * sizes[1], ceil_div(CACHE // 4, sizes[2] * shape[-1])
    plan = Plan(
        sizes[0], sizes[1], sizes[2], shape[-1], lines, share, math.prod(other[1:]), has_gain, has_moments
    )
    return plan, [link.astype(np.int32) for link in links]
