"""A larger window as a sum of 3×3 blocks, for Winograd's method.

A window of one row is folded: each row of a block starts `fold` taps after the one before, and so do the rows
of a patch and of its square. Where a tap comes up again, its weight is a minus zero, as in a widened kernel.
So no block reaches outside the window.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.conv.geometry import Taps


def folds_for(height: int, width: int) -> list[int]:
    """Those that suit a window with these sides. Zero stands for none."""
    if height == 1:
        return [fold for fold in (2, 3) if width >= 2 * fold + 3]
    return [0] if min(height, width) >= 3 else []


def _taps(side: int, fold: int) -> np.ndarray:
    """The window's tap for each of the blocks' along one axis."""
    block = (np.arange(3) + fold * np.arange(3 if fold else 1)[:, None]).ravel()
    span = block[-1] + 1
    return (np.minimum(np.arange(0, side, span), side - span)[:, None] + block).ravel()


def _firsts(side: int, fold: int) -> np.ndarray:
    """Where each of the window's taps first comes up."""
    return np.unique(_taps(side, fold), return_index=True)[1]


def _pick(array: Array, taps: np.ndarray, axis: int) -> Array:
    return jnp.take(array, taps.astype(np.int32), axis, mode="clip")


def in_blocks(axis: Taps, fold: int) -> Taps:
    if len(axis.offsets) == 1:
        return axis
    offsets = np.take(axis.offsets, _taps(len(axis.offsets), fold)).tolist()
    return axis._replace(phases=[0] * len(offsets), offsets=offsets)


def numbers(counts: list[int], fold: int) -> np.ndarray:
    """For each tap of axes `in_blocks`, which have these `counts` of taps, the block that it lies in."""
    sides = np.array([1, 1, 1, 9] if fold else [1, 1, 3, 3])
    return np.ravel_multi_index(tuple(np.indices(counts).reshape(4, -1) // sides[:, None]), counts // sides)


def split_weights(weights: Array, fold: int) -> Array:
    """The weights for axes `in_blocks`."""
    for axis in range(weights.ndim - (3 if fold else 4), weights.ndim - 2):
        if len(taps := _taps(side := weights.shape[axis], fold)) > side:
            is_first = np.isin(np.arange(len(taps)), _firsts(side, fold))
            is_first = is_first.reshape([-1 if i == axis else 1 for i in range(weights.ndim)])
            weights = jnp.where(is_first, _pick(weights, taps, axis), np.float32(-0.0))
    return weights


def join_blocks(gradient: Array, size: tuple[int, ...], fold: int) -> Array:
    """The gradient of a kernel of this size, from that of each block in turn."""
    *_, height, width, inputs, outputs = gradient.shape
    if not fold:
        blocks = gradient.reshape(-1, height // 3, width // 3, 3, 3, inputs, outputs)
        gradient = blocks.swapaxes(2, 3).reshape(gradient.shape)
    for axis in (-1,) if fold else (-2, -1):
        if gradient.shape[axis - 2] > size[axis]:
            gradient = _pick(gradient, _firsts(size[axis], fold), axis - 2)
    return gradient
