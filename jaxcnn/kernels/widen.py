"""A result with few channels would leave most of a vector idle, so neighbouring pixels share one.

A run of pixels along the width counts as one position, with all their channels, and with a window that
covers all of theirs. The wider kernel holds a shifted copy of the weights for each pixel, among zeros.
Narrow groups share a vector likewise, as one group whose kernel is block-diagonal.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.host import LANES, ceil_div
from jaxcnn.kernels.taps import Taps
from jaxcnn.window import Window


def _widened(axis: Taps, positions: int) -> Taps:
    offsets = sorted({q * axis.stride + offset for q in range(positions) for offset in axis.offsets})
    return Taps(axis.source, axis.target, axis.stride * positions, 1, [0] * len(offsets), offsets)


def tile_cost(columns: int) -> float:
    """In vectors. A tile one vector wide waits for its loads."""
    return max(ceil_div(columns, LANES), 1.5)


def cost_of_run(axis: Taps, channels: int, pixels: int) -> float:
    """The vector multiply-adds of a line, for each input channel and each tap of the other axes."""
    if pixels == 1:
        return axis.target * len(axis.offsets) / axis.period * tile_cost(channels)
    taps = len(_widened(axis, pixels // axis.period).offsets)
    return ceil_div(axis.target, pixels) * taps * tile_cost(pixels * channels)


def best_run(axis: Taps, channels: int, whole: bool = False) -> int:
    """How many pixels should share a position; if `whole`, with none left over."""
    most = 2 * LANES // channels if 2 * channels <= LANES else 1
    runs = [run for run in range(axis.period, most + 1, axis.period) if not (whole and axis.target % run)]
    return min([1, *runs], key=lambda run: cost_of_run(axis, channels, run))


def widen(axis: Taps, pixels: int, weights: Array, transposed: bool) -> tuple[Taps, Array]:
    """The width's taps and the weights, `(taps, inputs, pixels * outputs)`, for runs of this many pixels."""
    wide, count = _widened(axis, pixels // axis.period), len(axis.offsets)
    picks = np.full((len(wide.offsets), pixels), count)
    rows = {offset: row for row, offset in enumerate(wide.offsets)}
    for q in range(pixels // axis.period):
        for tap, (phase, offset) in enumerate(zip(axis.phases, axis.offsets, strict=True)):
            picks[rows[q * axis.stride + offset], q * axis.period + phase] = tap
    weights = weights.reshape(-1, count, *weights.shape[-2:])
    weights = weights.swapaxes(2, 3) if transposed else weights
    weights = jnp.pad(weights, [(0, 0), (0, 1), (0, 0), (0, 0)])[:, picks]
    return wide, weights.swapaxes(2, 3).reshape(math.prod(weights.shape[:2]), weights.shape[3], -1)


def wider_window(window: Window, pixels: int) -> Window:
    """The window of a run of this many pixels, if there is no dilation along the width."""
    (*sizes, size), (*strides, stride) = window.size, window.stride
    return dataclasses.replace(
        window, size=(*sizes, size + (pixels - 1) * stride), stride=(*strides, pixels * stride)
    )


def join_shares(gradient: Array, window: Window, pixels: int) -> Array:
    """The kernel's gradient from the wider kernel's, which holds a shifted share for each pixel of a run."""
    size, stride, channels = window.size[-1], window.stride[-1], gradient.shape[-1] // pixels
    shares = [
        gradient[..., q * stride : q * stride + size, :, q * channels : (q + 1) * channels]
        for q in range(pixels)
    ]
    return sum(shares[1:], shares[0])


def groups_to_merge(groups: int, inputs: int, outputs: int, transposed: bool = False) -> int:
    """How many groups, each of this many inputs and outputs, should count as one."""
    if inputs == outputs == 1:  # depthwise, which has a mode of its own
        return 1
    most = max(LANES // (inputs if transposed else outputs), 1)
    return max(count for count in range(1, most + 1) if groups % count == 0)


def block_diagonal(weights: Array, groups: int, merged: int) -> Array:
    """The same convolution's weights for `groups // merged` groups."""
    if merged == 1:
        return weights
    *window, inputs, channels = weights.shape
    spread = jnp.where(_blocks(channels, groups, merged), weights.reshape(-1, 1, inputs, channels), 0)
    return spread.reshape(*window, merged * inputs, channels)


def diagonal_blocks(weights: Array, groups: int, merged: int) -> Array:
    """The inverse of `block_diagonal`."""
    if merged == 1:
        return weights
    *window, inputs, channels = weights.shape
    spread = weights.reshape(-1, merged, inputs // merged, channels)
    return jnp.where(_blocks(channels, groups, merged), spread, 0).sum(1).reshape(*window, -1, channels)


def _blocks(channels: int, groups: int, merged: int) -> np.ndarray:
    place = np.arange(channels) // (channels // groups) % merged
    return place == np.arange(merged).reshape(1, -1, 1, 1)
