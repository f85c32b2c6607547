"""Pools whose output size is fixed, so that one model takes inputs of any size."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.ops.operands import floating, precise
from jaxcnn.window import PerAxis, Shape, per_axis, spatial_shape


def adaptive_avg_pool(x: ArrayLike, size: PerAxis) -> Array:
    """The mean of each of `size` bins along every spatial axis.

    Of `m` bins over `n` cells, bin `i` runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`, so
    neighbours may overlap, as in PyTorch.

    >>> adaptive_avg_pool(jnp.arange(5.0).reshape(1, 5, 1), 2).ravel().tolist()
    [1.0, 3.0]
    """
    (x,) = floating(x)
    y = precise(x)
    for axis, count in enumerate(_sizes(x.shape, size), 1):
        bins, real = _bins(y, axis, count)
        y = jnp.where(real, bins, 0).sum(axis + 1) / real.sum(axis + 1).astype(y.dtype)
    return y.astype(x.dtype)


def adaptive_max_pool(x: ArrayLike, size: PerAxis) -> Array:
    """The largest value in each bin of `adaptive_avg_pool`. NaN and ties behave as in `max_pool`."""
    x = jnp.asarray(x)
    # Columns before rows, so that a tie goes to the first maximum in reading order.
    for axis, count in reversed(list(enumerate(_sizes(x.shape, size), 1))):
        bins, real = _bins(x, axis, count)
        places = lax.broadcasted_iota(jnp.int32, real.shape, axis + 1)
        wins = places == jnp.argmax(bins, axis + 1, keepdims=True)
        x = jnp.where(wins, bins, 0).sum(axis + 1).astype(x.dtype)
    return x


def global_avg_pool(x: ArrayLike) -> Array:
    """The mean of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""
    (x,) = floating(x)
    return jnp.mean(x, range(1, 1 + len(_sizes(x.shape, 1))))


def global_max_pool(x: ArrayLike) -> Array:
    """The largest value of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""
    y = adaptive_max_pool(x, 1)
    return y.squeeze(range(1, y.ndim - 1))


def spatial_pyramid_pool(x: ArrayLike, levels: Sequence[PerAxis] = (1, 2, 4), *, mode: str = "max") -> Array:
    """Pool adaptively to each size in `levels`, by "max" or "avg", and join the flattened results.

    He et al., "Spatial Pyramid Pooling in Deep Convolutional Networks for Visual Recognition", 2014.

    >>> spatial_pyramid_pool(jnp.ones((2, 13, 9, 10))).shape
    (2, 210)
    """
    pools = {"max": adaptive_max_pool, "avg": adaptive_avg_pool}
    if mode not in pools:
        raise unknown("mode", mode, pools)
    if not isinstance(levels, Sequence) or not levels:
        raise JaxcnnError(f"levels={levels!r} must list one size or more, such as (1, 2, 4).")
    pooled = [pools[mode](x, level) for level in levels]
    return jnp.concatenate([y.reshape(y.shape[0], math.prod(y.shape[1:])) for y in pooled], axis=1)


def _sizes(shape: Shape, size: PerAxis) -> Shape:
    if 0 in spatial_shape(shape):
        raise ShapeError(f"got shape {shape} but needs at least one cell along each spatial axis.")
    return per_axis("size", size, len(shape) - 2)


def _bins(x: Array, axis: int, count: int) -> tuple[Array, np.ndarray]:
    """Split an axis into (bin, cell). A short bin repeats its last cell; the mask marks the real ones."""
    n, index = x.shape[axis], np.arange(count)[:, None]
    starts, ends = index * n // count, -(-(index + 1) * n // count)
    cells = starts + np.arange((ends - starts).max())
    if n % count:
        x = jnp.take(x, np.minimum(cells, ends - 1).ravel(), axis, mode="clip")
    real = (cells < ends).reshape(*[1] * axis, *cells.shape, *[1] * (x.ndim - axis - 1))
    return x.reshape(*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]), real
