"""The block that MobileNetV2, MobileNetV3 and EfficientNet are made of."""

from collections.abc import Callable, Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, conv_norm, numbered

Row = tuple[float, int, int, int, int]  # expansion, channels out, blocks, window, first block's stride


def round_channels(channels: float) -> int:
    """The nearest multiple of 8 that loses at most a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


def block(
    channels: int, hidden: int, out: int, window: int, stride: int, act: nn.Layer, excite: nn.Layer | None
) -> nn.Layer:
    """Expand to `hidden` channels, filter each, weigh them with `excite`, and project to `out`."""
    layers = {} if hidden == channels else conv_norm(hidden, 1, act, 1)
    layers |= conv_norm(hidden, window, act, 2, stride=stride, groups=hidden)
    if excite is not None:
        layers["excite"] = excite
    body = nn.Sequential(**layers, **conv_norm(out, 1, None, 3))
    return nn.Residual(body) if stride == 1 and channels == out else body


def backbone(
    rows: Sequence[Row], width: float, act: nn.Layer, excite: Callable[[int], nn.Layer] | None = None
) -> Layers:
    """A stem and a stage for each row. `excite` makes a block's gate from its input channels."""
    channels = round_channels(32 * width)
    stem = nn.Sequential(**conv_norm(channels, 3, act, stride=2))
    stages = []
    for expansion, base, depth, window, first_stride in rows:
        blocks, out = [], round_channels(base * width)
        for stride in [first_stride] + [1] * (depth - 1):
            gate = excite(channels) if excite else None
            blocks.append(
                block(channels, round_channels(channels * expansion), out, window, stride, act, gate)
            )
            channels = out
        stages.append(nn.Sequential(**numbered("block", blocks)))
    return {"stem": stem, **numbered("stage", stages, 1)}
