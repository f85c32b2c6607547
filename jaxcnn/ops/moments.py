"""The mean and the variance of each channel.

A float32 near 1e4 has steps of 1e-3, so moments are three vectors: a rough mean, the true mean's offset from
it, and the variance.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.ops.operands import by_example, precise, real, spread
from jaxcnn.ops.primitive import Arrays, Op, Sparse


def moments(x: ArrayLike) -> tuple[Array, Array]:
    """The mean and the (biased) variance of each channel, in float32 or better.

    The variance is taken about the mean, so it stays right, and never negative, when the mean is large.

    >>> [m.tolist() for m in moments(jnp.array([[9999.0], [10001.0]]))]
    [[10000.0], [1.0]]
    """
    x = real(x)
    mean, offset, variance = Differentiable()(x, *Moments()(x))
    return mean + offset, variance


def moments_over(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The moments over some axes, which they keep, in two passes."""
    x = precise(x)
    mean = lax.stop_gradient(x.mean(axes, keepdims=True))
    offset, square = (x - mean).mean(axes, keepdims=True), jnp.square(mean - x).mean(axes, keepdims=True)
    return mean, offset, _variance(offset, square)


def _variance(mean: Array, square: Array) -> Array:
    variance = square - jnp.square(mean)
    return jnp.where(variance < 0, 0, variance)  # by rounding


def moments_in_float64(x: Array, axes: tuple[int, ...]) -> Arrays:
    """The moments in one pass, and with one exchange between devices, from sums with digits to spare."""
    with jax.enable_x64():
        # As one reduction, since two in float64 would not fit the shared memory of one GPU kernel.
        wide = x.astype(jnp.float64)[..., None, :]
        is_square = lax.broadcasted_iota(jnp.int32, (*[1] * (x.ndim - 1), 2, 1), x.ndim - 1) == 1
        mean, square = jnp.unstack((wide * jnp.where(is_square, wide, 1)).mean(axes), axis=-2)
        rough = mean.astype(x.dtype)
        return [rough, (mean - rough).astype(x.dtype), _variance(mean, square).astype(x.dtype)]


def merged(moments: Arrays, axis: int) -> Arrays:
    """The moments of a whole, from those of its equal parts, which lie along an axis that is kept."""
    mean, offset, variance = moments
    rough = lax.stop_gradient((mean + offset).mean(axis, keepdims=True))
    distance = mean - rough + offset
    offset, square = (v.mean(axis, keepdims=True) for v in (distance, variance + jnp.square(distance)))
    return rough, offset, _variance(offset, square)


def merged_over_devices(moments: Arrays, axis: Any) -> Arrays:
    """Likewise where each device along a mesh's axis has one part."""
    return [moment[0] for moment in merged(jnp.unstack(lax.all_gather(jnp.stack(moments), axis), axis=1), 0)]


@dataclasses.dataclass(frozen=True)
class Moments(Op):
    """x -> each channel's moments, over the batch or `per_example`. They have no derivative by themselves.

    `about_zero` says that the program asked for plain sums of squares, so an accelerator need do no better.
    """

    per_example: bool = False
    about_zero: bool = False

    def define(self, *args: Array) -> Arrays:
        x, axes = precise(args[0]), self._axes(args[0])
        if self.about_zero:
            mean = x.mean(axes)
            return jnp.zeros_like(mean), mean, jnp.square(x).mean(axes) - jnp.square(mean)
        return lax.platform_dependent(
            x, cuda=lambda x: moments_in_float64(x, axes), default=self.define_for_cpu
        )

    def define_for_cpu(self, *args: Array) -> Arrays:
        axes = self._axes(args[0])
        return [moment.squeeze(axes) for moment in moments_over(args[0], axes)]

    def result_types(self, *types: Any) -> Sequence[Any]:
        return jax.make_jaxpr(self.define_for_cpu)(*types).out_avals

    def batched(self, *types: Any) -> Sequence[bool]:
        return [True]

    def joined(self, shares: Arrays, axis: Any) -> Arrays:
        return merged_over_devices(shares, axis)

    def kernel(self, *args: Array) -> Arrays:
        return by_example(kernels.moments, self.per_example)(args[0])

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return self(*args), [None] * 3

    def _axes(self, x: Array) -> tuple[int, ...]:
        return tuple(range(self.per_example, x.ndim - 1))


@dataclasses.dataclass(frozen=True)
class Differentiable(Op):
    """(x, its moments) -> those moments, now with their derivative by `x`."""

    def define(self, *args: Array) -> Arrays:
        return args[1:]

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        x, results = args[0], self(*args)
        if tangents[0] is None:
            return results, [None] * 3
        axes, change = tuple(range(results[0].ndim - 1, x.ndim - 1)), precise(tangents[0])
        count = math.prod(x.shape[axis] for axis in axes)
        centred = precise(x) - spread(results[0], x.ndim) - spread(results[1], x.ndim)
        return results, [None, change.sum(axes) / count, (centred * change).sum(axes) * 2 / count]
