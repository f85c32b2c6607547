"""Layer norm and its gradient, each in one pass: a row stays in the cache while it is measured."""

import numpy as np
from jax import Array

from jaxcnn.kernels.rows.epilogue import AHEAD, SUMS
from jaxcnn.kernels.rows.reduce import Rows, sum_rows
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.access import load, prefetch, store
from jaxcnn.kernels.simd.memory import Floats, Ints, Maps, inline
from jaxcnn.kernels.simd.target import LANES
from jaxcnn.kernels.simd.vector import Vector, first_lanes, splat, sqrt, sum_of_lanes, where
from jaxcnn.kernels.sizes import round_up


@inline
def centre(x: Maps, channels: int, eps: Floats, centred: Floats) -> Vector:
    """Write the row less its mean, filled up with zeros, and return one over its standard deviation."""
    origin, total, square = sum_of_lanes(load(x, 1)), splat(0), splat(0)
    for c in range(0, channels, LANES):
        prefetch(x + (c + AHEAD))
        total += where(first_lanes(channels - c), load(x + c, channels - c) - origin, 0.0)
    mean = sum_of_lanes(total) * (1 / channels)
    for c in range(0, channels, LANES):
        deviation = where(first_lanes(channels - c), load(x + c, channels - c) - origin - mean, 0.0)
        square += deviation * deviation
        store(centred + c, deviation)
    return 1.0 / sqrt(sum_of_lanes(square) * (1 / channels) + splat(eps[0]))


def apply_layer_norm(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Rows,
    x: Maps,
    eps: Floats,
    scale: Floats,
    bias: Floats,
    y: Maps,
) -> None:
    channels = plan.channels
    for row in range(task * plan.share, min((task + 1) * plan.share, plan.length)):
        precision = centre(x + row * channels, channels, eps, scratch)
        for c in range(0, channels, LANES):
            count = channels - c
            value = load(scratch + c) * precision * load(scale + c, count) + load(bias + c, count)
            store(y + (row * channels + c), value, count)


def undo_layer_norm(
    task: int,
    memo: Ints,
    scratch: Floats,
    plan: Rows,
    x: Maps,
    eps: Floats,
    scale: Floats,
    cotangent: Maps,
    result: Maps,
    totals: Floats,
) -> None:
    channels, first = plan.channels, task * plan.share
    pitch = (channels + LANES - 1) // LANES * LANES
    totals = totals + task * SUMS * pitch
    for c in range(0, SUMS * pitch, LANES):
        store(totals + c, splat(0))
    for row in range(first, min(first + plan.share, plan.length)):
        at, plain, weighted = row * channels, splat(0), splat(0)
        precision = centre(x + at, channels, eps, scratch)
        for c in range(0, channels, LANES):
            prefetch(cotangent + (at + c + AHEAD))
            outer, standard = load(cotangent + (at + c), channels - c), load(scratch + c) * precision
            store(totals + c, load(totals + c) + outer)
            store(totals + (pitch + c), load(totals + (pitch + c)) + outer * standard)
            inner = outer * load(scale + c, channels - c)
            plain += inner
            weighted += inner * standard
        offset = sum_of_lanes(plain) * (1 / channels)
        slope = sum_of_lanes(weighted) * (1 / channels) * precision
        for c in range(0, channels, LANES):
            inner = load(cotangent + (at + c), channels - c) * load(scale + c, channels - c)
            store(result + (at + c), (inner - offset - load(scratch + c) * slope) * precision, channels - c)


def layer_norm(x: Array, scale: Array, bias: Array, eps: float) -> Array:
    """Each row standardised, then scaled and shifted."""
    rows, operands = Rows.of(x), (x, np.full(1, eps, np.float32), scale, bias)
    return launch(
        apply_layer_norm, rows, operands, [x.shape], tasks=rows.tasks, scratch=rows.channels + LANES
    )[0]


def layer_norm_grad(x: Array, scale: Array, cotangent: Array, eps: float) -> list[Array]:
    """The cotangents of `x`, the scale and the bias."""
    rows, pitch = Rows.of(x), round_up(x.shape[-1], LANES)
    operands, shapes = (
        (x, np.full(1, eps, np.float32), scale, cotangent),
        [x.shape, (rows.tasks, SUMS, pitch)],
    )
    d_x, parts = launch(undo_layer_norm, rows, operands, shapes, tasks=rows.tasks, scratch=pitch)
    d_bias, d_scale = sum_rows(parts)[:, : rows.channels]
    return [d_x, d_scale, d_bias]
