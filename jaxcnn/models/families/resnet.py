"""Residual networks (He et al., 2015) and their descendants: ResNeXt, Wide, SE, ECA, D and RS."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import (
    Layers,
    classifier,
    conv_norm,
    numbered,
    round_channels,
    stem_pool,
    with_stochastic_depth,
)
from jaxcnn.models.families.family import Family, Options, Timm, number


def resnet(
    num_classes: int = 1000,
    depths: Sequence[int] = (2, 2, 2, 2),
    widths: Sequence[int] = (64, 128, 256, 512),
    bottleneck: bool = False,
    stem_width: int | None = None,
    small_images: bool = False,
    dropout: float = 0.0,
    stochastic_depth: float = 0.0,
    groups: int = 1,
    group_width: int = 64,
    narrow_first: bool = False,
    deep_stem: Sequence[int] = (),
    strided_stem: bool = False,
    pooled_shortcut: bool = False,
    shortcut_window: int = 1,
    excite: float = 0.0,
    eca: bool = False,
    antialias: nn.Layer | None = None,
    norm: nn.Layer = nn.BatchNorm(),  # noqa: B008 (layers are immutable)
) -> nn.Sequential:
    """A stem, then stages of residual blocks. Each stage after the first halves the image.

    Args:
        depths: the number of blocks in each stage.
        widths: the channels of each stage's 3×3 convolutions.
        bottleneck: 1×1, 3×3, 1×1 blocks that put out four times the width, with the stride on the 3×3.
        stem_width: the stem's channels; by default the first width.
        small_images: a 3×3 stem that keeps the resolution, in place of one that divides it by four.
        groups, group_width: a bottleneck's 3×3 has that many groups, of `group_width` / 64 times the width.
        narrow_first: a bottleneck's first convolution has half the channels of its second.
        deep_stem: the channels of 3×3 convolutions that replace the stem's 7×7.
        strided_stem: a convolution replaces the stem's max pool.
        pooled_shortcut: a shortcut halves the image by averaging, where it would skip cells.
        shortcut_window: of a shortcut's convolution that has a stride.
        excite: each block ends in squeeze-and-excite, with this share of its channels as hidden features.
        eca: each block ends in efficient channel attention.
        antialias: a layer that halves the image, in place of the strides of the blocks and the max pool.
    """
    relu = nn.ReLU()
    channels = deep_stem[-1] if deep_stem else stem_width or widths[0]
    stride = 1 if small_images else 2
    stem = {} if deep_stem else conv_norm(channels, 3 if small_images else 7, relu, "", norm, stride=stride)
    for index, width in enumerate(deep_stem, 1):
        stem |= conv_norm(width, 3, relu, index, norm, stride=stride if index == 1 else 1)
    if strided_stem:
        stem |= conv_norm(channels, 3, relu, "_down", norm, stride=2)
    elif not small_images:
        stem |= {"pool": nn.AvgPool(2)} if isinstance(antialias, nn.AvgPool) else stem_pool(antialias)
    # Each block starts as the identity.
    silent = dataclasses.replace(norm, scale_init=0.0) if isinstance(norm, nn.BatchNorm) else norm

    def spatial(features: int, suffix: int, stride: int, **settings: Any) -> Layers:
        if antialias is None or stride == 1:
            return conv_norm(features, 3, relu, suffix, norm, stride=stride, **settings)
        return spatial(features, suffix, 1, **settings) | {"antialias": antialias}

    def body(width: int, out: int, stride: int) -> nn.Sequential:
        if bottleneck:
            hidden = width * group_width // 64 * groups
            layers = conv_norm(hidden // 2 if narrow_first else hidden, 1, relu, 1, norm)
            layers |= spatial(hidden, 2, stride, groups=groups) | conv_norm(out, 1, None, 3, silent)
        else:
            layers = spatial(width, 1, stride) | conv_norm(out, 3, None, 2, silent)
        if excite:
            layers["excite"] = nn.SqueezeExcite(round_channels(out * excite, least=0))
        if eca:
            layers["eca"] = nn.EfficientChannelAttention(max(3, int(math.log2(out) + 1) // 2 | 1))
        return nn.Sequential(**layers)

    def shortcut(out: int, stride: int) -> nn.Sequential:
        if pooled_shortcut:
            pool = nn.AvgPool(2, ceil_mode=True) if stride > 1 else nn.Identity()
            return nn.Sequential(pool=pool, **conv_norm(out, 1, norm=norm))
        return nn.Sequential(**conv_norm(out, shortcut_window if stride > 1 else 1, norm=norm, stride=stride))

    stages: list[nn.Layer] = []
    for depth, width in zip(depths, widths, strict=True):
        blocks: Layers = {}
        out = 4 * width if bottleneck else width
        for index in range(depth):
            stride = 2 if stages and index == 0 else 1
            around = None if stride == 1 and channels == out else shortcut(out, stride)
            blocks |= {f"block{index}": nn.Residual(body(width, out, stride), around), f"act{index}": relu}
            channels = out
        stages.append(nn.Sequential(**blocks))
    model = nn.Sequential(
        stem=nn.Sequential(**stem),
        **numbered("stage", stages, 1),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


_STEM = {
    **{"conv": "conv1", "norm": "bn1", "conv_down": "maxpool.0", "norm_down": "maxpool.1"},
    **{"conv1": "conv1.0", "norm1": "conv1.1", "conv2": "conv1.3", "norm2": "conv1.4"},
    **{"conv3": "conv1.6", "norm3": "bn1"},
}
_GATES = {"reduce": "se.fc1", "expand": "se.fc2", "eca": "se.conv"}


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case ["stem", layer]:
            return _STEM[layer]
        case [stage, block, "shortcut", layer]:
            position = list(model[stage][block].shortcut.children).index(layer)
            return f"layer{number(stage)}.{number(block)}.downsample.{position}"
        case [stage, block, *_, layer]:
            return f"layer{number(stage)}.{number(block)}.{_GATES.get(layer, layer.replace('norm', 'bn'))}"
    return "fc"


def _bottlenecks(*depths: int) -> Options:
    return {"depths": depths, "bottleneck": True}


def _groups(count: int, width: int) -> Options:
    return {"groups": count, "group_width": width}


R34: Options = {"depths": (3, 4, 6, 3)}
R26, R50, R101 = _bottlenecks(2, 2, 2, 2), _bottlenecks(3, 4, 6, 3), _bottlenecks(3, 4, 23, 3)
R152, R200, R269 = _bottlenecks(3, 8, 36, 3), _bottlenecks(3, 24, 36, 3), _bottlenecks(3, 30, 48, 8)
C: Options = {"deep_stem": (32, 32, 64)}
S: Options = {"deep_stem": (64, 64, 128)}
D = C | {"pooled_shortcut": True}
T = D | {"deep_stem": (24, 32, 64)}
RS = D | {"strided_stem": True, "excite": 1 / 4}
SE: Options = {"excite": 1 / 16}
ECA: Options = {"eca": True}
BLUR: Options = {"antialias": nn.BlurPool()}
AA: Options = {"antialias": nn.AvgPool(2, ceil_mode=True)}  # rounds up, as the shortcut beside it does

VARIANTS: dict[str, Options] = {
    "resnet10t": T | {"depths": (1, 1, 1, 1)},
    "resnet14t": _bottlenecks(1, 1, 1, 1) | T,
    "resnet18": {},
    "resnet18d": D,
    "resnet26": R26,
    "resnet26d": R26 | D,
    "resnet26t": R26 | T,
    "resnet34": R34,
    "resnet34d": R34 | D,
    "resnet50": R50,
    "resnet50c": R50 | C,
    "resnet50d": R50 | D,
    "resnet50s": R50 | S,
    "resnet50t": R50 | T,
    "resnet50_gn": R50 | {"norm": nn.GroupNorm()},
    "resnet101": R101,
    "resnet101c": R101 | C,
    "resnet101d": R101 | D,
    "resnet101s": R101 | S,
    "resnet152": R152,
    "resnet152c": R152 | C,
    "resnet152d": R152 | D,
    "resnet152s": R152 | S,
    "resnet200": R200,
    "resnet200d": R200 | D,
    "wide_resnet50_2": R50 | _groups(1, 128),
    "wide_resnet101_2": R101 | _groups(1, 128),
    "resnext50_32x4d": R50 | _groups(32, 4),
    "resnext50d_32x4d": R50 | _groups(32, 4) | D,
    "resnext101_32x4d": R101 | _groups(32, 4),
    "resnext101_32x8d": R101 | _groups(32, 8),
    "resnext101_32x16d": R101 | _groups(32, 16),
    "resnext101_32x32d": R101 | _groups(32, 32),
    "resnext101_64x4d": R101 | _groups(64, 4),
    "ecaresnet26t": R26 | T | ECA,
    "ecaresnet50d": R50 | D | ECA,
    "ecaresnet50t": R50 | T | ECA,
    "ecaresnet101d": R101 | D | ECA,
    "ecaresnet200d": R200 | D | ECA,
    "ecaresnet269d": R269 | D | ECA,
    "ecaresnetlight": _bottlenecks(1, 1, 11, 3) | ECA | {"pooled_shortcut": True},
    "seresnet18": SE,
    "seresnet34": R34 | SE,
    "seresnet50": R50 | SE,
    "seresnet101": R101 | SE,
    "seresnet152": R152 | SE,
    "seresnet152d": R152 | D | SE,
    "seresnext26d_32x4d": R26 | _groups(32, 4) | D | SE,
    "seresnext26t_32x4d": R26 | _groups(32, 4) | T | SE,
    "seresnext50_32x4d": R50 | _groups(32, 4) | SE,
    "seresnext101_32x4d": R101 | _groups(32, 4) | SE,
    "seresnext101_32x8d": R101 | _groups(32, 8) | SE,
    "seresnext101_64x4d": R101 | _groups(64, 4) | SE,
    "seresnext101d_32x8d": R101 | _groups(32, 8) | D | SE,
    "senet154": R152 | _groups(64, 4) | S | SE | {"narrow_first": True, "shortcut_window": 3},
    "resnetblur18": BLUR,
    "resnetblur50": R50 | BLUR,
    "resnetaa50": R50 | AA,
    "resnetaa50d": R50 | D | AA,
    "resnetaa101d": R101 | D | AA,
    "seresnextaa101d_32x8d": R101 | _groups(32, 8) | D | SE | AA,
    "seresnextaa201d_32x8d": _bottlenecks(3, 24, 36, 4) | _groups(32, 8) | D | S | SE | AA,
    "resnetrs50": R50 | RS,
    "resnetrs101": R101 | RS,
    "resnetrs152": R152 | RS,
    "resnetrs200": R200 | RS,
    "resnetrs270": _bottlenecks(4, 29, 53, 4) | RS,
    "resnetrs350": _bottlenecks(4, 36, 72, 4) | RS,
    "resnetrs420": _bottlenecks(4, 44, 87, 4) | RS,
}
FAMILY = Family(
    resnet,
    {"resnet20": {"num_classes": 10, "depths": (3, 3, 3), "widths": (16, 32, 64), "small_images": True}},
    Timm(VARIANTS, _timm_module, {"layers": "depths", "channels": "widths"}, {"stem_width": 64}),
)
