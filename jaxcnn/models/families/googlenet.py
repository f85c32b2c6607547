"""GoogLeNet, as torchvision builds it, without auxiliary heads. Szegedy et al., 2015."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, conv_norm, numbered
from jaxcnn.models.families.family import Family

# For each block, the channels of: 1×1; 1×1 then 3×3; 1×1 then 3×3; pool then 1×1.
STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def googlenet(
    num_classes: int = 1000,
    width: float = 1.0,
    stages: Sequence[Sequence[Sequence[int]]] = STAGES,
    dropout: float = 0.2,
) -> nn.Sequential:
    """A stem, then stages of inception blocks. `width` multiplies every channel count."""
    norm, pool = nn.BatchNorm(eps=1e-3), nn.MaxPool(3, stride=2, ceil_mode=True)

    def scaled(channels: int) -> int:
        return max(1, round(channels * width))

    def block(channels: Sequence[int]) -> nn.Layer:
        single, a, b, c, d, pooled = map(scaled, channels)
        return nn.Inception(single, (a, b), (c, d), pooled, windows=(3, 3), norm=norm)

    stem = nn.Sequential(
        **conv_norm(scaled(64), 7, nn.ReLU(), 1, norm, stride=2),
        pool=pool,
        **conv_norm(scaled(64), 1, nn.ReLU(), 2, norm),
        **conv_norm(scaled(192), 3, nn.ReLU(), 3, norm),
    )
    body = [
        nn.Sequential(
            pool=pool if index < 2 else nn.MaxPool(2, ceil_mode=True), **numbered("block", map(block, stage))
        )
        for index, stage in enumerate(stages)
    ]
    return nn.Sequential(
        stem=stem, **numbered("stage", body, 1), pool=nn.GlobalAvgPool(), **classifier(num_classes, dropout)
    )


FAMILY = Family(googlenet, {"googlenet": {}})
