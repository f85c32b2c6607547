"""MobileNetV4, in its forms without attention. Qin et al., 2024."""

from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, with_stochastic_depth
from jaxcnn.models.families.family import Family, Options, Timm, number
from jaxcnn.models.families.inverted_residual import Design, Row, rows, timm_block, timm_module


def _universal(channels: int, *blocks: tuple[int, int, int]) -> Row:
    """A stage from each block's two depthwise windows, where 0 leaves one out, and its expansion."""
    before, window, expansion = zip(*blocks, strict=True)
    return Row(expansion, channels, len(blocks), window, 2, "universal", before=before)


SMALL = (
    Row(1, 32, 2, (3, 1), 2, "plain", skip=False),
    Row(1, (96, 64), 2, (3, 1), 2, "plain", skip=False),
    _universal(96, (5, 5, 3), *[(0, 3, 2)] * 4, (3, 0, 4)),
    _universal(128, (3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)),
)
MEDIUM = (
    Row(4, 48, 1, 3, 2, "fused"),
    _universal(80, (3, 5, 4), (3, 3, 2)),
    _universal(160, (3, 5, 6), (3, 3, 4), (3, 3, 4), (3, 5, 4), (3, 3, 4), (3, 0, 4), (0, 0, 2), (3, 0, 4)),
    _universal(
        *(256, (5, 5, 6), (5, 5, 4), (3, 5, 4), (3, 5, 4), (0, 0, 4), (3, 0, 4)),
        *((3, 5, 2), (5, 5, 4), (0, 0, 4), (0, 0, 4), (5, 0, 2)),
    ),
)
LARGE = (
    Row(4, 48, 1, 3, 2, "fused"),
    _universal(96, (3, 5, 4), (3, 3, 4)),
    _universal(192, (3, 5, 4), *[(3, 3, 4)] * 3, (3, 5, 4), *[(5, 3, 4)] * 5, (3, 0, 4)),
    _universal(512, *[(5, window, 4) for window in (5, 5, 5, 5, 0, 3, 0, 0, 3, 5, 0, 0, 0)]),
)


def mobilenet_v4(
    num_classes: int = 1000,
    width: float = 1.0,
    stages: Sequence[Sequence[Any]] = SMALL,
    dropout: float = 0.2,
    stochastic_depth: float = 0.0,
    stem_width: int = 32,
    antialias: nn.Layer | None = None,
) -> nn.Sequential:
    """Universal inverted bottlenecks, and a hidden layer with a norm after the pooling.

    Args:
        width: multiplies the channel counts, other than the stem's.
        stages: a `Row` for each.
        antialias: a layer that halves the image, in place of the blocks' strides.
    """
    design = Design(nn.ReLU(), width, antialias=antialias)
    model = nn.Sequential(
        **design.backbone(stem_width, rows(stages)),
        **design.top(design.scaled(960)),
        hidden=nn.Dense(1280, use_bias=False),
        norm=nn.BatchNorm(),
        act=nn.ReLU(),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case [stage, block, layer] if _is_universal(model[stage][block].children):
            part = ("dw_start", "pw_exp", "dw_mid", "pw_proj")[number(layer)]
            return f"{timm_block(stage, block)}.{part}.{'conv' if layer.startswith('conv') else 'bn'}"
    return timm_module(model, path)


def _is_universal(layers: Any) -> bool:
    return "conv3" in layers and layers["conv1"].window == 1


VARIANTS: dict[str, Options] = {
    "mobilenetv4_conv_small_050": {"width": 0.5},
    "mobilenetv4_conv_small": {},
    "mobilenetv4_conv_medium": {"stages": MEDIUM},
    "mobilenetv4_conv_blur_medium": {"stages": MEDIUM, "antialias": nn.BlurPool(pad_mode="zeros")},
    "mobilenetv4_conv_large": {"stages": LARGE, "stem_width": 24},
    "mobilenetv4_conv_aa_large": {"stages": LARGE, "stem_width": 24, "antialias": nn.AvgPool(2)},
}
FAMILY = Family(mobilenet_v4, timm=Timm(VARIANTS, _timm_module))
