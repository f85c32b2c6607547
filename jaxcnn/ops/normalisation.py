"""Norms. They work in float32 or better and return their input's dtype."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.ops.epilogue import Affine, Epilogue
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.moments import Moments, merged, moments_over
from jaxcnn.ops.operands import per_channel, precise, real, spread
from jaxcnn.ops.primitive import Arrays, Sparse
from jaxcnn.window import per_axis


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, with one entry of each per channel.

    Without `mean` and `variance` it uses the `moments` of `x`, as in training, and the gradient flows through
    them. Ioffe and Szegedy, "Batch Normalization", 2015.
    """
    x = real(x)
    if (mean is None) != (variance is None):
        raise JaxcnnError("give both mean and variance, or neither to use the batch's own.")
    if mean is None and x.size == 0:  # the moments of nothing would make the weights' gradients NaN
        mean = variance = jnp.ones(x.shape[-1])
    if mean is None or variance is None:
        return normalise_by_batch(x, scale, bias, eps)[0]
    return Epilogue(StoredNorm(eps))(
        x, *per_channel(x, scale=scale, bias=bias, mean=mean, variance=variance)
    )[0]


def normalise_by_batch(x: Array, scale: ArrayLike, bias: ArrayLike, eps: float) -> tuple[Array, Array, Array]:
    """`batch_norm` by the batch's own mean and variance; and those, for running averages, as constants."""
    x = real(x)
    vectors, (mean, offset, variance) = per_channel(x, scale=scale, bias=bias), Moments()(x)
    return Epilogue(BatchNorm(eps))(x, mean, offset, variance, *vectors)[0], mean + offset, variance


def group_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, groups: int, eps: float = 1e-5) -> Array:
    """Standardise each of `groups` runs of channels over all its cells, then scale and shift each channel.

    With a group per channel this is instance norm. Wu and He, "Group Normalization", 2018.
    """
    x = real(x)
    vectors = per_channel(x, scale=scale, bias=bias)
    if x.ndim < 2 or x.shape[-1] % per_axis("groups", groups, 1)[0]:
        raise ShapeError(f"got shape {x.shape} but needs a batch with a multiple of {groups=} channels.")
    return Epilogue(GroupNorm(eps, groups), per_example=True)(x, *Moments(per_example=True)(x), *vectors)[0]


def layer_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, eps: float = 1e-5) -> Array:
    """Standardise the channels of each cell, then scale and shift each channel.

    Ba et al., "Layer Normalization", 2016.

    >>> layer_norm(jnp.array([[9999.0, 10001.0]]), jnp.ones(2), jnp.zeros(2), eps=0).round(5).tolist()
    [[-1.0, 1.0]]
    """
    x = real(x)
    return LayerNorm(eps)(x, *per_channel(x, scale=scale, bias=bias))[0]


def local_response_norm(
    x: ArrayLike, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """`x / (k + alpha / size * sum(x ** 2)) ** beta`, summing over the `size` nearest channels.

    The settings mean what PyTorch's do. Krizhevsky et al., "ImageNet Classification with Deep Convolutional
    Neural Networks", 2012.
    """
    x, (size,) = real(x), per_axis("size", size, 1)
    squares = jnp.pad(jnp.square(precise(x)), [*[(0, 0)] * (x.ndim - 1), (size // 2, (size - 1) // 2)])
    energy = sum(squares[..., start : start + x.shape[-1]] for start in range(size))
    return (x * (k + alpha / size * energy) ** -beta).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class StoredNorm(Affine):
    """The vectors are a scale, a bias, a mean and a variance."""

    eps: float
    name = "stored norm"

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        scale, bias, mean, variance = vectors
        return mean, scale * lax.rsqrt(variance + self.eps), bias


@dataclasses.dataclass(frozen=True)
class BatchNorm(Affine):
    """The vectors are the moments, a scale and a bias."""

    eps: float
    name, measures = "batch norm", True

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        mean, offset, variance, scale, bias = vectors
        gain = scale * lax.rsqrt(variance + self.eps)
        return mean, gain, bias - offset * gain


@dataclasses.dataclass(frozen=True)
class GroupNorm(Affine):
    """BatchNorm on each example, with channels that share moments."""

    eps: float
    groups: int
    name, measures = "group norm", True

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        batch, channels = vectors[0].shape
        shape = batch, self.groups, channels // self.groups
        shared = merged([v.reshape(shape) for v in vectors[:3]], 2)
        moments = (jnp.broadcast_to(v, shape).reshape(batch, channels) for v in shared)
        return BatchNorm(self.eps).coefficients(*moments, *(v[None] for v in vectors[3:]))


@dataclasses.dataclass(frozen=True)
class LayerNorm(OpWithGradient):
    eps: float

    def define(self, *args: Array) -> Arrays:
        x, *vectors = args
        mean, offset, variance = moments_over(x, (x.ndim - 1,))
        scale, bias = (spread(vector, x.ndim) for vector in vectors)
        standard = (precise(x) - mean - offset) * lax.rsqrt(variance + self.eps)
        return [(standard * scale + bias).astype(x.dtype)]

    def batched(self, *types: Any) -> Sequence[bool]:
        return True, False, False

    def kernel(self, *args: Array) -> Arrays:
        return [kernels.layer_norm(args[0], args[1], args[2], self.eps)]

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        return kernels.layer_norm_grad(args[0], args[1], cotangent, self.eps)
