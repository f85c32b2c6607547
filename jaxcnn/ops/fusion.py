"""Fusion: collect the steps from a convolution to a pool, and run them in few passes over memory."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.errors import ShapeError
from jaxcnn.ops.convolution import Convolution
from jaxcnn.ops.fused import PointwiseAndConvolution, Stages
from jaxcnn.ops.operands import floating
from jaxcnn.ops.pointwise import Moments, Pointwise, per_channel, pooled
from jaxcnn.ops.pooling import max_pool
from jaxcnn.ops.primitive import Arrays, chosen_backend
from jaxcnn.window import Shape, Window, per_axis

NEVER_DECREASING = ("identity", "relu", "relu6")


def without_rounding_on_cpu(function: Callable[[Array], Any], x: Array) -> Any:
    """`function(x)`. The kernels compute in float32, so there a 16-bit input is widened once for them all."""
    if x.dtype not in (jnp.bfloat16, jnp.float16) or chosen_backend() != "kernels":
        return function(x)
    function = jax.jit(function)  # traced once, for its types and as a branch
    types = jax.eval_shape(function, x)

    def widened(x: Array) -> Any:
        return jax.tree.map(lambda y, t: y.astype(t.dtype), function(x.astype(jnp.float32)), types)

    return lax.platform_dependent(x, cpu=widened, default=function)


@dataclasses.dataclass(frozen=True)
class Chain:
    """An array that is not computed yet: `activation(normalise(conv(x) + bias) + residual)`.

    `x` may first go through the steps of another chain, `before`. Any step may be absent. Each method adds
    one; where that would be out of order, it computes what it has and starts a new chain.
    """

    x: Array
    conv: tuple[Convolution, Array] | None = None
    bias: Array | None = None
    norm: Arrays | None = None  # the vectors of a `Pointwise`; without a `conv`, some may be per example
    residual: Array | None = None
    pointwise: Pointwise = dataclasses.field(default_factory=Pointwise)
    before: "Chain | None" = None
    train: bool = False

    @property
    def shape(self) -> Shape:
        if self.conv is None:
            return self.x.shape
        op, kernel = self.conv
        return self.x.shape[0], *op.window.output, kernel.shape[-1]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.x.dtype)

    def value(self) -> Array:
        """Run the steps."""
        if not self._has_pointwise_steps:
            return self._convolved()[0]
        if self.conv is not None and not self.train and self.pointwise.pool is None:
            ops, args = zip(*self._stages(), strict=True)
            return Stages(ops, tuple(map(len, args)))(self.x, *itertools.chain(*args))[0]
        args = *floating(self._convolved()[0]), *self._vectors(), *self._residuals
        if not self._is_per_example:
            return self.pointwise(*args)[0]
        return jax.vmap(self.pointwise, [0 if arg.ndim > 1 else None for arg in args])(*args)[0]

    def convolve(self, op: Convolution, kernel: Array, train: bool) -> Self:
        """Start a new chain with a convolution, which may compute the end of this one as it reads.

        A gradient needs the array between a convolution and its norm, but not the one after the activation,
        so in training that one is never stored. Without a gradient, nor is a 1×1 convolution's output that
        goes into a depthwise one.
        """
        before = None
        if self._has_pointwise_steps and self.residual is None and not self._is_per_example:
            if train:
                (x,) = floating(self._convolved()[0])
                before = dataclasses.replace(self, x=x, conv=None, before=None)
            elif self.conv and not self.before and self.conv[0].feeds(op, kernel.shape):
                before = self
        (x,) = floating(before.x if before else self.value())
        return type(self)(x, (op, jnp.asarray(kernel, x.dtype)), before=before, train=train)

    def normalise(self, mean: Array, variance: Array, scale: Array, bias: Array, eps: float) -> Self:
        """Add BatchNorm with stored statistics."""
        chain = self._before_norm()
        mean, *rest = per_channel(chain.type, mean=mean, variance=variance, scale=scale, bias=bias)
        offset = jnp.zeros_like(mean) if chain.bias is None else -chain.bias
        return dataclasses.replace(chain, bias=None, norm=(mean, offset, *rest), pointwise=Pointwise(eps))

    def scale(self, scale: Array) -> Self:
        """Multiply each channel. Without a convolution, `scale` may have a row for each example."""
        zeros = jnp.zeros(scale.shape[-1], scale.dtype)
        chain = self.normalise(zeros, zeros + 1, zeros, zeros, eps=0)
        *moments, _, bias = chain._vectors()
        return dataclasses.replace(chain, norm=(*moments, jnp.asarray(scale, bias.dtype), bias))

    def normalise_by_batch(self, scale: Array, bias: Array, eps: float) -> tuple[Self, Array, Array]:
        """Add BatchNorm with the batch's own mean and variance, and return those too."""
        chain = self._before_norm()
        x, *measured = chain._convolved(measure=True)  # a bias only moves the mean, so it is never added
        mean, offset, variance = measured or Moments()(*floating(lax.stop_gradient(x)))
        norm = (mean, offset, variance, *per_channel(x, scale=scale, bias=bias))
        result = type(self)(x, norm=norm, pointwise=Pointwise(eps, own_moments=True))
        return result, mean + offset + (0 if chain.bias is None else lax.stop_gradient(chain.bias)), variance

    def normalise_by_group(self, scale: ArrayLike, bias: ArrayLike, groups: int, eps: float) -> Self:
        """Add `ops.group_norm`, which is BatchNorm on each example, with channels that share moments."""
        (x,) = floating(self.value())
        vectors = per_channel(x, scale=scale, bias=bias)
        if x.ndim < 2 or x.shape[-1] % per_axis("groups", groups, 1)[0]:
            raise ShapeError(f"got shape {x.shape} but needs a batch with a multiple of {groups=} channels.")
        group = x.shape[-1] // groups
        moments = jax.vmap(lambda x: pooled(Moments()(x), group))(lax.stop_gradient(x))
        return type(self)(x, norm=(*moments, *vectors), pointwise=Pointwise(eps, True, group))

    def add(self, residual: Array) -> Self:
        """Add an array of the same shape."""
        has_steps = self.conv is not None or self.norm is not None
        if has_steps and self._open_to_residual and residual.dtype == self.x.dtype:
            return dataclasses.replace(self, residual=residual)
        return type(self)(self.value() + residual)

    def activate(self, name: str) -> Self:
        """Add one of `pointwise.ACTIVATIONS`."""
        chain = self if self.pointwise.activation == "identity" else type(self)(self.value())
        return dataclasses.replace(chain, pointwise=dataclasses.replace(chain.pointwise, activation=name))

    def max_pool(self, window: Window) -> Array:
        """End the chain with a max pool."""
        pads = zip(window.padding, window.size, window.dilation, strict=True)
        never_empty = all(max(pair) < size and dilation == 1 for pair, size, dilation in pads)
        commutes = self.residual is None and self.pointwise.activation in NEVER_DECREASING
        if self._has_pointwise_steps and commutes and never_empty and not self._is_per_example:
            pooling = dataclasses.replace(self.pointwise, pool=window)
            return dataclasses.replace(self, pointwise=pooling).value()
        return max_pool(
            self.value(), window.size, stride=window.stride, padding=window.padding, dilation=window.dilation
        )

    @property
    def _open_to_residual(self) -> bool:
        return self.residual is None and self.pointwise.activation == "identity"

    @property
    def _has_pointwise_steps(self) -> bool:
        return self.bias is not None or self.norm is not None or not self._open_to_residual

    @property
    def _is_per_example(self) -> bool:
        return any(vector.ndim > 1 for vector in self.norm or ())

    @property
    def _residuals(self) -> list[Array]:
        return [] if self.residual is None else [self.residual]

    def _before_norm(self) -> Self:
        return self if self.norm is None and self._open_to_residual else type(self)(self.value())

    def _convolved(self, measure: bool = False) -> Arrays:
        if self.conv is None:
            return [self.x]
        (op, kernel), before = self.conv, self.before
        if before and not before.conv:
            return PointwiseAndConvolution(before.pointwise, op, measure)(self.x, kernel, *before._vectors())
        fused = PointwiseAndConvolution(None, op, measure) if self.train or measure else op
        return fused(before.value() if before else self.x, kernel)

    def _stages(self) -> list[tuple[Any, Arrays]]:
        assert self.conv is not None
        own = [(self.conv[0], [self.conv[1]]), (self.pointwise, [*self._vectors(), *self._residuals])]
        return (self.before._stages() if self.before else []) + own

    def _vectors(self) -> list[Array]:
        if self.norm is not None:
            return list(self.norm)
        zeros = jnp.zeros(self.shape[-1], jnp.promote_types(self.x.dtype, jnp.float32))
        return [zeros, zeros, zeros + 1, zeros + 1, zeros if self.bias is None else self.bias]
