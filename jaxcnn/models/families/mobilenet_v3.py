"""MobileNetV3 (Howard et al., 2019), and FBNetV3 and LCNet, which end as it does."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, round_channels
from jaxcnn.models.families.family import Family, Options, Timm
from jaxcnn.models.families.inverted_residual import TENSORFLOW, Design, Row, timm_module

# Each block's expansion, then channels out, window, first block's stride, squeeze-and-excite, hard swish.
SMALL = (
    ((1,), 16, 3, 2, True, False),
    ((72 / 16, 88 / 24), 24, 3, 2, False, False),
    ((4, 6, 6), 40, 5, 2, True, True),
    ((3, 3), 48, 5, 1, True, True),
    ((6, 6, 6), 96, 5, 2, True, True),
)
LARGE = (
    ((1,), 16, 3, 1, False, False),
    ((4, 3), 24, 3, 2, False, False),
    ((3, 3, 3), 40, 5, 2, True, False),
    ((6, 2.5, 2.3, 2.3), 80, 3, 2, False, True),
    ((6, 6), 112, 3, 1, True, True),
    ((6, 6, 6), 160, 5, 2, True, True),
)


def _gate(channels: int, hidden: int, activation: nn.Layer) -> nn.Layer:
    return nn.SqueezeExcite(round_channels(hidden / 4), gate=nn.HardSigmoid())


def mobilenet_v3(
    num_classes: int = 1000,
    width: float = 1.0,
    stages: Sequence[Sequence[Any]] = SMALL,
    dropout: float = 0.2,
    stem_width: int | None = None,
    top_width: int = 576,
    hidden: int = 1024,
    hidden_bias: bool = True,
    activation: nn.Layer = nn.HardSwish(),  # noqa: B008 (layers are immutable)
    excite: Callable[[int, int, nn.Layer], nn.Layer] = _gate,
    same_padding: bool = False,
    eps: float = 1e-5,
) -> nn.Sequential:
    """Inverted residual blocks with squeeze-and-excite and hard swish, and a hidden layer after the pooling.

    Args:
        width: multiplies the channels of the stages and of the last convolution, `top_width`.
        stages: for each a `Row`, or six values as in `SMALL`.
        excite: makes a block's gate from its input channels, hidden channels and activation.
        same_padding: pad as TensorFlow does, which at a stride puts more at the end.
    """
    design = Design(activation, width, eps, same_padding, excite)
    table = [stage if isinstance(stage, Row) else _row(*stage) for stage in stages]
    return nn.Sequential(
        **design.backbone(stem_width or (16 if width < 0.75 else design.scaled(16)), table),
        **design.top(top_width and design.scaled(top_width)),
        hidden=nn.Dense(hidden, use_bias=hidden_bias),
        act=activation,
        **classifier(num_classes, dropout),
    )


def _row(expansions: Sequence[float], out: Any, window: Any, stride: int, excite: bool, swish: bool) -> Row:
    activation = None if swish else nn.ReLU()
    return Row(expansions, out, len(expansions), window, stride, excite=excite, activation=activation)


def _rw_gate(channels: int, hidden: int, activation: nn.Layer) -> nn.Layer:
    return nn.SqueezeExcite(hidden // 4, activation=activation, gate=nn.HardSigmoid())


def _fbnet_gate(channels: int, hidden: int, activation: nn.Layer) -> nn.Layer:
    return nn.SqueezeExcite(round_channels(channels / 4, 0.95), activation=activation, gate=nn.HardSigmoid())


def _lcnet_gate(channels: int, hidden: int, activation: nn.Layer) -> nn.Layer:
    return nn.SqueezeExcite(hidden // 4, gate=nn.HardSigmoid())


def _minimal(stages: Sequence[Sequence[Any]]) -> Options:
    plain = tuple(_row(*stage)._replace(window=3, excite=False) for stage in stages)
    return {"stages": plain, "activation": nn.ReLU()}


def _fbnet(stem_width: int, top_width: int, *stages: Sequence[Any]) -> Options:
    table = tuple(Row(*stage)._replace(excite=index in (2, 4, 5)) for index, stage in enumerate(stages))
    ends = {"stem_width": stem_width, "top_width": top_width, "hidden": 1984, "hidden_bias": False}
    return {"stages": table, "excite": _fbnet_gate, **ends}


_LARGE: Options = {"stages": LARGE, "top_width": 960, "hidden": 1280}
_RW: Options = {"stages": (_row(*LARGE[0])._replace(skip=False), *LARGE[1:]), "excite": _rw_gate}
_DEEPER = (1, 1), (4, 3, 3), (3, 3, 3, 3), (6, 2.5, 2.5, 2.3, 2.3), (6, 6, 6), (6, 6, 6, 6)
_LARGE_D = _LARGE | {
    "stages": (
        *((new, *old[1:]) for new, old in zip(_DEEPER, LARGE, strict=True)),
        Row(1, 960, 2, 1, 1, "plain", skip=False),  # the last convolution is doubled too
    ),
    "top_width": 0,
}
_LCNET_STAGES = (
    (32, 1, 3, 1),
    (64, 2, 3, 2),
    (128, 2, 3, 2),
    (256, 2, (3, 5), 2),
    (256, 4, 5, 1),
    (512, 2, 5, 2),
)
_LCNET: Options = {
    "stages": tuple(
        Row(1, *stage)._replace(kind="separable", excite=stage[0] == 512) for stage in _LCNET_STAGES
    ),
    **{"top_width": 0, "hidden": 1280, "excite": _lcnet_gate},
}
_FBNET_B = _fbnet(
    *(16, 1344, (1, 16, 2, 3, 1), ((4, 2), 24, 4, 5, 2), ((5, 3), 40, 5, 5, 2), ((5, 3), 72, 5, (5, 3), 2)),
    *(((5, 3), 120, 6, (3, 5), 1), ((6, *[4] * 5, 6), (*[184] * 6, 224), 7, (3, 5), 2)),
)
_FBNET_D = _fbnet(
    *(24, 1440, (1, 16, 2, 3, 1), ((5, 2), 24, 6, 3, 2), ((4, 3), 40, 5, (5, 3), 2), ((5, 3), 72, 5, 3, 2)),
    *(((5, 3), 128, 7, (3, 5), 1), ((6, *[5] * 5, 6), (*[208] * 6, 240), 7, (3, 5), 2)),
)
_FBNET_G = _fbnet(
    *(32, 1728, (1, 24, 3, 3, 1), ((4, 2), 40, 5, 5, 2), ((4, 3), 56, 5, 5, 2), ((5, 3), 104, 5, (5, 3), 2)),
    *(((5, 3), 160, 9, (3, 5), 1), ((6, *[5] * 6, 6), (*[264] * 7, 288), 9, (3, 5), 2)),
)

VARIANTS: dict[str, Options] = {
    "mobilenetv3_small_050": {"width": 0.5},
    "mobilenetv3_small_075": {"width": 0.75},
    "mobilenetv3_small_100": {},
    "mobilenetv3_large_075": _LARGE | {"width": 0.75},
    "mobilenetv3_large_100": _LARGE,
    "mobilenetv3_large_150d": _LARGE_D | {"width": 1.5},
    "mobilenetv3_rw": _LARGE | _RW | {"hidden_bias": False, "eps": 1e-3},
    "tf_mobilenetv3_small_075": TENSORFLOW | {"width": 0.75},
    "tf_mobilenetv3_small_100": TENSORFLOW,
    "tf_mobilenetv3_small_minimal_100": TENSORFLOW | _minimal(SMALL),
    "tf_mobilenetv3_large_075": TENSORFLOW | _LARGE | {"width": 0.75},
    "tf_mobilenetv3_large_100": TENSORFLOW | _LARGE,
    "tf_mobilenetv3_large_minimal_100": TENSORFLOW | _LARGE | _minimal(LARGE),
    "fbnetv3_b": _FBNET_B,
    "fbnetv3_d": _FBNET_D,
    "fbnetv3_g": _FBNET_G,
    "lcnet_050": _LCNET | {"width": 0.5, "stem_width": 8},
    "lcnet_075": _LCNET | {"width": 0.75},
    "lcnet_100": _LCNET,
}
FAMILY = Family(mobilenet_v3, {"mobilenet_v3_small": {}}, Timm(VARIANTS, timm_module, {"bn_eps": "eps"}))
