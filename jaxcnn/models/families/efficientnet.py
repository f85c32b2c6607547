"""EfficientNet (Tan and Le, 2019), with its Lite, EdgeTPU and V2 forms, and TinyNet."""

import math
from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, with_stochastic_depth
from jaxcnn.models.families.family import Family, Options, Timm
from jaxcnn.models.families.inverted_residual import (
    TENSORFLOW,
    Design,
    Row,
    excite_by_input,
    rows,
    timm_module,
)

B0 = (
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
    stages: Sequence[Sequence[Any]] = B0,
    dropout: float = 0.2,
    stochastic_depth: float = 0.0,
    depths: Sequence[int] | None = None,
    stem_width: int | None = None,
    top_width: int | None = None,
    excite: bool = True,
    activation: nn.Layer = nn.SiLU(),  # noqa: B008 (layers are immutable)
    least: float = 0.9,
    same_padding: bool = False,
    eps: float = 1e-5,
) -> nn.Sequential:
    """Inverted residual blocks with squeeze-and-excite and SiLU.

    Args:
        width: multiplies the channel counts, which are then rounded to keep at least `least` of them.
        stages: a `Row` for each, or its first five values. `depths` replaces their numbers of blocks.
        stem_width, top_width: the channels of the first and last convolution, in place of scaled ones.
        same_padding: pad as TensorFlow does, which at a stride puts more at the end.
    """
    design = Design(activation, width, eps, same_padding, excite_by_input, least)
    table = [
        row._replace(excite=excite and row.kind == "inverted") if row.excite is None else row
        for row in rows(stages)
    ]
    if depths is not None:
        table = [row._replace(depth=depth) for row, depth in zip(table, depths, strict=True)]
    model = nn.Sequential(
        **design.backbone(stem_width or design.scaled(32), table),
        **design.top(top_width or design.scaled(1280)),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


def _scaled(width: float, depth: float, stages: Sequence[Sequence[Any]] = B0) -> Options:
    depths = tuple(math.ceil(row.depth * depth) for row in rows(stages))
    return {"width": width, "stages": stages, "depths": depths}


def _lite(width: float, depth: float) -> Options:
    """Its first and last stages and convolutions do not grow."""
    depths = 1, *_scaled(width, depth)["depths"][1:-1], 1
    fixed = {"stem_width": 32, "top_width": 1280, "excite": False, "activation": nn.ReLU6()}
    return {"width": width, "depths": depths, **fixed}


def _edge(width: float, depth: float) -> Options:
    first = Row(4, 24, 1, 3, 1, "fused", skip=False, expands=24)
    fused = (8, 32, 2, 3, 2, "fused"), (8, 48, 4, 3, 2, "fused")
    stages = first, *fused, (8, 96, 5, 5, 2), (8, 144, 4, 5, 1), (8, 192, 2, 5, 2)
    return _scaled(width, depth, stages) | {"excite": False, "activation": nn.ReLU()}


def _v2_stages(widths: Sequence[int], depths: Sequence[int], first: str = "plain") -> tuple[Row, ...]:
    kinds = first, "fused", "fused", *["inverted"] * 4
    columns = (1, 4, 4, 4, 6, 6, 6), widths, depths, [3] * 7, (1, 2, 2, 2, 1, 2, 1), kinds
    return tuple(rows(zip(*columns, strict=False)))


def _v2(stem_width: int, widths: Sequence[int], depths: Sequence[int]) -> Options:
    return {"stem_width": stem_width, "stages": _v2_stages(widths, depths)}


def _tiny(width: float, *depths: int) -> Options:
    return {"width": width, "depths": depths, "stem_width": 32, "top_width": 1280}


_V2_B = _v2_stages((16, 32, 48, 96, 112, 192), (1, 2, 2, 3, 5, 8))
_V2_S = _v2(24, (24, 48, 64, 128, 160, 256), (2, 4, 4, 6, 9, 15))
_V2_RW = {"stages": _v2_stages((24, 48, 64, 128, 160, 272), (2, 4, 4, 6, 9, 15), "fused")}

# Each of these has a twin, tf_NAME, with TensorFlow's padding and epsilon.
_TWINNED: dict[str, Options] = {
    "efficientnet_b0": {},
    "efficientnet_b1": _scaled(1.0, 1.1),
    "efficientnet_b2": _scaled(1.1, 1.2),
    "efficientnet_b3": _scaled(1.2, 1.4),
    "efficientnet_b4": _scaled(1.4, 1.8),
    "efficientnet_b5": _scaled(1.6, 2.2),
    "efficientnet_b6": _scaled(1.8, 2.6),
    "efficientnet_b7": _scaled(2.0, 3.1),
    "efficientnet_b8": _scaled(2.2, 3.6),
    "efficientnet_l2": _scaled(4.3, 5.3),
    "efficientnet_lite0": _lite(1.0, 1.0),
    "efficientnet_lite1": _lite(1.0, 1.1),
    "efficientnet_lite2": _lite(1.1, 1.2),
    "efficientnet_lite3": _lite(1.2, 1.4),
    "efficientnet_lite4": _lite(1.4, 1.8),
    "efficientnet_es": _edge(1.0, 1.0),
    "efficientnet_em": _edge(1.0, 1.1),
    "efficientnet_el": _edge(1.2, 1.4),
    "efficientnetv2_s": _V2_S,
    "efficientnetv2_m": _v2(24, (24, 48, 80, 160, 176, 304, 512), (3, 5, 5, 7, 14, 18, 5)),
    "efficientnetv2_l": _v2(32, (32, 64, 96, 192, 224, 384, 640), (4, 7, 7, 10, 19, 25, 7)),
    "efficientnetv2_xl": _v2(32, (32, 64, 96, 192, 256, 512, 640), (4, 8, 8, 16, 24, 32, 8)),
}
VARIANTS: dict[str, Options] = {
    **_TWINNED,
    **{f"tf_{name}": options | TENSORFLOW for name, options in _TWINNED.items()},
    "tf_efficientnetv2_b0": _scaled(1.0, 1.0, _V2_B) | TENSORFLOW | {"least": 0},
    "tf_efficientnetv2_b1": _scaled(1.0, 1.1, _V2_B) | TENSORFLOW | {"least": 0},
    "tf_efficientnetv2_b2": _scaled(1.1, 1.2, _V2_B) | TENSORFLOW | {"least": 0},
    "tf_efficientnetv2_b3": _scaled(1.2, 1.4, _V2_B) | TENSORFLOW | {"least": 0},
    "efficientnetv2_rw_t": _V2_S | _scaled(0.8, 0.9, _V2_S["stages"]),
    "efficientnetv2_rw_s": _V2_S | _V2_RW | {"top_width": 1792},
    "efficientnetv2_rw_m": _V2_RW
    | {"width": 1.2, "depths": (3, 5, 5, 8, 15, 24), "stem_width": 32, "top_width": 2152},
    "efficientnet_es_pruned": _edge(1.0, 1.0),  # these two were pruned by zeroing weights
    "efficientnet_el_pruned": _edge(1.2, 1.4),
    "tinynet_a": _tiny(1.0, 1, 2, 2, 4, 4, 5, 1),
    "tinynet_b": _tiny(0.75, 1, 2, 2, 3, 3, 4, 1),
    "tinynet_c": _tiny(0.54, 1, 2, 2, 3, 3, 3, 1),
    "tinynet_d": _tiny(0.54, 1, 1, 1, 2, 2, 3, 1),
    "tinynet_e": _tiny(0.51, 1, 1, 1, 2, 2, 2, 1),
}
FAMILY = Family(efficientnet, timm=Timm(VARIANTS, timm_module, {"bn_eps": "eps"}))
