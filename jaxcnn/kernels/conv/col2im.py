"""col2im: the gradient by an input of few channels, in two steps that keep vectors full.

A row of the kernel is one short run of values. The first step gives each output pixel its column: its share
of that run. The second adds up the columns along each line, where they overlap.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from jax import Array

from jaxcnn.kernels.rows.epilogue import clear, copy_rows
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.sizes import CACHE, ceil_div, round_up
from jaxcnn.window import Window


class Plan(NamedTuple):
    lines: int
    share: int  # lines per task
    columns: int  # in a line
    # In values.
    length: int  # of a column
    step: int
    padding: int
    width: int
    pitch: int  # of lines in scratch memory


def to_columns(window: Window, weights: Array) -> tuple[Window, Array]:
    """The convolution whose gradient by the input is the columns."""
    last = {"input": window.output[-1], "size": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}
    fields: Any = {name: (*getattr(window, name)[:-1], value) for name, value in last.items()}
    return dataclasses.replace(window, **fields), weights.reshape(*fields["size"], -1, weights.shape[-1])


def col2im(task: int, memo: Ints, scratch: Floats, plan: Plan, columns: Maps, result: Maps) -> None:
    first, length, pitch = task * plan.share, plan.length, plan.pitch
    lines = min(plan.share, plan.lines - first)
    clear(scratch, lines * pitch)
    for column in range(plan.columns):
        for j in range(0, length, LANES):
            for line in range(lines):  # innermost, since a load that overlaps the last store waits for it
                cell = scratch + (line * pitch + column * plan.step + j)
                source = columns + (((first + line) * plan.columns + column) * length + j)
                store(cell, load(cell) + load(source, length - j))
    copy_rows(
        scratch + plan.padding, pitch, result + first * plan.width, plan.width, lines, plan.width, False
    )


def add_columns(columns: Array, window: Window) -> Array:
    """The gradient by the input of a convolution with this window."""
    *lines, count, length = columns.shape
    channels, (low, _), width = length // window.size[-1], window.padding[-1], window.input[-1]
    pitch = round_up(max(window.padded[-1], low + width) * channels, LANES) + LANES
    share, step = ceil_div(CACHE // 16, count * length), window.stride[-1] * channels
    plan = Plan(math.prod(lines), share, count, length, step, low * channels, width * channels, pitch)
    shape, tasks = (*lines, width, channels), ceil_div(plan.lines, share)
    return launch(col2im, plan, [columns], [shape], tasks=tasks, scratch=share * pitch)[0]
