"""A window as a sum of 3×3 blocks, or of 1×3 ones if it has one row, for Winograd's method.

Where two blocks overlap, the second has minus zeros, as a widened kernel does. So no block reaches outside
the window.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.conv.geometry import Taps


def _taps(side: int) -> np.ndarray:
    """The window's tap for each of the blocks' along one axis."""
    return (np.minimum(np.arange(0, side, 3), max(side - 3, 0))[:, None] + np.arange(min(side, 3))).ravel()


def in_blocks(axis: Taps) -> Taps:
    offsets = np.take(axis.offsets, _taps(len(axis.offsets))).tolist()
    return axis._replace(phases=[0] * len(offsets), offsets=offsets)


def numbers(counts: list[int]) -> np.ndarray:
    """For each tap of axes `in_blocks`, which have these `counts` of taps, the block that it lies in."""
    sides = np.minimum([1, 1, 3, 3], counts)
    places = np.indices(counts).reshape(4, -1) // sides[:, None]
    return np.ravel(np.ravel_multi_index(tuple(places), tuple(counts // sides)))


def split_weights(weights: Array) -> Array:
    """The weights for axes `in_blocks`."""
    for axis in range(max(weights.ndim - 4, 0), weights.ndim - 2):
        if (side := weights.shape[axis]) > 3 and side % 3:
            whole, last = jnp.split(weights, [side // 3 * 3], axis)
            filling = [(-side % 3 * (i == axis), 0) for i in range(weights.ndim)]
            weights = jnp.concatenate([whole, jnp.pad(last, filling, constant_values=-0.0)], axis)
    return weights


def join_blocks(gradient: Array, size: tuple[int, ...]) -> Array:
    """The gradient of a kernel of this size, from that of each block in turn."""
    *_, height, width, inputs, outputs = gradient.shape
    blocks = gradient.reshape(-1, max(height // 3, 1), width // 3, min(height, 3), 3, inputs, outputs)
    gradient = blocks.swapaxes(2, 3).reshape(gradient.shape)
    for axis, side in zip((-3, -4), reversed(size), strict=False):
        if side > 3 and side % 3:
            whole, _, last = jnp.split(gradient, [side // 3 * 3, side // 3 * 3 + -side % 3], axis)
            gradient = jnp.concatenate([whole, last], axis)
    return gradient
