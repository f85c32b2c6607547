"""Convolutions and dense layers."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.checks import check_count
from jaxcnn.errors import ShapeError
from jaxcnn.nn.initialisers import Initialiser, initialise, initialiser
from jaxcnn.nn.layer import Example, Layer, Tree, lists_to_tuples, require, single
from jaxcnn.ops.operands import floating, per_channel, spread
from jaxcnn.window import Padding, PerAxis, Shape, per_axis, spatial_shape


@dataclasses.dataclass(frozen=True)
class Weighted(Layer):
    """A layer with a kernel and, unless `use_bias` is false, a bias. It computes in its input's dtype."""

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: str | Initialiser = "he_uniform"

    def __post_init__(self) -> None:
        lists_to_tuples(self)
        check_count("features", self.features)
        initialiser(self.kernel_init)

    def kernel_shape(self, shape: Shape) -> Shape:
        """The kernel's shape for an input of this shape."""
        raise NotImplementedError

    def multiply(self, x: Array, kernel: Array) -> Array:
        """The output without its bias."""
        raise NotImplementedError

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        bias = {"bias": jnp.zeros(self.features, jnp.float32)} if self.use_bias else {}
        return {"kernel": initialise(self.kernel_init, key, self.kernel_shape(single(x).shape)), **bias}, {}

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        (x,) = floating(single(x))
        y = self.multiply(x, jnp.asarray(require(params, "kernel")[0], x.dtype))
        if self.use_bias:
            (bias,) = per_channel(y, bias=require(params, "bias")[0])
            y += spread(bias, y.ndim).astype(y.dtype)
        return y, state


@dataclasses.dataclass(frozen=True)
class _Sliding(Weighted):
    window: PerAxis
    _: dataclasses.KW_ONLY
    stride: PerAxis = 1
    padding: Padding = "same"
    dilation: PerAxis = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("groups", self.groups)

    def kernel_shape(self, shape: Shape) -> Shape:
        window = per_axis("window", self.window, len(spatial_shape(shape)))
        if shape[-1] % self.groups or self.features % self.groups:
            raise ShapeError(
                f"got shape {shape} and features={self.features}, but needs both channel counts "
                f"to be multiples of groups={self.groups}."
            )
        return *window, shape[-1] // self.groups, self.features

    @property
    def _geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(_Sliding):
    """A convolution to `features` channels, in as many dimensions as its input has; see `ops.conv`."""

    pad_mode: str = "zeros"
    flip: bool = False

    def multiply(self, x: Array, kernel: Array) -> Array:
        return ops.conv(x, kernel, **self._geometry, pad_mode=self.pad_mode, flip=self.flip)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvTranspose(_Sliding):
    """A transposed convolution to `features` channels; see `ops.conv_transpose`."""

    output_padding: PerAxis = 0

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        # Drawn as a convolution's kernel, so that the initialiser sees which side is the input.
        params, state = super().init(key, x)
        *window, inputs, _ = params["kernel"].shape
        kernel = params["kernel"].reshape(*window, inputs, self.groups, -1).swapaxes(-1, -3)
        if isinstance(self.kernel_init, str) and self.kernel_init not in ops.filters.NAMES:
            # A stride spreads the taps over that many outputs, so each output sums fewer of them.
            kernel *= (
                math.prod(map(min, window, per_axis("stride", self.stride, len(window)), strict=True)) ** 0.5
            )
        return params | {"kernel": kernel.reshape(*window, -1, x.shape[-1])}, state

    def multiply(self, x: Array, kernel: Array) -> Array:
        return ops.conv_transpose(x, kernel, **self._geometry, output_padding=self.output_padding)


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Layer):
    """A `Conv` with a group per input channel, which gives each channel `multiplier` filters of its own."""

    window: PerAxis
    _: dataclasses.KW_ONLY
    multiplier: int = 1
    stride: PerAxis = 1
    padding: Padding = "same"
    dilation: PerAxis = 1
    pad_mode: str = "zeros"
    use_bias: bool = True
    kernel_init: str | Initialiser = "he_uniform"

    def __post_init__(self) -> None:
        lists_to_tuples(self)
        check_count("multiplier", self.multiplier)
        initialiser(self.kernel_init)

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self._conv(single(x).shape[-1]).init(key, x)

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        channels = require(params, "kernel")[0].shape[-1] // self.multiplier
        return self._conv(channels).apply(params, state, x)

    def _conv(self, channels: int) -> Conv:
        settings = dict(vars(self))
        return Conv(channels * settings.pop("multiplier"), groups=channels, **settings)


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """`x @ kernel + bias` along the last axis."""

    _: dataclasses.KW_ONLY
    kernel_init: str | Initialiser = "lecun_uniform"

    def kernel_shape(self, shape: Shape) -> Shape:
        return shape[-1], self.features

    def multiply(self, x: Array, kernel: Array) -> Array:
        if x.shape[-1] != kernel.shape[0]:
            raise ShapeError(
                f"got shape {x.shape} but needs a last axis of size {kernel.shape[0]}. Use inputs of the "
                "size that init saw, or nn.GlobalAvgPool in place of nn.Flatten to take any size."
            )
        return x @ kernel
