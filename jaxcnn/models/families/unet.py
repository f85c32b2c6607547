"""U-Net, with padded convolutions and BatchNorm. Ronneberger et al., 2015."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, conv_norm
from jaxcnn.models.families.family import Family
from jaxcnn.nn.combinators import Around
from jaxcnn.nn.composite import Run


class Skip(Around):
    """The input, joined along the channels with the output of `body` cropped to the input's size."""

    def connect(self, x: Array, run: Run) -> Array:
        # Halving an odd side rounds up, so doubling it again gives one cell too many.
        y = self.body.connect(x, run)[:, *map(slice, x.shape[1:-1])]
        return jnp.concatenate([x, y], axis=-1)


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


FAMILY = Family(unet, {"unet": {}})
