"""U-Net, with padded convolutions and BatchNorm. Ronneberger et al., 2015."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax.numpy as jnp

from jaxcnn import nn
from jaxcnn.models.blocks import Layers, conv_norm
from jaxcnn.nn.combinators import Combinator
from jaxcnn.ops.fusion import Chain


@dataclasses.dataclass(frozen=True)
class Skip(Combinator):
    """The input, joined along the channels with the output of `body` cropped to the input's size."""

    body: nn.Sequential

    def __post_init__(self) -> None:
        if not isinstance(self.body, nn.Sequential):
            object.__setattr__(self, "body", nn.Sequential(self.body))

    @property
    def children(self) -> Mapping[str, nn.Layer]:
        return self.body.children

    def with_children(self, children: Mapping[str, nn.Layer]) -> Self:
        return type(self)(self.body.with_children(children))

    def connect(self, x: Chain, run: Callable[[str, Chain], Chain]) -> Chain:
        value = x.value()
        # Halving an odd side rounds up, so doubling it again gives one cell too many.
        y = self.body.connect(Chain(value), run).value()[:, *map(slice, value.shape[1:-1])]
        return Chain(jnp.concatenate([value, y], axis=-1))


def unet(num_classes: int = 2, widths: Sequence[int] = (32, 64, 128, 256)) -> nn.Sequential:
    """Outputs for every pixel of an image or volume of any size. Each width is a level at half the size."""
    return nn.Sequential(**_level(*widths), head=nn.Conv(num_classes, 1, kernel_init="lecun_uniform"))


def _level(width: int, *deeper: int) -> Layers:
    convs = nn.Sequential(**conv_norm(width, 3, nn.ReLU(), 1), **conv_norm(width, 3, nn.ReLU(), 2))
    if not deeper:
        return {"encoder": convs}
    inner = nn.Sequential(
        pool=nn.MaxPool(2, ceil_mode=True), **_level(*deeper), up=nn.ConvTranspose(width, 2, stride=2)
    )
    return {"encoder": convs, "inner": Skip(inner), "decoder": convs}
