"""Sums and moments over rows, in an order that depends on shapes alone."""

from typing import NamedTuple

from jax import Array

from jaxcnn.kernels.bridge import kernel, launch
from jaxcnn.kernels.host import CACHE, LANES, ceil_div, round_up
from jaxcnn.kernels.memory import Floats, Ints, inline
from jaxcnn.kernels.vector import Vector, load, splat, store

BLOCK = 8  # rows that are summed in registers; as many streams as a prefetcher follows


class Rows(NamedTuple):
    """An array as rows of channels, of which each task takes `share`."""

    length: int
    channels: int
    share: int

    @classmethod
    def of(cls, x: Array) -> "Rows":
        return cls(x.size // x.shape[-1], x.shape[-1], round_up(ceil_div(CACHE // 2, x.shape[-1]), 2 * BLOCK))

    @property
    def tasks(self) -> int:
        return ceil_div(self.length, self.share)


@kernel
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


@inline
def merge(means: Floats, squares: Floats, seen: int, mean: Vector, square: Vector, count: int) -> None:
    """Add `count` rows' mean and sum of squared deviations to those of `seen` rows. Chan et al., 1979."""
    if seen:
        weight, difference = count / (seen + count), mean - load(means)
        mean = load(means) + difference * weight
        square += load(squares) + difference * difference * (seen * weight)
    store(means, mean)
    store(squares, square)


@kernel
def measure(task: int, memo: Ints, scratch: Floats, plan: Rows, x: Floats, parts: Floats) -> None:
    """The moments of some rows, taken about the array's first row so that a large mean costs no digits."""
    channels, first = plan.channels, task * plan.share
    pitch, end = (channels + LANES - 1) // LANES * LANES, min(first + plan.share, plan.length)
    means = parts + 2 * task * pitch
    for row in range(first, end, 2 * BLOCK):
        count = min(2 * BLOCK, end - row)
        for c in range(0, channels, LANES):
            origin, block = load(x + c, channels - c), x + (row * channels + c)
            mean = square = splat(0)
            for i in range(count):
                mean += load(block + i * channels, channels - c) - origin
            mean *= 1 / count
            for i in range(count):
                deviation = load(block + i * channels, channels - c) - origin - mean
                square += deviation * deviation
            merge(means + c, means + (pitch + c), row - first, mean, square, count)


@kernel
def combine(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Rows,
    x: Floats,
    parts: Floats,
    mean: Floats,
    variance: Floats,
) -> None:
    channels = plan.channels
    pitch = (channels + LANES - 1) // LANES * LANES
    for part in range((plan.length + plan.share - 1) // plan.share):
        seen = part * plan.share
        for c in range(0, channels, LANES):
            source, count = parts + (2 * part * pitch + c), min(plan.share, plan.length - seen)
            merge(scratch + c, scratch + (pitch + c), seen, load(source), load(source + pitch), count)
    for c in range(0, channels, LANES):
        store(mean + c, load(x + c, channels - c) + load(scratch + c), channels - c)
        store(variance + c, load(scratch + (pitch + c)) * (1 / plan.length), channels - c)


def moments(x: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel."""
    plan = Rows.of(x)
    pitch = round_up(plan.channels, LANES)
    (parts,) = launch(measure, plan, [x], [(plan.tasks, 2, pitch)], tasks=plan.tasks)
    mean, variance = launch(combine, plan, [x, parts], [x.shape[-1:]] * 2, tasks=1, scratch=2 * pitch)
    return mean, variance
