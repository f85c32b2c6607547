"""EfficientNet. Tan and Le, 2019."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, conv_norm, with_stochastic_depth
from jaxcnn.models.families.inverted_residual import Row, backbone, round_channels

B0: Sequence[Row] = (
    (1, 16, 1, 3, 1),
    (6, 24, 2, 3, 2),
    (6, 40, 2, 5, 2),
    (6, 80, 3, 3, 2),
    (6, 112, 3, 5, 1),
    (6, 192, 4, 5, 2),
    (6, 320, 1, 3, 1),
)


def efficientnet(
    num_classes: int = 1000,
    width: float = 1.0,
    stages: Sequence[Row] = B0,
    dropout: float = 0.2,
    stochastic_depth: float = 0.0,
) -> nn.Sequential:
    """Inverted residual blocks with squeeze-and-excite and SiLU. `width` multiplies the channel counts."""

    def excite(channels: int) -> nn.Layer:
        return nn.SqueezeExcite(channels // 4, activation=nn.SiLU())

    model = nn.Sequential(
        **backbone(stages, width, nn.SiLU(), excite),
        top=nn.Sequential(**conv_norm(round_channels(1280 * width), 1, nn.SiLU())),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)
