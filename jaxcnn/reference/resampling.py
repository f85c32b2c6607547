"""Changing the resolution."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import unknown
from jaxcnn.reference.convolution import conv
from jaxcnn.reference.windows import each
from jaxcnn.window import PerAxis


def blur_pool(x: ArrayLike, window: PerAxis = 3, *, stride: PerAxis = 2, pad_mode: str = "reflect") -> Array:
    """Average each cell with its neighbour `window - 1` times along each axis; keep every `stride`-th."""
    x = jnp.asarray(x)
    rank, channels = x.ndim - 2, x.shape[-1]
    weights = np.ones(())
    for taps in each(window, rank):
        row = np.ones(1)
        for _ in range(taps - 1):
            row = (np.append(row, 0) + np.append(0, row)) / 2
        weights = weights[..., None] * row
    kernel = jnp.broadcast_to(weights[..., None, None], (*weights.shape, 1, channels))
    blurred = conv(x, kernel.astype(jnp.result_type(x, float)), groups=channels, pad_mode=pad_mode)
    return blurred[:, *[slice(None, None, step) for step in each(stride, rank)]]


def upsample(
    x: ArrayLike,
    factor: PerAxis = 2,
    *,
    size: PerAxis | None = None,
    method: str = "nearest",
    align_corners: bool = False,
) -> Array:
    """Along each axis in turn, every new cell is a weighted sum of the old ones."""
    if method not in ("nearest", "linear"):
        raise unknown("method", method, ["nearest", "linear"])
    x = jnp.asarray(x)
    rank = x.ndim - 2
    for axis, old in enumerate(x.shape[1:-1]):
        new = old * each(factor, rank)[axis] if size is None else each(size, rank)[axis]
        weights = np.array([_weights(cell, old, new, method, align_corners) for cell in range(new)])
        mixed = jnp.tensordot(weights.astype(jnp.result_type(x, float)), x, axes=(1, axis + 1))
        x = jnp.moveaxis(mixed, 0, axis + 1)
    return x


def _weights(cell: int, old: int, new: int, method: str, align_corners: bool) -> np.ndarray:
    """How much of each old cell goes into this new one."""
    if method == "nearest":
        return np.arange(old) == int(cell * old / new)
    # Where the new cell's centre lies, with the old centres at 0, 1, 2, ...
    centre = cell * (old - 1) / max(new - 1, 1) if align_corners else (cell + 0.5) * old / new - 0.5
    distance = abs(np.arange(old) - min(max(centre, 0), old - 1))
    return np.maximum(1 - distance, 0)
