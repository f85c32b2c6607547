"""What follows a convolution, channel by channel: bias, BatchNorm, a residual and an activation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.operands import floating, precise
from jaxcnn.ops.pooling import window_max
from jaxcnn.ops.primitive import Arrays, Op, Sparse
from jaxcnn.window import Shape, Window

# The activations that the kernels can apply on the way.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "silu": jax.nn.silu,
    "hard_swish": lambda x: x * jax.nn.relu6(x + 3) / 6,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


def moments(x: ArrayLike) -> tuple[Array, Array]:
    """The mean and the (biased) variance of each channel, in float32 or better.

    The variance is taken about the mean, so it stays right, and never negative, when the mean is large.

    >>> [m.tolist() for m in moments(jnp.array([[9999.0], [10001.0]]))]
    [[10000.0], [1.0]]
    """
    mean, offset, variance = Moments()(*floating(x))
    return mean + offset, variance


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
    (x,) = floating(x)
    if (mean is None) != (variance is None):
        raise JaxcnnError("give both mean and variance, or neither to use the batch's own.")
    if mean is None and x.size == 0:  # the moments of nothing would make the weights' gradients NaN
        mean = variance = jnp.ones(x.shape[-1])
    vectors = per_channel(x, scale=scale, bias=bias)
    if mean is None or variance is None:
        return Pointwise(eps, own_moments=True)(x, *Moments()(lax.stop_gradient(x)), *vectors)[0]
    mean, variance = per_channel(x, mean=mean, variance=variance)
    return Pointwise(eps)(x, mean, jnp.zeros_like(mean), variance, *vectors)[0]


def per_channel(x: Array | jax.ShapeDtypeStruct, **vectors: ArrayLike) -> list[Array]:
    """The vectors in float32 or better, provided that each has one entry per channel of `x`."""
    for name, vector in vectors.items():
        shape: Shape = jnp.shape(vector)
        if shape != x.shape[-1:]:
            hint = " It looks channels-first: use jnp.moveaxis(x, 1, -1)." if shape == x.shape[1:2] else ""
            raise ShapeError(f"got shape {x.shape}, but {name} needs a last axis of size {shape}.{hint}")
    return [jnp.asarray(vector, jnp.promote_types(x.dtype, jnp.float32)) for vector in vectors.values()]


def moments_over(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """A rough mean, the true mean's offset from it, and the variance. All keep their axes.

    A float32 near 1e4 has steps of 1e-3, so a mean is subtracted in those two parts.
    """
    x = precise(x)
    mean = lax.stop_gradient(x.mean(axes, keepdims=True))
    offset = (x - mean).mean(axes, keepdims=True)
    return mean, offset, jnp.square(x - mean - offset).mean(axes, keepdims=True)


def pooled(moments: Arrays, group: int) -> Arrays:
    """Each channel's `Moments` about the mean of its run of `group` channels, with that run's variance."""
    if group == 1:
        return moments
    mean, offset, variance = moments
    distance = mean - _group_mean(mean, group) + offset
    distance -= _group_mean(distance, group)
    return mean, offset - distance, _group_mean(variance + jnp.square(distance), group)


def _group_mean(vector: Array, group: int) -> Array:
    return vector if group == 1 else vector.reshape(-1, group).mean(1).repeat(group)


@dataclasses.dataclass(frozen=True)
class Moments(Op):
    """x -> the results of `moments_over`, for each channel."""

    def define(self, *args: Array) -> Arrays:
        return [moment.ravel() for moment in moments_over(args[0], tuple(range(args[0].ndim - 1)))]

    def kernel(self, *args: Array) -> Arrays:
        return kernels.moments(args[0])


@dataclasses.dataclass(frozen=True)
class Pointwise(OpWithGradient):
    """(x, mean, offset, variance, scale, bias[, residual]) -> pool(activation(normalised x + residual)).

    With `own_moments`, those are the moments of `x`, `pooled` by `group`: the kernels take them as given, and
    the definition derives them again so that it has the right derivatives. With `pool`, there is no residual
    and the activation never decreases, so the kernels pool first and normalise only the winners.
    """

    eps: float = 0.0
    own_moments: bool = False
    group: int = 1
    activation: str = "identity"
    pool: Window | None = None

    def define(self, *args: Array) -> Arrays:
        x, mean, offset, variance, scale, bias, *residual = args
        if self.own_moments:
            mean, offset, variance = pooled(Moments().define(x), self.group)
        gain = scale * lax.rsqrt(variance + self.eps)
        mean, offset, gain, bias = (lax.expand_dims(v, range(x.ndim - 1)) for v in (mean, offset, gain, bias))
        y = (x.astype(gain.dtype) - mean - offset) * gain + bias
        y = sum((r.astype(gain.dtype) for r in residual), y)
        y = ACTIVATIONS[self.activation](y).astype(x.dtype)
        if self.pool is None:
            return [y]
        y = window_max(y, self.pool)
        return y, jnp.zeros_like(y), jnp.zeros_like(y, jnp.float32)

    def epilogue(self, *args: Array) -> "kernels.Epilogue":
        """This op, for a kernel to apply; `args` are those after `x`."""
        mean, offset, variance, scale, bias, *residual = args
        gain = scale * lax.rsqrt(variance + self.eps)
        return kernels.Epilogue(mean, gain, bias - offset * gain, next(iter(residual), None), self.activation)

    def kernel(self, *args: Array) -> Arrays:
        x, epilogue = args[0], self.epilogue(*args[1:])
        if self.pool is None:
            return [kernels.pointwise(x, epilogue)]
        return kernels.max_pool(x, self.pool, epilogue)

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        x = notes[0] if notes else args[0]
        inner, sums = kernels.activation_grad(x, cotangent, self.epilogue(*args[1:]))
        return self.gradient_before_activation(args, notes, inner, sums, spends_x=True)

    def gradient_before_activation(
        self, args: Arrays, notes: Arrays, inner: Array, sums: Array, spends_x: bool
    ) -> Sparse:
        """Every cotangent, from that before the activation and its sums, plain and weighted by `x - mean`."""
        x, mean, offset, variance, _, _, *residual = args
        gain, precision, (total, weighted) = self.epilogue(*args[1:]).gain, 1 / (variance + self.eps), sums
        weighted -= offset * total
        d_mean, d_variance = -gain * total, -0.5 * gain * precision * weighted
        through_moments = None
        if self.own_moments:
            count = x.size // x.shape[-1]
            slope, shift = (_group_mean(d, self.group) / count for d in (2 * d_variance, d_mean))
            through_moments = kernels.MomentsGrad(x, mean, slope, shift - offset * slope)
            d_mean = d_variance = jnp.zeros_like(mean)
        if self.pool is None:
            d_x = kernels.normalise_grad(inner, gain, through_moments, spends_x)
        else:
            d_x = kernels.max_pool_grad(inner, notes[1], self.pool, gain, through_moments)
        d_scale = weighted * jnp.sqrt(precision)
        return [d_x, d_mean, d_mean, d_variance, d_scale, total, *[inner] * len(residual)]
