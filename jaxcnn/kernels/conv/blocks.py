"""A window of 4 to 6 taps a side as a sum of 3×3 blocks, for Winograd's method.

Where two blocks overlap, the second has minus zeros, as a widened kernel does. So no block reaches outside
the window.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.conv.geometry import Taps

SIDES = range(3, 7)


def _taps(side: int) -> np.ndarray:
    """The window's tap for each of the blocks' along one axis."""
    return np.r_[0:3, side - 3 : side] if side > 3 else np.arange(3)


def in_blocks(axis: Taps) -> Taps:
    offsets = np.take(axis.offsets, _taps(len(axis.offsets))).tolist()
    return axis._replace(phases=[0] * len(offsets), offsets=offsets)


def split_weights(weights: Array) -> Array:
    """The weights for axes `in_blocks`."""
    for axis in -4, -3:
        if (side := weights.shape[axis]) > 3:
            first, second = jnp.split(weights, [3], axis)
            filling = [(6 - side, 0) if i == axis % weights.ndim else (0, 0) for i in range(weights.ndim)]
            weights = jnp.concatenate([first, jnp.pad(second, filling, constant_values=-0.0)], axis)
    return weights


def join_blocks(gradient: Array, size: tuple[int, ...]) -> Array:
    """The gradient of a kernel of this size, from that of each block in turn."""
    down, across = (len(_taps(side)) // 3 for side in size[-2:])
    blocks = gradient.reshape(-1, down, across, 3, 3, *gradient.shape[-2:]).swapaxes(2, 3)
    whole = blocks.reshape(*size[:-2], 3 * down, 3 * across, *gradient.shape[-2:])
    for axis, side in zip((-4, -3), size[-2:], strict=True):
        if 3 < side < 6:
            first, _, second = jnp.split(whole, [3, 9 - side], axis)
            whole = jnp.concatenate([first, second], axis)
    return whole
