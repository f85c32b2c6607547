"""MobileNetV2 (Sandler et al., 2018) and MobileNetV3 (Howard et al., 2019)."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, conv_norm, numbered
from jaxcnn.models.families.inverted_residual import Row, backbone, block, round_channels

V2: Sequence[Row] = (
    (1, 16, 1, 3, 1),
    (6, 24, 2, 3, 2),
    (6, 32, 3, 3, 2),
    (6, 64, 4, 3, 2),
    (6, 96, 3, 3, 1),
    (6, 160, 3, 3, 2),
    (6, 320, 1, 3, 1),
)

# Each block's expansion, then channels out, window, first block's stride, squeeze-and-excite, hard swish.
V3Row = tuple[Sequence[float], int, int, int, bool, bool]
V3_SMALL: Sequence[V3Row] = (
    ((1,), 16, 3, 2, True, False),
    ((72 / 16, 88 / 24), 24, 3, 2, False, False),
    ((4, 6, 6), 40, 5, 2, True, True),
    ((3, 3), 48, 5, 1, True, True),
    ((6, 6, 6), 96, 5, 2, True, True),
)


def mobilenet_v2(
    num_classes: int = 1000, width: float = 1.0, stages: Sequence[Row] = V2, dropout: float = 0.2
) -> nn.Sequential:
    """Inverted residual blocks with ReLU6. `width` multiplies the channel counts."""
    return nn.Sequential(
        **backbone(stages, width, nn.ReLU6()),
        top=nn.Sequential(**conv_norm(round_channels(1280 * max(width, 1)), 1, nn.ReLU6())),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )


def mobilenet_v3(
    num_classes: int = 1000, width: float = 1.0, stages: Sequence[V3Row] = V3_SMALL, dropout: float = 0.2
) -> nn.Sequential:
    """Inverted residual blocks with squeeze-and-excite and hard swish. `width` multiplies the channels."""
    channels = 16 if width < 0.75 else round_channels(16 * width)
    stem = nn.Sequential(**conv_norm(channels, 3, nn.HardSwish(), stride=2))
    body = []
    for expansions, base, window, stride, excited, swish in stages:
        blocks, out = [], round_channels(base * width)
        act = nn.HardSwish() if swish else nn.ReLU()
        for index, expansion in enumerate(expansions):
            hidden = round_channels(channels * expansion)
            excite = nn.SqueezeExcite(round_channels(hidden / 4), gate=nn.HardSigmoid()) if excited else None
            blocks.append(block(channels, hidden, out, window, 1 if index else stride, act, excite))
            channels = out
        body.append(nn.Sequential(**numbered("block", blocks)))
    return nn.Sequential(
        stem=stem,
        **numbered("stage", body, 1),
        top=nn.Sequential(**conv_norm(round_channels(576 * width), 1, nn.HardSwish())),
        pool=nn.GlobalAvgPool(),
        hidden=nn.Dense(1024),
        act=nn.HardSwish(),
        **classifier(num_classes, dropout),
    )
