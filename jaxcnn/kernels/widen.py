"""A result with few channels would leave most of a vector idle, so neighbouring pixels share one.

A run of pixels along the width counts as one position, with all their channels, and with a window that
covers all of theirs. The wider kernel holds a shifted copy of the weights for each pixel, among zeros.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.host import LANES, ceil_div
from jaxcnn.kernels.taps import Taps


def _widened(axis: Taps, positions: int) -> Taps:
    offsets = sorted({q * axis.stride + offset for q in range(positions) for offset in axis.offsets})
    return Taps(axis.source, axis.target, axis.stride * positions, 1, [0] * len(offsets), offsets)


def best_run(axis: Taps, channels: int) -> int:
    """How many pixels should share a position."""

    def cost(pixels: int) -> float:
        if pixels == 1:
            return axis.target * len(axis.offsets) / axis.period * 1.5
        vectors = max(ceil_div(pixels * channels, LANES), 1.5)  # a tile one vector wide waits for its loads
        return ceil_div(axis.target, pixels) * len(_widened(axis, pixels // axis.period).offsets) * vectors

    most = 2 * LANES // channels if 2 * channels <= LANES else 1
    return min([1, *range(axis.period, most + 1, axis.period)], key=cost)


def widen(axis: Taps, pixels: int, weights: Array, transposed: bool) -> tuple[Taps, Array]:
    """The width's taps and the weights, `(taps, inputs, pixels * outputs)`, for runs of this many pixels."""
    wide, count = _widened(axis, pixels // axis.period), len(axis.offsets)
    picks = np.full((len(wide.offsets), pixels), count)
    for q in range(pixels // axis.period):
        for tap, (phase, offset) in enumerate(zip(axis.phases, axis.offsets, strict=True)):
            picks[wide.offsets.index(q * axis.stride + offset), q * axis.period + phase] = tap
    weights = weights.reshape(-1, count, *weights.shape[-2:])
    weights = jnp.take(weights.swapaxes(2, 3) if transposed else weights, picks, axis=1, fill_value=0)
    return wide, weights.swapaxes(2, 3).reshape(math.prod(weights.shape[:2]), weights.shape[3], -1)
