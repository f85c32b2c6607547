"""Pooling as the mean or the maximum of each patch."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.errors import unknown
from jaxcnn.reference.windows import each, inside, patches, slide
from jaxcnn.window import Padding, PerAxis


def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest value in each window."""
    x = jnp.asarray(x)
    axes = slide(x.shape[1:-1], window, stride or window, padding, dilation)
    return _first_maximum(x, [axis.cells(ceil_mode) for axis in axes])


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Array:
    """The sum of each window, over how many of its cells count."""
    x = jnp.asarray(x)
    axes = slide(x.shape[1:-1], window, stride or window, padding, dilation)
    if count_include_pad:  # make the padding part of the input
        x = jnp.pad(x, [(0, 0), *[(axis.low, axis.high) for axis in axes], (0, 0)])
        return _mean(x, [axis.cells(ceil_mode) + axis.low for axis in axes])
    return _mean(x, [axis.cells(ceil_mode) for axis in axes])


def adaptive_avg_pool(x: ArrayLike, size: PerAxis) -> Array:
    """Cut each axis into `size` equal lengths, and average the cells that each length touches."""
    return _mean(jnp.asarray(x), _bins(x, size))


def adaptive_max_pool(x: ArrayLike, size: PerAxis) -> Array:
    """Cut each axis into `size` equal lengths, and take the largest cell that each length touches."""
    return _first_maximum(jnp.asarray(x), _bins(x, size))


def global_avg_pool(x: ArrayLike) -> Array:
    """One bin for all cells."""
    return _flatten(adaptive_avg_pool(x, 1))


def global_max_pool(x: ArrayLike) -> Array:
    """One bin for all cells."""
    return _flatten(adaptive_max_pool(x, 1))


def spatial_pyramid_pool(x: ArrayLike, levels: Sequence[PerAxis] = (1, 2, 4), *, mode: str = "max") -> Array:
    """Coarse and fine adaptive pools, side by side."""
    if mode not in ("max", "avg"):
        raise unknown("mode", mode, ["max", "avg"])
    pool = adaptive_max_pool if mode == "max" else adaptive_avg_pool
    return jnp.hstack([_flatten(pool(x, level)) for level in levels])


def _mean(x: Array, cells: list[np.ndarray]) -> Array:
    total = patches(x, cells).sum(axis=-2)
    return total / np.maximum(inside(cells, x.shape[1:-1]).sum(axis=-2), 1).astype(total.dtype)


def _first_maximum(x: Array, cells: list[np.ndarray]) -> Array:
    # Looking the winner up sends it the whole gradient, which `max` would share among ties.
    seen = patches(x, cells, fill=-np.inf)
    winners = inside(cells, x.shape[1:-1]) & ((seen == seen.max(axis=-2, keepdims=True)) | jnp.isnan(seen))
    first = jnp.argmax(winners, axis=-2, keepdims=True)
    return jnp.take_along_axis(seen, first, axis=-2)[..., 0, :]


def _bins(x: ArrayLike, size: PerAxis) -> list[np.ndarray]:
    """The cells of each bin, along each axis. Short bins are filled up with -1, which lies outside."""
    sizes, cells = jnp.shape(x)[1:-1], []
    for n, count in zip(sizes, each(size, len(sizes)), strict=True):
        bins = [range(math.floor(i * n / count), math.ceil((i + 1) * n / count)) for i in range(count)]
        longest = max(map(len, bins))
        cells.append(np.array([[*row, *[-1] * (longest - len(row))] for row in bins]))
    return cells


def _flatten(x: Array) -> Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))
