"""Residual networks. He et al., 2015."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, classifier, conv_norm, numbered


def resnet(
    num_classes: int = 1000,
    depths: Sequence[int] = (2, 2, 2, 2),
    widths: Sequence[int] = (64, 128, 256, 512),
    bottleneck: bool = False,
    stem_width: int | None = None,
    small_images: bool = False,
    dropout: float = 0.0,
) -> nn.Sequential:
    """A stem, then stages of residual blocks. Each stage after the first halves the image.

    Args:
        depths: the number of blocks in each stage.
        widths: the channels of each stage's 3×3 convolutions.
        bottleneck: 1×1, 3×3, 1×1 blocks that put out four times the width, with the stride on the 3×3.
        stem_width: the stem's channels; by default the first width.
        small_images: a 3×3 stem that keeps the resolution, in place of one that divides it by four.
    """
    channels = stem_width or widths[0]
    if small_images:
        stem = nn.Sequential(**conv_norm(channels, 3, nn.ReLU()))
    else:
        pool = nn.MaxPool(3, stride=2, padding=1)
        stem = nn.Sequential(**conv_norm(channels, 7, nn.ReLU(), stride=2), pool=pool)
    stages: list[nn.Layer] = []
    for depth, width in zip(depths, widths, strict=True):
        blocks: Layers = {}
        for index in range(depth):
            stride = 2 if stages and index == 0 else 1
            blocks[f"block{index}"], channels = _block(channels, width, stride, bottleneck)
            blocks[f"act{index}"] = nn.ReLU()
        stages.append(nn.Sequential(**blocks))
    return nn.Sequential(
        stem=stem, **numbered("stage", stages, 1), pool=nn.GlobalAvgPool(), **classifier(num_classes, dropout)
    )


def _block(channels: int, width: int, stride: int, bottleneck: bool) -> tuple[nn.Layer, int]:
    out = 4 * width if bottleneck else width
    silent = nn.BatchNorm(scale_init=0.0)  # each block starts as the identity
    if bottleneck:
        body = conv_norm(width, 1, nn.ReLU(), 1) | conv_norm(width, 3, nn.ReLU(), 2, stride=stride)
        body |= conv_norm(out, 1, None, 3, silent)
    else:
        body = conv_norm(width, 3, nn.ReLU(), 1, stride=stride) | conv_norm(out, 3, None, 2, silent)
    same_shape = stride == 1 and channels == out
    shortcut = None if same_shape else nn.Sequential(**conv_norm(out, 1, stride=stride))
    return nn.Residual(nn.Sequential(**body), shortcut), out
