"""The blocks that the MobileNets and EfficientNets are made of, and their names in timm."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxcnn import nn
from jaxcnn.errors import unknown
from jaxcnn.models.families.blocks import Layers, conv_norm, numbered, round_channels
from jaxcnn.models.families.family import number

TENSORFLOW: dict[str, Any] = {"same_padding": True, "eps": 1e-3}  # the options of weights ported from there
_KINDS = "inverted", "universal", "fused", "separable", "plain"


class Row(NamedTuple):
    """A stage. A tuple in place of a value gives one for each block, and its last for any further ones.

    | kind | convolutions |
    |---|---|
    | inverted | 1×1 to the hidden channels unless it has them, depthwise, 1×1 |
    | universal | depthwise if `before`, 1×1, depthwise if `window`, 1×1 |
    | fused | a full one to the hidden channels, 1×1 |
    | separable | depthwise, 1×1 with an activation |
    | plain | a full one |
    """

    expansion: Any  # the hidden channels, over the input's
    channels: Any
    depth: int
    window: Any
    stride: int  # of the first block
    kind: str = "inverted"
    excite: bool | None = None  # whether it has squeeze-and-excite; by default, as its family has
    skip: bool = True  # whether a block that keeps its shape adds its input
    activation: nn.Layer | None = None  # in place of the model's
    before: Any = 0  # the window of a first depthwise convolution
    expands: int | None = None  # the channels that `expansion` multiplies, in place of the input's


def rows(stages: Iterable[Sequence[Any]]) -> list[Row]:
    """Stages that may be written as plain tuples or lists."""
    return [Row(*stage) for stage in stages]


@dataclasses.dataclass(frozen=True)
class Design:
    """What all the blocks of a model share. `excite` makes a gate from its input and hidden channels."""

    activation: nn.Layer
    width: float = 1.0
    eps: float = 1e-5
    same_padding: bool = False
    excite: Callable[[int, int, nn.Layer], nn.Layer] | None = None
    least: float = 0.9
    antialias: nn.Layer | None = None

    def scaled(self, channels: int) -> int:
        """Channels at this width."""
        return round_channels(channels * self.width, self.least)

    def backbone(self, channels: int, stages: Iterable[Row]) -> Layers:
        """A stem with that many channels, and the stages."""
        plain = dataclasses.replace(self, antialias=None)
        stem, built = nn.Sequential(**plain.unit(channels, 3, self.activation, stride=2)), []
        for row in stages:
            blocks = []
            for index in range(row.depth):
                own = Row(*(_of_block(index, value) for value in row))
                blocks.append(self._block(channels, own._replace(stride=1) if index else own))
                channels = self.scaled(own.channels)
            built.append(nn.Sequential(**numbered("block", blocks)))
        return {"stem": stem, **numbered("stage", built, 1)}

    def top(self, channels: int) -> Layers:
        """The last 1×1 convolution, if it has any channels, and the pooling."""
        top: Layers = {"top": nn.Sequential(**self.unit(channels, 1, self.activation))} if channels else {}
        return top | {"pool": nn.GlobalAvgPool()}

    def unit(
        self, features: int, window: int, act: nn.Layer | None, suffix: int | str = "", **settings: Any
    ) -> Layers:
        """A convolution, its norm and any activation."""
        if self.antialias is not None and settings.get("stride", 1) > 1:
            layers = self.unit(features, window, act, suffix, **settings | {"stride": 1})
            return layers | {"antialias": self.antialias}
        padding = "same" if self.same_padding else window // 2
        return conv_norm(
            features, window, act, suffix, nn.BatchNorm(eps=self.eps), padding=padding, **settings
        )

    def _block(self, channels: int, row: Row) -> nn.Layer:
        if row.kind not in _KINDS:
            raise unknown("kind of block", row.kind, _KINDS)
        act, out = self.activation if row.activation is None else row.activation, self.scaled(row.channels)
        hidden = round_channels((self.scaled(row.expands) if row.expands else channels) * row.expansion)
        layers = self.unit(channels, row.before, None, 0, groups=channels) if row.before else {}
        if row.kind in ("fused", "plain"):
            layers |= self.unit(hidden if row.kind == "fused" else out, row.window, act, 1, stride=row.stride)
        else:
            if row.kind == "universal" or hidden != channels:
                layers |= self.unit(hidden, 1, act, 1)
            if row.window:
                layers |= self.unit(hidden, row.window, act, 2, stride=row.stride, groups=hidden)
        if row.excite and self.excite:
            layers["excite"] = self.excite(channels, hidden, act)
        if row.kind != "plain":
            layers |= self.unit(out, 1, act if row.kind == "separable" else None, 3)
        adds = row.skip and row.kind != "separable" and row.stride == 1 and channels == out
        return nn.Residual(nn.Sequential(**layers)) if adds else nn.Sequential(**layers)


def _of_block(index: int, value: Any) -> Any:
    return value[min(index, len(value) - 1)] if isinstance(value, tuple | list) else value


def excite_by_input(channels: int, hidden: int, activation: nn.Layer) -> nn.Layer:
    """MnasNet's and EfficientNet's gate, whose width is a quarter of the block's input's."""
    return nn.SqueezeExcite(channels // 4, activation=activation)


# By the numbers of the convolutions that a block has.
_CONVS = {
    (1, 2, 3): ("conv_pw", "conv_dw", "conv_pwl"),
    (2, 3): ("conv_dw", "conv_pw"),
    (1, 3): ("conv_exp", "conv_pwl"),
    (1,): ("conv",),
}
_ENDS = {
    **{"stem/conv": "conv_stem", "stem/norm": "bn1", "top/conv": "conv_head", "top/norm": "bn2"},
    **{"hidden": "conv_head", "norm": "norm_head", "head": "classifier"},
}


def timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    """timm's name for a layer of a model that is made of these blocks."""
    match path:
        case ["top", layer] if "hidden" in model.children:  # there, timm counts it as a stage
            stages = sum(name.startswith("stage") for name in model.children)
            return f"blocks.{stages}.0.{'conv' if layer == 'conv' else 'bn1'}"
        case [stage, block, "excite", layer]:
            return f"{timm_block(stage, block)}.se.conv_{layer}"
        case [stage, block, layer]:
            convs = tuple(number(name) for name in model[stage][block].children if name.startswith("conv"))
            position = convs.index(number(layer))
            name = _CONVS[convs][position] if layer.startswith("conv") else f"bn{position + 1}"
            return f"{timm_block(stage, block)}.{name}"
    return _ENDS["/".join(path)]


def timm_block(stage: str, block: str) -> str:
    """timm's name for a block."""
    return f"blocks.{number(stage) - 1}.{number(block)}"
