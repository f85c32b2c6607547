"""Convolutions and dense layers."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.checks import check_count
from jaxcnn.errors import ShapeError
from jaxcnn.nn.initialisers import Initialiser, initialise, initialiser
from jaxcnn.nn.layer import BuiltIn, Tree, require
from jaxcnn.ops.convolution import MATRIX_PRODUCT, Convolution, flipped, with_padding
from jaxcnn.ops.fusion import Chain
from jaxcnn.ops.operands import floating
from jaxcnn.ops.pointwise import per_channel
from jaxcnn.window import Padding, PerAxis, Shape, per_axis, spatial_shape


@dataclasses.dataclass(frozen=True)
class Weighted(BuiltIn):
    """A layer with a kernel and, unless `use_bias` is false, a bias. It computes in its input's dtype."""

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: str | Initialiser = "he_uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("features", self.features)
        initialiser(self.kernel_init)

    def kernel_shape(self, shape: Shape) -> Shape:
        """The kernel's shape for an input of this shape."""
        raise NotImplementedError

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        bias = {"bias": jnp.zeros(self.features, jnp.float32)} if self.use_bias else {}
        return {"kernel": initialise(self.kernel_init, key, self.kernel_shape(x.shape)), **bias}, {}

    def operands(self, params: Tree, x: Array) -> tuple[Array, Array]:
        """The input and the kernel in one dtype."""
        (x,) = floating(x)
        return x, jnp.asarray(require(params, "kernel")[0], x.dtype)

    def biased(self, params: Tree, y: Chain) -> Chain:
        """The output with its bias."""
        if not self.use_bias:
            return y
        return dataclasses.replace(y, bias=per_channel(y.type, bias=require(params, "bias")[0])[0])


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(_Sliding):
    """A convolution to `features` channels, in as many dimensions as its input has; see `ops.conv`."""

    pad_mode: str = "zeros"
    flip: bool = False

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        (kernel,) = require(params, "kernel")
        op = Convolution.over(x.shape, kernel.shape, self.stride, self.padding, self.dilation, self.groups)
        if self.pad_mode != "zeros":
            op, padded = with_padding(op, x.value(), self.pad_mode)
            x = Chain(padded)
        return self.biased(params, x.convolve(op, flipped(kernel) if self.flip else kernel, train)), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvTranspose(_Sliding):
    """A transposed convolution to `features` channels; see `ops.conv_transpose`."""

    output_padding: PerAxis = 0

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        # Drawn as a convolution's kernel, so that the initialiser sees which side is the input.
        params, state = super().create(key, x)
        *window, inputs, _ = params["kernel"].shape
        kernel = params["kernel"].reshape(*window, inputs, self.groups, -1).swapaxes(-1, -3)
        if isinstance(self.kernel_init, str) and self.kernel_init not in ops.filters.NAMES:
            # A stride spreads the taps over that many outputs, so each output sums fewer of them.
            kernel *= math.prod(map(min, window, per_axis("stride", self.stride, len(window)))) ** 0.5
        return params | {"kernel": kernel.reshape(*window, -1, x.shape[-1])}, state

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        names = "stride", "padding", "output_padding", "dilation", "groups"
        y = ops.conv_transpose(*self.operands(params, x.value()), **{n: getattr(self, n) for n in names})
        return self.biased(params, Chain(y)), state


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(BuiltIn):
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
        super().__post_init__()
        check_count("multiplier", self.multiplier)
        initialiser(self.kernel_init)

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        return self._conv(x.shape[-1]).create(key, x)

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        channels = require(params, "kernel")[0].shape[-1] // self.multiplier
        return self._conv(channels).extend(params, state, x, train, key)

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

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        (kernel,) = require(params, "kernel")
        if x.shape[-1] != kernel.shape[0]:
            raise ShapeError(
                f"got shape {x.shape} but needs a last axis of size {kernel.shape[0]}. Use inputs of the "
                "size that init saw, or nn.GlobalAvgPool in place of nn.Flatten to take any size."
            )
        if len(x.shape) != 2:
            return self.biased(params, Chain(jnp.matmul(*self.operands(params, x.value())))), state
        return self.biased(params, x.convolve(MATRIX_PRODUCT, kernel, train)), state
