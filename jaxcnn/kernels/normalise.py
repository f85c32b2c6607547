"""The epilogue as a pass of its own, and the two passes of its gradient."""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxcnn.kernels.bridge import ABSENT, kernel, launch
from jaxcnn.kernels.epilogue import Epilogue, Steps, finish, pull_back, unpack
from jaxcnn.kernels.host import LANES, round_up
from jaxcnn.kernels.memory import Floats, Ints, inline
from jaxcnn.kernels.reduce import BLOCK, Rows, sum_rows
from jaxcnn.kernels.vector import Vector, load, splat, store


class Plan(NamedTuple):
    rows: Rows
    steps: Steps


@kernel
def apply_epilogue(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    x: Floats,
    mean: Floats,
    gain: Floats,
    bias: Floats,
    residual: Floats,
    y: Floats,
) -> None:
    channels, first = plan.rows.channels, task * plan.rows.share
    count, at = min(plan.rows.share, plan.rows.length - first), first * channels
    finish(x + at, channels, y + at, channels, count, channels, plan.steps, mean, gain, bias, residual + at)


def pointwise(x: Array, epilogue: Epilogue) -> Array:
    """The epilogue of `x`."""
    rows, (steps, vectors) = Rows.of(x), unpack(epilogue)
    return launch(apply_epilogue, Plan(rows, steps), [x, *vectors], [x.shape], tasks=rows.tasks)[0]


@kernel
def undo_activation(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    x: Floats,
    cotangent: Floats,
    mean: Floats,
    gain: Floats,
    bias: Floats,
    residual: Floats,
    inner: Floats,
    parts: Floats,
) -> None:
    channels, first = plan.rows.channels, task * plan.rows.share
    pitch, end = (channels + LANES - 1) // LANES * LANES, min(first + plan.rows.share, plan.rows.length)
    has_residual, activation, sums = plan.steps.residual, plan.steps.activation, parts + 2 * task * pitch
    for row in range(first, end, BLOCK):
        for c in range(0, channels, LANES):
            count = channels - c
            centre, scale, shift = load(mean + c, count), load(gain + c, count), load(bias + c, count)
            total = weighted = splat(0)
            for i in range(row, min(row + BLOCK, end)):
                at = i * channels + c
                centred = load(x + at, count) - centre
                value = centred * scale + shift
                if has_residual:
                    value += load(residual + at, count)
                value = pull_back(load(cotangent + at, count), value, activation)
                store(inner + at, value, count)
                total += value
                weighted += value * centred
            if row > first:
                total += load(sums + c)
                weighted += load(sums + (pitch + c))
            store(sums + c, total)
            store(sums + (pitch + c), weighted)


def activation_grad(x: Array, cotangent: Array, epilogue: Epilogue) -> tuple[Array, Array, Array]:
    """The cotangent before the activation; and its sums per channel, plain and weighted by `x - mean`."""
    rows, (steps, vectors) = Rows.of(x), unpack(epilogue)
    shapes = [x.shape, (rows.tasks, 2, round_up(rows.channels, LANES))]
    inner, parts = launch(
        undo_activation, Plan(rows, steps), [x, cotangent, *vectors], shapes, tasks=rows.tasks
    )
    total, weighted = sum_rows(parts)[:, : rows.channels]
    return inner, total, weighted


class MomentsGrad(NamedTuple):
    """What reaches `x` through its own mean and variance: `(x - mean) * slope + offset`."""

    x: ArrayLike = ABSENT
    mean: ArrayLike = ABSENT
    slope: ArrayLike = ABSENT
    offset: ArrayLike = ABSENT


@inline
def through_moments(x: Floats, mean: Floats, slope: Floats, offset: Floats, c: int, count: int) -> Vector:
    return (load(x + c, count) - load(mean + c, count)) * load(slope + c, count) + load(offset + c, count)


@kernel
def undo_normalising(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Rows,
    inner: Floats,
    gain: Floats,
    x: Floats,
    mean: Floats,
    slope: Floats,
    offset: Floats,
    result: Floats,
) -> None:
    channels = plan.channels
    for row in range(task * plan.share, min((task + 1) * plan.share, plan.length)):
        for c in range(0, channels, LANES):
            at, count = row * channels, channels - c
            value = load(inner + (at + c), count) * load(gain + c, count)
            store(result + (at + c), value + through_moments(x + at, mean, slope, offset, c, count), count)


def normalise_grad(inner: Array, gain: Array, moments: MomentsGrad | None) -> Array:
    """The cotangent of the epilogue's input, from that before its activation."""
    if moments is None:
        return inner * gain.reshape((1,) * (inner.ndim - 1) + gain.shape)  # XLA drops a gain of one
    rows = Rows.of(inner)
    return launch(undo_normalising, rows, [inner, gain, *moments], [inner.shape], tasks=rows.tasks)[0]
