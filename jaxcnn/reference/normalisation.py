"""Norms. Batch, group and layer norm differ only in which values share a mean and a variance."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def moments(x: ArrayLike) -> tuple[Array, Array]:
    """The mean and the variance of each channel."""
    rows = jnp.asarray(x).reshape(-1, jnp.shape(x)[-1])
    mean = rows.mean(axis=0)
    # Subtracting first matters: mean(x ** 2) - mean ** 2 loses every digit when the mean is large.
    return mean, ((rows - mean[None]) ** 2).mean(axis=0)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """A mean and a variance for each channel, shared by the whole batch."""
    x = jnp.asarray(x)
    if mean is None or variance is None:
        mean, variance = moments(x)
    return _rescale((x - _spread(mean, x)) / jnp.sqrt(_spread(variance, x) + eps), scale, bias)


def group_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, groups: int, eps: float = 1e-5) -> Array:
    """A mean and a variance for each group of channels in each example."""
    x = jnp.asarray(x)
    parts = [_standardise(part, tuple(range(1, x.ndim)), eps) for part in jnp.split(x, groups, axis=-1)]
    return _rescale(jnp.concatenate(parts, axis=-1), scale, bias)


def layer_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, eps: float = 1e-5) -> Array:
    """A mean and a variance for each cell."""
    return _rescale(_standardise(jnp.asarray(x), (-1,), eps), scale, bias)


def local_response_norm(
    x: ArrayLike, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """Divide each channel by a power of the energy in the `size` channels around it."""
    x = jnp.asarray(x)
    channels = np.arange(x.shape[-1])
    first = channels - size // 2
    is_neighbour = (channels[:, None] >= first) & (channels[:, None] < first + size)
    return x / (k + alpha * (x**2 @ is_neighbour.astype(x.dtype)) / size) ** beta


def _standardise(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    deviation = x - x.mean(axes, keepdims=True)
    return deviation / jnp.sqrt((deviation**2).mean(axes, keepdims=True) + eps)


def _rescale(x: Array, scale: ArrayLike, bias: ArrayLike) -> Array:
    return x * _spread(scale, x) + _spread(bias, x)


def _spread(vector: ArrayLike, x: Array) -> Array:
    """A value per channel, repeated for every cell of `x`."""
    return jnp.broadcast_to(vector, x.shape)
