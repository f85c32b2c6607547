"""MobileNet (Howard et al., 2017), MobileNetV2 (Sandler et al., 2018) and the searched nets like it."""

from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, round_channels
from jaxcnn.models.families.family import Family, Options, Timm
from jaxcnn.models.families.inverted_residual import Design, Row, excite_by_input, rows, timm_module

V2 = (
    (1, 16, 1, 3, 1),
    (6, 24, 2, 3, 2),
    (6, 32, 3, 3, 2),
    (6, 64, 4, 3, 2),
    (6, 96, 3, 3, 1),
    (6, 160, 3, 3, 2),
    (6, 320, 1, 3, 1),
)


def mobilenet(
    num_classes: int = 1000,
    width: float = 1.0,
    stages: Sequence[Sequence[Any]] = V2,
    dropout: float = 0.2,
    stem_width: int | None = None,
    top_width: int | None = None,
    activation: nn.Layer = nn.ReLU6(),  # noqa: B008 (layers are immutable)
    eps: float = 1e-5,
) -> nn.Sequential:
    """Inverted residual blocks with ReLU6.

    Args:
        width: multiplies the channel counts.
        stages: a `Row` for each, or its first five values.
        stem_width, top_width: the channels of the first and last convolution, in place of scaled ones.
            With a `top_width` of 0, the pooling follows the stages.
    """
    design = Design(activation, width, eps, excite=excite_by_input)
    return nn.Sequential(
        **design.backbone(stem_width or design.scaled(32), rows(stages)),
        **design.top(round_channels(1280 * max(width, 1)) if top_width is None else top_width),
        **classifier(num_classes, dropout),
    )


def _deeper(width: float, *depths: int) -> Options:
    stages = tuple(row._replace(depth=depth) for row, depth in zip(rows(V2), depths, strict=True))
    return {"width": width, "stages": stages, "stem_width": 32, "top_width": 1280}


def _searched(*stages: Sequence[Any]) -> Options:
    return {"stages": stages, "top_width": 1280, "activation": nn.ReLU()}


_V1: Options = {
    "stages": tuple(
        Row(1, channels, depth, 3, stride, "separable")
        for channels, depth, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
    ),
    "top_width": 0,
}
_MNASNET_B1 = _searched(
    *(V2[0], (3, 24, 3, 3, 2), (3, 40, 3, 5, 2), (6, 80, 3, 5, 2)),
    *((6, 96, 2, 3, 1), (6, 192, 4, 5, 2), V2[-1]),
)
_MNASNET_A1 = _searched(
    *(V2[0], (6, 24, 2, 3, 2), Row(3, 40, 3, 5, 2, excite=True), (6, 80, 4, 3, 2)),
    *(Row(6, 112, 2, 3, 1, excite=True), Row(6, 160, 3, 5, 2, excite=True), V2[-1]),
)
_MNASNET_SMALL = _searched(
    *((1, 8, 1, 3, 1), (3, 16, 1, 3, 2), (6, 16, 2, 3, 2), Row(6, 32, 4, 5, 2, excite=True)),
    *(Row(6, 32, 3, 3, 1, excite=True), Row(6, 88, 3, 5, 2, excite=True), (6, 144, 1, 3, 1)),
)
_FBNET_C = _searched(
    *((1, 16, 1, 3, 1, "universal"), ((6, 1), 24, 3, 3, 2, "universal"), ((6, 3, 6), 32, 4, (5, 5, 5, 3), 2)),
    *(((6, 3, 6), 64, 4, 5, 2), ((6, 6, 6, 3), 112, 4, 5, 1), (6, 184, 4, 5, 2), (6, 352, 1, 3, 1)),
)
_SINGLE_PATH = _searched(
    *(V2[0], (3, 24, 3, 3, 2), ((6, 3), 40, 4, (5, 3), 2), ((6, 3), 80, 4, (5, 3), 2)),
    *(((6, 3), 96, 4, 5, 1), (6, 192, 4, 5, 2), V2[-1]),
)

VARIANTS: dict[str, Options] = {
    "mobilenetv1_100": _V1,
    "mobilenetv1_100h": _V1 | {"top_width": 1024},
    "mobilenetv1_125": _V1 | {"width": 1.25},
    "mobilenetv2_035": {"width": 0.35},
    "mobilenetv2_050": {"width": 0.5},
    "mobilenetv2_075": {"width": 0.75},
    "mobilenetv2_100": {},
    "mobilenetv2_140": {"width": 1.4},
    "mobilenetv2_110d": _deeper(1.1, 1, 3, 4, 5, 4, 4, 1),
    "mobilenetv2_120d": _deeper(1.2, 1, 3, 5, 6, 5, 5, 1),
    "mnasnet_100": _MNASNET_B1,
    "mnasnet_small": _MNASNET_SMALL | {"stem_width": 8},
    "semnasnet_075": _MNASNET_A1 | {"width": 0.75},
    "semnasnet_100": _MNASNET_A1,
    "fbnetc_100": _FBNET_C | {"stem_width": 16, "top_width": 1984, "eps": 1e-3},
    "spnasnet_100": _SINGLE_PATH,
}
FAMILY = Family(mobilenet, {"mobilenet_v2": {}}, Timm(VARIANTS, timm_module, {"bn_eps": "eps"}))
