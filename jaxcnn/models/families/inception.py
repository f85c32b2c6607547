"""Inception V3, without its auxiliary head. Szegedy et al., 2016."""

from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier, numbered
from jaxcnn.models.families.family import Family, Timm, number

_HALVE: dict[str, Any] = {"stride": 2, "padding": "valid"}
_POOL = nn.MaxPool(3, stride=2)
_ROW, _COLUMN = (1, 7), (7, 1)


def inception_v3(num_classes: int = 1000, width: float = 1.0, dropout: float = 0.0) -> nn.Sequential:
    """A stem and three stages of branching blocks, for images of 75 pixels and more.

    `width` multiplies every channel count. A branch is named by its windows, and its units by their place.
    """

    def unit(features: int, window: Any = 1, pooled: bool = False, **settings: Any) -> nn.Layer:
        conv = nn.Conv(max(1, round(features * width)), window, use_bias=False, **settings)
        # The paper pools first. The two commute, and this way the pool has fewer channels.
        pool = {"pool": nn.AvgPool(3, stride=1, padding=1, count_include_pad=True)} if pooled else {}
        return nn.Sequential(conv=conv, **pool, norm=nn.BatchNorm(eps=1e-3), act=nn.ReLU())

    def chain(*units: nn.Layer) -> nn.Layer:
        return nn.Sequential(**numbered("unit", units, 1))

    def fine(pooled: int) -> nn.Layer:
        return nn.Concat(
            branch1x1=unit(64),
            branch5x5=chain(unit(48), unit(64, 5)),
            branch3x3dbl=chain(unit(64), unit(96, 3), unit(96, 3)),
            branch_pool=unit(pooled, pooled=True),
        )

    def factored(n: int) -> nn.Layer:
        return nn.Concat(
            branch1x1=unit(192),
            branch7x7=chain(unit(n), unit(n, _ROW), unit(192, _COLUMN)),
            branch7x7dbl=chain(unit(n), unit(n, _COLUMN), unit(n, _ROW), unit(n, _COLUMN), unit(192, _ROW)),
            branch_pool=unit(192, pooled=True),
        )

    first_halving = nn.Concat(
        branch3x3=unit(384, 3, **_HALVE),
        branch3x3dbl=chain(unit(64), unit(96, 3), unit(96, 3, **_HALVE)),
        branch_pool=_POOL,
    )
    second_halving = nn.Concat(
        branch3x3=chain(unit(192), unit(320, 3, **_HALVE)),
        branch7x7x3=chain(unit(192), unit(192, _ROW), unit(192, _COLUMN), unit(192, 3, **_HALVE)),
        branch_pool=_POOL,
    )
    fork = nn.Concat(a=unit(384, (1, 3)), b=unit(384, (3, 1)))
    coarse = nn.Concat(
        branch1x1=unit(320),
        branch3x3=chain(unit(384), fork),
        branch3x3dbl=chain(unit(448), unit(384, 3), fork),
        branch_pool=unit(192, pooled=True),
    )
    stem = nn.Sequential(
        **numbered("unit", [unit(32, 3, **_HALVE), unit(32, 3, padding="valid"), unit(64, 3)], 1),
        pool1=_POOL,
        **numbered("unit", [unit(80), unit(192, 3, padding="valid")], 4),
        pool2=_POOL,
    )
    stages = (
        map(fine, (32, 64, 64)),
        [first_halving, *map(factored, (128, 160, 160, 192))],
        [second_halving, coarse, coarse],
    )
    return nn.Sequential(
        stem=stem,
        **numbered("stage", (nn.Sequential(**numbered("block", blocks)) for blocks in stages), 1),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    part = "conv" if path[-1] == "conv" else "bn"
    match path:
        case ["stem", unit, _]:
            return f"Conv2d_{('1a_3x3', '2a_3x3', '2b_3x3', '3b_1x1', '4a_3x3')[number(unit) - 1]}.{part}"
        case [stage, block, *inner, _]:
            letter = "abcde"[number(block) + (stage == "stage1")]
            return f"Mixed_{number(stage) + 4}{letter}.{''.join(inner).replace('unit', '_')}.{part}"
    return "fc"


FAMILY = Family(inception_v3, timm=Timm({"inception_v3": {}}, _timm_module, unused=("AuxLogits.",)))
