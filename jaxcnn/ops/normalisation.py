"""Norms that treat each example alone. They work in float32 or better and return their input's dtype."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.ops.fusion import Chain
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.operands import floating, precise
from jaxcnn.ops.pointwise import moments_over, per_channel
from jaxcnn.ops.primitive import Arrays, Sparse
from jaxcnn.window import per_axis


def group_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, groups: int, eps: float = 1e-5) -> Array:
    """Standardise each of `groups` runs of channels over all its cells, then scale and shift each channel.

    With a group per channel this is instance norm. Wu and He, "Group Normalization", 2018.
    """
    return Chain(jnp.asarray(x)).normalise_by_group(scale, bias, groups, eps).value()


def layer_norm(x: ArrayLike, scale: ArrayLike, bias: ArrayLike, *, eps: float = 1e-5) -> Array:
    """Standardise the channels of each cell, then scale and shift each channel.

    Ba et al., "Layer Normalization", 2016.

    >>> layer_norm(jnp.array([[9999.0, 10001.0]]), jnp.ones(2), jnp.zeros(2), eps=0).round(5).tolist()
    [[-1.0, 1.0]]
    """
    (x,) = floating(x)
    return LayerNorm(eps)(x, *per_channel(x, scale=scale, bias=bias))[0]


def local_response_norm(
    x: ArrayLike, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """`x / (k + alpha / size * sum(x ** 2)) ** beta`, summing over the `size` nearest channels.

    The settings mean what PyTorch's do. Krizhevsky et al., "ImageNet Classification with Deep Convolutional
    Neural Networks", 2012.
    """
    (x,), (size,) = floating(x), per_axis("size", size, 1)
    squares = jnp.pad(jnp.square(precise(x)), [*[(0, 0)] * (x.ndim - 1), (size // 2, (size - 1) // 2)])
    energy = sum(squares[..., start : start + x.shape[-1]] for start in range(size))
    return (x * (k + alpha / size * energy) ** -beta).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class LayerNorm(OpWithGradient):
    eps: float

    def define(self, *args: Array) -> Arrays:
        x, *vectors = args
        mean, offset, variance = moments_over(x, (x.ndim - 1,))
        scale, bias = (lax.expand_dims(vector, range(x.ndim - 1)) for vector in vectors)
        standard = (precise(x) - mean - offset) * lax.rsqrt(variance + self.eps)
        return [(standard * scale + bias).astype(x.dtype)]

    def kernel(self, *args: Array) -> Arrays:
        return [kernels.layer_norm(*args, self.eps)]

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        return kernels.layer_norm_grad(args[0], args[1], cotangent, self.eps)
