"""Fusion: collect the steps from a convolution to a pool, and run them in few passes over memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn import kernels
from jaxcnn.ops.convolution import Convolution, prepare
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.operands import floating
from jaxcnn.ops.pointwise import Moments, Pointwise, moments, per_channel
from jaxcnn.ops.pooling import max_pool
from jaxcnn.ops.primitive import Arrays, Op, Sparse, chosen_backend
from jaxcnn.window import Shape, Window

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

    In training, `x` may first go through the end of the chain `before`. Any step may be absent.
    Each method adds one; where that would be out of order, it computes what it has and starts a new chain.
    """

    x: Array
    conv: tuple[Convolution, Array] | None = None
    bias: Array | None = None
    norm: tuple[Array, ...] | None = None  # mean, variance, scale, bias
    residual: Array | None = None
    pointwise: Pointwise = dataclasses.field(default_factory=Pointwise)
    before: tuple[Pointwise, list[Array]] | None = None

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
        if self.conv is None or self.before is not None or self.pointwise.pool is not None:
            return self.pointwise(*floating(self._convolved()[0]), *self._pointwise_args())[0]
        op, kernel = self.conv
        return ConvolutionAndPointwise(op, self.pointwise)(self.x, kernel, *self._pointwise_args())[0]

    def convolve(self, kernel: Array, train: bool, pad_mode: str, **settings: Any) -> Self:
        """Start a new chain with `ops.conv`.

        A gradient needs the array between a convolution and its norm, but not the one after the activation.
        So in training that one is never stored: the next convolution computes it as it reads.
        """
        defer = train and self._has_pointwise_steps and self.residual is None and pad_mode == "zeros"
        (x,) = floating(self._convolved()[0] if defer else self.value())
        op, x, kernel = prepare(x, jnp.asarray(kernel, x.dtype), pad_mode=pad_mode, **settings)
        return type(self)(x, (op, kernel), before=(self.pointwise, self._pointwise_args()) if defer else None)

    def normalise(self, mean: Array, variance: Array, scale: Array, bias: Array, eps: float) -> Self:
        """Add BatchNorm with stored statistics."""
        chain = self._before_norm()
        norm = per_channel(chain.type, mean=mean, variance=variance, scale=scale, bias=bias)
        if chain.bias is not None:
            norm[0] = norm[0] - chain.bias
        return dataclasses.replace(chain, bias=None, norm=tuple(norm), pointwise=Pointwise(eps))

    def scale(self, scale: Array) -> Self:
        """Multiply each channel."""
        zeros = jnp.zeros_like(scale)
        return self.normalise(zeros, zeros + 1, scale, zeros, eps=0)

    def normalise_by_batch(self, scale: Array, bias: Array, eps: float) -> tuple[Self, Array, Array]:
        """Add BatchNorm with the batch's own mean and variance, and return those too."""
        chain = self._before_norm()
        x, *measured = chain._convolved(measure=True)  # a bias only moves the mean, so it is never added
        mean, variance = measured or moments(lax.stop_gradient(x))
        norm = (mean, variance, *per_channel(x, scale=scale, bias=bias))
        result = type(self)(x, norm=norm, pointwise=Pointwise(eps, own_moments=True))
        return result, mean if chain.bias is None else mean + lax.stop_gradient(chain.bias), variance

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
        if self._has_pointwise_steps and commutes and never_empty:
            return dataclasses.replace(
                self, pointwise=dataclasses.replace(self.pointwise, pool=window)
            ).value()
        return max_pool(
            self.value(), window.size, stride=window.stride, padding=window.padding, dilation=window.dilation
        )

    @property
    def _open_to_residual(self) -> bool:
        return self.residual is None and self.pointwise.activation == "identity"

    @property
    def _has_pointwise_steps(self) -> bool:
        return self.bias is not None or self.norm is not None or not self._open_to_residual

    def _before_norm(self) -> Self:
        return self if self.norm is None and self._open_to_residual else type(self)(self.value())

    def _convolved(self, measure: bool = False) -> Arrays:
        if self.conv is None:
            return [self.x]
        (op, kernel), (pointwise, args) = self.conv, self.before or (None, [])
        fused = PointwiseAndConvolution(pointwise, op, measure) if pointwise or measure else op
        return fused(self.x, kernel, *args)

    def _pointwise_args(self) -> list[Array]:
        norm = self.norm
        if norm is None:
            zeros = jnp.zeros(self.shape[-1], jnp.promote_types(self.x.dtype, jnp.float32))
            norm = zeros, zeros + 1, zeros + 1, zeros if self.bias is None else self.bias
        return [*norm] if self.residual is None else [*norm, self.residual]


@dataclasses.dataclass(frozen=True)
class ConvolutionAndPointwise(Op):
    """Both in one pass. Differentiation takes them apart, since it needs the array between them."""

    conv: Convolution
    pointwise: Pointwise

    def define(self, *args: Array) -> Arrays:
        return self.pointwise.define(*self.conv.define(*args[:2]), *args[2:])

    def differentiable(self, *args: Array) -> Arrays:
        return self.pointwise(*self.conv(*args[:2]), *args[2:])

    def kernel(self, *args: Array) -> Arrays:
        epilogue = self.pointwise.epilogue(*args[2:])
        return kernels.conv(args[0], args[1], self.conv.window, self.conv.groups, epilogue)


@dataclasses.dataclass(frozen=True)
class PointwiseAndConvolution(OpWithGradient):
    """(x, kernel, the pointwise op's vectors) -> conv(pointwise(x)); if `measure`, its moments are notes."""

    pointwise: Pointwise | None
    conv: Convolution
    measure: bool

    def define(self, *args: Array) -> Arrays:
        (y,) = self.differentiable(*args)
        return [y, *Moments().define(y)] if self.measure else [y]

    def differentiable(self, *args: Array) -> Arrays:
        x, kernel, *vectors = args
        return self.conv(self.pointwise(x, *vectors)[0] if self.pointwise else x, kernel)

    def kernel(self, *args: Array) -> Arrays:
        x, kernel, *vectors = args
        epilogue = self.pointwise and self.pointwise.epilogue(*vectors)
        window, groups = self.conv.window, self.conv.groups
        return kernels.conv(x, kernel, window, groups, epilogue, before=True, measure=self.measure)

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        x, kernel, *vectors = args
        epilogue = self.pointwise and self.pointwise.epilogue(*vectors)
        window, groups = self.conv.window, self.conv.groups
        d_kernel = kernels.conv_kernel_grad(x, cotangent, window, groups, epilogue)
        *found, zero = kernels.conv_input_grad(cotangent, kernel, window, groups, epilogue and (x, epilogue))
        if moving[0]:  # unless an update in place must follow this last use of the kernel, XLA copies it
            d_kernel += zero
        if self.pointwise:
            found = self.pointwise.gradient_before_activation(
                [x, *vectors], [], found[0], found[1], spends_x=False
            )
        return [found[0], d_kernel, *found[1:]]
