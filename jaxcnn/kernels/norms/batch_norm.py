"""Moments, the epilogue and its gradient as passes of their own, where no convolution can take them on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.rows.epilogue import AHEAD, MOMENTS, SUMS, Epilogue, Steps, finish, unpack
from jaxcnn.kernels.rows.reduce import Rows, join_moments, sum_rows
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.access import load, prefetch, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, inline
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector
from jaxcnn.kernels.sizes import is_far


class Plan(NamedTuple):
    rows: Rows
    steps: Steps


def pass_over(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Plan,
    source: Maps,
    vectors: Floats,
    residual: Maps,
    x: Maps,
    target: Maps,
    totals: Floats,
) -> None:
    channels, first = plan.rows.channels, task * plan.rows.share
    count, at = min(plan.rows.share, plan.rows.length - first), first * channels
    totals = totals + task * channels * (MOMENTS if plan.steps.measure else SUMS)
    finish(
        source + at, channels, target + at, channels, count, channels,
        plan.steps, vectors, residual + at, x + at, totals, 0,
    )  # fmt: skip


def _may_overwrite(rows: Rows) -> bool:
    """In place, a row's first load would wait for the partial store that ends the row before."""
    return rows.channels % LANES == 0


def _run(source: Array, steps: Steps, operands: list[Array | None], totals: int) -> list[Array]:
    rows = Rows.of(source)
    in_place = steps.undo and not steps.discard and _may_overwrite(rows)
    bypass = is_far(source.shape, rows.channels) and not in_place
    plan = Plan(rows, steps._replace(channels=rows.channels, bypass=bypass))
    shapes = [(0,) if steps.discard else source.shape, (rows.tasks, totals, rows.channels)]
    return list(launch(pass_over, plan, [source, *operands], shapes, tasks=rows.tasks, in_place=in_place))


def moments(x: Array) -> Sequence[Array]:
    """The results of `join_moments`."""
    return join_moments(_run(x, Steps(measure=True, discard=True), [None] * 3, MOMENTS)[1])


def pointwise(x: Array, epilogue: Epilogue) -> Array:
    """The epilogue of `x`."""
    steps, vectors, residual = unpack(epilogue)
    return _run(x, steps, [vectors, residual, None], 0)[0]


def activation_grad(x: Array, cotangent: Array, epilogue: Epilogue) -> tuple[Array, Array]:
    """The cotangent before the activation; and its `SUMS`."""
    steps, vectors, residual = unpack(epilogue)
    steps = steps._replace(undo=True, discard=epilogue.activation == "identity")
    inner, parts = _run(cotangent, steps, [vectors, None if steps.discard else residual, x], SUMS)
    return cotangent if steps.discard else inner, sum_rows(parts)


class MomentsGrad(NamedTuple):
    """What reaches `x` through its own mean and variance: `(x - mean) * slope + offset`."""

    x: Array
    mean: Array
    slope: Array
    offset: Array


@inline
def through_moments(x: Maps, vectors: Floats, pitch: int, count: int) -> Vector:
    """The rows of `vectors` are the gain, then those of a `MomentsGrad`."""
    prefetch(x + AHEAD)
    centred = load(x, count) - load(vectors + pitch, count)
    return centred * load(vectors + 2 * pitch, count) + load(vectors + 3 * pitch, count)


class GradientPlan(NamedTuple):
    rows: Rows
    spends_x: bool


def undo_normalising(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: GradientPlan,
    spent: Maps,
    kept: Maps,
    vectors: Floats,
    result: Maps,
) -> None:
    channels = plan.rows.channels
    x, inner = (spent, kept) if plan.spends_x else (kept, spent)
    for row in range(task * plan.rows.share, min((task + 1) * plan.rows.share, plan.rows.length)):
        for c in range(0, channels, LANES):
            at, count = row * channels + c, channels - c
            prefetch(inner + (at + AHEAD))
            value = load(inner + at, count) * load(vectors + c, count)
            store(result + at, value + through_moments(x + at, vectors + c, channels, count), count)


def normalise_grad(inner: Array, gain: Array, moments: MomentsGrad | None, spends_x: bool = True) -> Array:
    """The cotangent of the epilogue's input `x`, from that before its activation.

    It takes the memory of one of the two, which XLA would have to copy if anything else still needed it.
    """
    if moments is None:
        scaled = inner * gain.reshape((1,) * (inner.ndim - 1) + gain.shape)  # XLA drops a gain of one
        return scaled.astype(inner.dtype)
    rows, arrays = Rows.of(inner), [moments.x, inner] if spends_x else [inner, moments.x]
    plan, operands = GradientPlan(rows, spends_x), [*arrays, jnp.stack([gain, *moments[1:]])]
    in_place = _may_overwrite(rows)
    return launch(undo_normalising, plan, operands, [inner.shape], tasks=rows.tasks, in_place=in_place)[0]
