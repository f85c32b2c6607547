"""ConvNeXt. Liu et al., 2022."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, numbered, with_stochastic_depth

_NORM = nn.LayerNorm(eps=1e-6)


def convnext(
    num_classes: int = 1000,
    depths: Sequence[int] = (3, 3, 9, 3),
    widths: Sequence[int] = (96, 192, 384, 768),
    dropout: float = 0.0,
    stochastic_depth: float = 0.0,
) -> nn.Sequential:
    """4×4 patches, then stages of blocks. Each stage after the first begins by halving the image."""
    stages: list[nn.Layer] = []
    for depth, width in zip(depths, widths, strict=True):
        down = {"norm": _NORM, "conv": nn.Conv(width, 2, stride=2, padding="valid")} if stages else {}
        stages.append(nn.Sequential(**down, **numbered("block", [_block(width)] * depth)))
    model = nn.Sequential(
        stem=nn.Sequential(conv=nn.Conv(widths[0], 4, stride=4, padding="valid"), norm=_NORM),
        **numbered("stage", stages, 1),
        pool=nn.GlobalAvgPool(),
        norm=_NORM,
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


def _block(width: int) -> nn.Layer:
    body = nn.Sequential(
        conv1=nn.Conv(width, 7, groups=width),
        norm=_NORM,
        conv2=nn.Conv(4 * width, 1),
        act=nn.GELU(),
        conv3=nn.Conv(width, 1),
        gain=nn.LayerScale(1e-6),
    )
    return nn.Residual(body)
