"""Well-known arrangements of layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array, lax

from jaxcnn.checks import check_count
from jaxcnn.nn.activations import ReLU, Sigmoid
from jaxcnn.nn.combinators import Concat, Sequential
from jaxcnn.nn.composite import Composite, Run
from jaxcnn.nn.initialisers import Initialiser
from jaxcnn.nn.layer import Example, Layer, Tree, lists_to_tuples, require, single
from jaxcnn.nn.linear import Conv, Dense, DepthwiseConv
from jaxcnn.nn.normalisation import BatchNorm
from jaxcnn.nn.pooling import GlobalAvgPool, MaxPool
from jaxcnn.ops.operands import check_channels
from jaxcnn.window import Padding, PerAxis, per_axis


class _Recipe(Composite):
    """Settings that stand for a `Sequential` or a `Concat`. Replacing a child leaves that plain layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expand()  # the parts check their settings

    def expand(self) -> Composite:
        """The layer that these settings describe."""
        raise NotImplementedError

    @property
    def children(self) -> Mapping[str, Layer]:
        return self.expand().children

    def with_children(self, children: Mapping[str, Layer]) -> Any:
        return self if children == self.children else self.expand().with_children(children)

    def connect(self, x: Tree, run: Run) -> Tree:
        return self.expand().connect(x, run)


@dataclasses.dataclass(frozen=True)
class SeparableConv(_Recipe):
    """A `DepthwiseConv` named `depthwise`, then a 1×1 `Conv` named `pointwise`, which has the bias."""

    features: int
    window: PerAxis
    _: dataclasses.KW_ONLY
    multiplier: int = 1
    stride: PerAxis = 1
    padding: Padding = "same"
    dilation: PerAxis = 1
    pad_mode: str = "zeros"
    use_bias: bool = True
    kernel_init: str | Initialiser = "he_uniform"

    def expand(self) -> Composite:
        # No activation follows the first half, so it keeps the variance as it is.
        settings: dict[str, Any] = vars(self) | {"use_bias": False, "kernel_init": "lecun_uniform"}
        pointwise = Conv(settings.pop("features"), 1, use_bias=self.use_bias, kernel_init=self.kernel_init)
        return Sequential(depthwise=DepthwiseConv(**settings), pointwise=pointwise)


@dataclasses.dataclass(frozen=True)
class Inception(_Recipe):
    """Four branches, joined along the channels. Szegedy et al., "Going Deeper with Convolutions", 2015.

    Args:
        single: the features of a 1×1 convolution.
        small: the features of a 1×1 convolution and of the one, with the first of `windows`, that follows it.
        large: likewise, with the second of `windows`.
        pooled: the features of a 1×1 convolution after a 3×3 max pool.
        windows: torchvision's GoogLeNet has `(3, 3)`.
        norm: follows every convolution; with None, the convolutions have a bias.
        activation: follows every norm.
    """

    single: int
    small: tuple[int, int]
    large: tuple[int, int]
    pooled: int
    _: dataclasses.KW_ONLY
    windows: tuple[int, int] = (3, 5)
    norm: Layer | None = dataclasses.field(default_factory=BatchNorm)
    activation: Layer = dataclasses.field(default_factory=ReLU)

    def expand(self) -> Composite:
        def unit(features: int, window: int = 1) -> list[Layer]:
            norm = [] if self.norm is None else [self.norm]
            return [Conv(features, window, use_bias=not norm), *norm, self.activation]

        small, large, windows = (per_axis(n, getattr(self, n), 2) for n in ("small", "large", "windows"))
        return Concat(
            single=Sequential(*unit(self.single)),
            small=Sequential(*unit(small[0]), *unit(small[1], windows[0])),
            large=Sequential(*unit(large[0]), *unit(large[1], windows[1])),
            pooled=Sequential(MaxPool(3, stride=1, padding=1), *unit(self.pooled)),
        )


@dataclasses.dataclass(frozen=True)
class SqueezeExcite(Composite):
    """Scale each channel by `gate(expand(activation(reduce(mean of each channel))))`.

    `reduce` is a `Dense` layer to `hidden` features, by default a quarter of the channels, and `expand` is
    one back. Hu et al., "Squeeze-and-Excitation Networks", 2018.
    """

    hidden: int | None = None
    _: dataclasses.KW_ONLY
    activation: Layer = dataclasses.field(default_factory=ReLU)
    gate: Layer = dataclasses.field(default_factory=Sigmoid)

    def __post_init__(self) -> None:
        self._weigher(1)  # the parts check their settings

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self._weigher(single(x).shape[-1]).init(key, x)

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        check_channels(single(x).shape, require(params, "reduce")[0]["kernel"].shape[0])
        weights, state = self._weigher(x.shape[-1]).apply(params, state, x, train=train, key=key)
        return x * lax.expand_dims(weights, range(1, x.ndim - 1)), state

    def _weigher(self, channels: int) -> Sequential:
        hidden = max(channels // 4, 1) if self.hidden is None else self.hidden
        check_count("hidden", hidden)
        return Sequential(
            squeeze=GlobalAvgPool(),
            reduce=Dense(hidden),
            activation=self.activation,
            expand=Dense(channels),
            gate=self.gate,
        )


@dataclasses.dataclass(frozen=True)
class EfficientChannelAttention(Layer):
    """Scale each channel by the sigmoid of a convolution along the channels' means.

    Wang et al., "ECA-Net", 2020.
    """

    window: PerAxis = 3

    def __post_init__(self) -> None:
        lists_to_tuples(self)

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self._conv().init(key, (1, single(x).shape[-1], 1))

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        mixed, _ = self._conv().apply(params, {}, GlobalAvgPool()(single(x))[..., None])
        return x * Sigmoid()(mixed).reshape(x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]), state

    def _conv(self) -> Conv:
        return Conv(1, self.window, use_bias=False, kernel_init="lecun_uniform")
