"""A result with few channels would leave most of a vector idle, so neighbouring pixels share one.

A run of pixels along the width counts as one position, with all their channels, and with a window that
covers all of theirs. The wider kernel holds a shifted copy of the weights for each pixel, among minus zeros,
which a `SPARSE` product leaves out. Narrow groups share a vector likewise, as one block-diagonal group.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.conv.geometry import Taps


def widened(axis: Taps, pixels: int) -> Taps:
    """The width's taps for runs of this many pixels."""
    positions = pixels // axis.period
    offsets = np.unique(np.arange(positions)[:, None] * axis.stride + axis.offsets).tolist()
    return Taps(axis.source, axis.target, axis.stride * positions, 1, [0] * len(offsets), offsets)


def _rows(axis: Taps, pixels: int) -> np.ndarray:
    """For each position of a run and each of its taps, the wider kernel's tap."""
    cells = np.arange(pixels // axis.period)[:, None] * axis.stride + axis.offsets
    return np.unique(cells, return_inverse=True)[1]


def with_plain_zeros(weights: Array) -> Array:
    """So that no real weight passes for filling."""
    return jnp.where(weights == 0, np.float32(0), weights)


def widen(axis: Taps, pixels: int, weights: Array, transposed: bool) -> Array:
    """The weights, `(taps, inputs, pixels * outputs)`, for runs of this many pixels."""
    rows, count = _rows(axis, pixels), len(axis.offsets)
    picks = np.full((rows.max() + 1, pixels), count, np.int32)
    picks[rows, np.arange(len(rows))[:, None] * axis.period + axis.phases] = np.arange(count)
    weights = weights.reshape(-1, count, *weights.shape[-2:])
    weights = weights.swapaxes(2, 3) if transposed else weights
    weights = jnp.pad(weights, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=-0.0)[:, picks]
    return weights.swapaxes(2, 3).reshape(math.prod(weights.shape[:2]), weights.shape[3], -1)


def join_shares(gradient: Array, axis: Taps, pixels: int) -> Array:
    """The kernel's gradient from the wider kernel's, which holds a shifted share for each pixel of a run."""
    size, channels = len(axis.offsets), gradient.shape[-1] // pixels
    shares = [
        gradient[..., first : first + size, :, q * channels : (q + 1) * channels]
        for q, first in enumerate(_rows(axis, pixels)[:, 0].tolist())
    ]
    return sum(shares[1:], shares[0])


def block_diagonal(weights: Array, groups: int, merged: int) -> Array:
    """The same convolution's weights for `groups // merged` groups."""
    if merged == 1:
        return weights
    *window, inputs, channels = weights.shape
    weights = weights.reshape(-1, 1, inputs, channels)
    spread = jnp.where(_blocks(channels, groups, merged), weights, np.float32(-0.0))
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
