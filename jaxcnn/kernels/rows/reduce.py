"""Joining the totals that tasks leave, in an order that depends on shapes alone."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxcnn.kernels.rows.epilogue import BLOCK, MOMENTS, merge, start_moments
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.access import load, store
from jaxcnn.kernels.simd.memory import Floats, Ints
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import splat
from jaxcnn.kernels.sizes import CACHE, ceil_div, round_up


class Rows(NamedTuple):
    """An array as rows of channels, of which each task takes `share`."""

    length: int
    channels: int
    share: int

    @classmethod
    def of(cls, x: Array) -> Rows:
        return cls(x.size // x.shape[-1], x.shape[-1], round_up(ceil_div(CACHE // 2, x.shape[-1]), 2 * BLOCK))

    @property
    def tasks(self) -> int:
        return ceil_div(self.length, self.share)


def add_rows(task: int, memo: Ints, scratch: Floats, plan: Rows, x: Floats, total: Floats) -> None:
    """Here a task's share is of the columns."""
    first, end = task * plan.share, min((task + 1) * plan.share, plan.channels)
    for row in range(0, plan.length, BLOCK):
        for c in range(first, end, LANES):
            value = splat(0)
            for i in range(row, min(row + BLOCK, plan.length)):
                value += load(x + (i * plan.channels + c), end - c)
            store(total + c, value + load(total + c, end - c) if row else value, end - c)


def sum_rows(x: Array) -> Array:
    """The sum over the first axis."""
    if len(x) == 1:
        return x.reshape(x.shape[1:])
    columns = x.size // len(x)
    plan = Rows(len(x), columns, round_up(ceil_div(CACHE, len(x)), 256))
    return launch(add_rows, plan, [x], [x.shape[1:]], tasks=ceil_div(columns, plan.share))[0]


def combine(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Rows,
    parts: Floats,
    mean: Floats,
    offset: Floats,
    variance: Floats,
) -> None:
    pitch = plan.channels
    start_moments(parts, 0, parts, 1, pitch, scratch, pitch)
    for part in range(plan.length):
        for c in range(0, pitch, LANES):
            source, count = parts + (part * MOMENTS * pitch + c), pitch - c
            centre = load(source, count) - load(scratch + c, count) + load(source + pitch, count)
            merge(
                scratch + c,
                pitch,
                count,
                centre,
                load(source + 2 * pitch, count),
                load(source + 3 * pitch, count),
            )
    for c in range(0, pitch, LANES):
        totals, count = scratch + c, pitch - c
        origin, distance = load(totals, count), load(totals + pitch, count)
        store(mean + c, origin + distance, count)
        store(offset + c, origin - (origin + distance) + distance, count)
        store(variance + c, load(totals + 2 * pitch, count) / load(totals + 3 * pitch, count), count)


def join_moments(parts: Array) -> Sequence[Array]:
    """Each channel's mean, what rounding took from that, and its variance, from each task's `MOMENTS`."""
    count, _, channels = parts.shape
    plan = Rows(count, channels, count)
    return launch(combine, plan, [parts], [(channels,)] * 3, tasks=1, scratch=MOMENTS * channels)
