"""The gradient by an input of few channels, in two steps that keep vectors full.

A row of the kernel is one short run of floats. The first step gives each output pixel its stamp: its share
of that run. The second adds up the stamps along each line, where they overlap.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from jax import Array

from jaxcnn.kernels.boxes import clear
from jaxcnn.kernels.bridge import kernel, launch
from jaxcnn.kernels.epilogue import copy_rows
from jaxcnn.kernels.host import CACHE, FAR, LANES, ceil_div, round_up
from jaxcnn.kernels.memory import Floats, Ints
from jaxcnn.kernels.taps import backward_taps
from jaxcnn.kernels.vector import load, store
from jaxcnn.kernels.widen import best_run, cost_of_run, tile_cost
from jaxcnn.window import Shape, Window

ADDING = 24  # what it costs to store a vector of a stamp and to add it, in vector multiply-adds


class Plan(NamedTuple):
    lines: int
    share: int  # lines per task
    stamps: int  # in a line
    # In floats.
    length: int  # of a stamp
    step: int
    padding: int
    width: int
    pitch: int  # of lines in scratch memory


def pays(window: Window, weights: Shape, batch: int) -> bool:
    """Whether stamps apply to a kernel of this shape, and cost less than `widen`."""
    if window.size[-1:] <= (1,) or window.dilation[-1] > 1 or 2 * weights[-2] > LANES:
        return False
    (*_, size, channels, outputs), axis = weights, backward_taps(window, 1)[3]
    if batch * math.prod(window.input) * size * channels >= FAR * axis.period:  # they would leave the cache
        return False
    depth = outputs * math.prod(window.size[:-1]) / math.prod(window.stride[:-1])
    cost = axis.source * (depth + ADDING) * tile_cost(size * channels)
    return cost < depth * cost_of_run(axis, channels, best_run(axis, channels))


def stamping(window: Window, weights: Array) -> tuple[Window, Array]:
    """The convolution whose gradient by the input is the stamps."""
    last = {"input": window.output[-1], "size": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}
    fields: Any = {name: (*getattr(window, name)[:-1], value) for name, value in last.items()}
    return dataclasses.replace(window, **fields), weights.reshape(*fields["size"], -1, weights.shape[-1])


@kernel
def overlap(task: int, memo: Ints, scratch: Floats, plan: Plan, stamps: Floats, result: Floats) -> None:
    first, length, pitch = task * plan.share, plan.length, plan.pitch
    lines = min(plan.share, plan.lines - first)
    clear(scratch, lines * pitch)
    for stamp in range(plan.stamps):
        for j in range(0, length, LANES):
            for line in range(lines):  # innermost, since a load that overlaps the last store waits for it
                cell = scratch + (line * pitch + stamp * plan.step + j)
                source = stamps + (((first + line) * plan.stamps + stamp) * length + j)
                store(cell, load(cell) + load(source, length - j))
    copy_rows(
        scratch + plan.padding, pitch, result + first * plan.width, plan.width, lines, plan.width, False
    )


def add_stamps(stamps: Array, window: Window) -> Array:
    """The gradient by the input of a convolution with this window."""
    *lines, count, length = stamps.shape
    channels, (low, _), width = length // window.size[-1], window.padding[-1], window.input[-1]
    pitch = round_up(max(window.padded[-1], low + width) * channels, LANES) + LANES
    share, step = ceil_div(CACHE // 16, count * length), window.stride[-1] * channels
    plan = Plan(math.prod(lines), share, count, length, step, low * channels, width * channels, pitch)
    shape, tasks = (*lines, width, channels), ceil_div(plan.lines, share)
    return launch(overlap, plan, [stamps], [shape], tasks=tasks, scratch=share * pitch)[0]
