"""RegNet X and Y (Radosavovic et al., 2020), Z (Dollár et al., 2021), and timm's V."""

from collections.abc import Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, classifier, conv_norm, numbered, with_stochastic_depth
from jaxcnn.models.families.family import Family, Options, Timm, number


def regnet(
    num_classes: int = 1000,
    depths: Sequence[int] = (1, 1, 4, 7),
    widths: Sequence[int] = (24, 56, 152, 368),
    group_width: int = 8,
    excite: bool = False,
    inverted: bool = False,
    preactivation: bool = False,
    pooled_shortcut: bool = False,
    top_width: int | None = None,
    activation: nn.Layer = nn.ReLU(),  # noqa: B008 (layers are immutable)
    dropout: float = 0.0,
    stochastic_depth: float = 0.0,
) -> nn.Sequential:
    """Stages of 1×1, grouped 3×3, 1×1 residual blocks. Each stage halves the image.

    Args:
        group_width: the channels in each group.
        excite: squeeze-and-excite follows the 3×3, as in Y.
        inverted: Z's blocks, four times as wide inside, with no last activation and no shortcut at a stride.
        preactivation: V's blocks, with the norm and activation before each convolution.
        pooled_shortcut: a shortcut halves the image by averaging, where it would skip cells.
        top_width: the channels of a last 1×1 convolution.
    """

    def unit(features: int, window: int, suffix: int | str, last: bool = False, **settings: Any) -> Layers:
        """A convolution and what follows it. With preactivation, a last one's norm is the next block's."""
        norm = nn.BatchNorm(scale_init=0.0 if suffix == 3 and not inverted else 1.0)
        layers = conv_norm(features, window, None if last else activation, suffix, norm, **settings)
        return {f"conv{suffix}": layers[f"conv{suffix}"]} if last and preactivation else layers

    def block(channels: int, out: int, stride: int) -> nn.Layer:
        hidden = 4 * out if inverted else out
        layers = unit(hidden, 1, 1)
        layers |= unit(hidden, 3, 2, preactivation, stride=stride, groups=max(1, hidden // group_width))
        if excite:
            layers["excite"] = nn.SqueezeExcite(round(channels / 4), activation=activation)
        if preactivation:
            layers |= {"norm2": nn.BatchNorm(), "act2": activation}
        body = nn.Sequential(**layers, **unit(out, 1, 3, last=True))
        if stride == 1 or inverted:
            return nn.Residual(body) if stride == 1 else body
        pool = {"pool": nn.AvgPool(2, ceil_mode=True)} if pooled_shortcut else {}
        return nn.Residual(body, nn.Sequential(**pool, **unit(out, 1, "", True, stride=1 if pool else 2)))

    channels, stages = 32, []
    stem = nn.Sequential(**unit(channels, 3, "", preactivation, stride=2))
    for depth, width in zip(depths, widths, strict=True):
        layers: Layers = {}
        for index in range(depth):
            act, own = (
                {f"act{index}": activation},
                {f"block{index}": block(channels, width, 1 if index else 2)},
            )
            layers |= {f"norm{index}": nn.BatchNorm()} | act | own if preactivation else own
            layers |= {} if preactivation or inverted else act
            channels = width
        stages.append(nn.Sequential(**layers))
    top: Layers = {"top": activation} if preactivation or inverted else {}
    model = nn.Sequential(
        stem=stem,
        **numbered("stage", stages, 1),
        **({"top": nn.Sequential(**unit(top_width, 1, ""))} if top_width else top),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    bare = (
        "norm" not in model["stem"].children
    )  # with preactivation, no module pairs a convolution and a norm
    part = "" if bare else ".conv" if path[-1].startswith("conv") else ".bn"
    match path:
        case ["head"]:
            return "head.fc"
        case ["stem" | "top" as end, _]:
            return ("stem" if end == "stem" else "final_conv") + part
        case [_, _]:
            name = "norm1"
        case [_, _, "excite", layer]:
            name = "se.fc1" if layer == "reduce" else "se.fc2"
        case [stage, block, "shortcut", _]:
            name = "downsample" + ".1" * ("pool" in model[stage][block].shortcut.children) + part
        case _ if bare and path[-1].startswith("norm"):
            name = f"norm{number(path[-1]) + 1}"
        case _:
            name = f"conv{number(path[-1])}{part}"
    return f"s{number(path[0])}.b{number(path[1]) + 1}.{name}"


def _x(depths: Sequence[int], widths: Sequence[int], group_width: int) -> Options:
    return {"depths": depths, "widths": widths, "group_width": group_width}


def _y(depths: Sequence[int], widths: Sequence[int], group_width: int) -> Options:
    return _x(depths, widths, group_width) | {"excite": True}


_V = {"preactivation": True, "activation": nn.SiLU()}
_Z = _y((2, 6, 14, 6), (48, 104, 240, 528), 8) | {"inverted": True, "activation": nn.SiLU()}

# The papers give each as a slope and a step of its widths. These are the stages that follow from those.
VARIANTS = {
    "regnetx_002": _x((1, 1, 4, 7), (24, 56, 152, 368), 8),
    "regnetx_004": _x((1, 2, 7, 12), (32, 64, 160, 384), 16),
    "regnetx_004_tv": _x((1, 2, 7, 12), (32, 64, 160, 400), 16),
    "regnetx_006": _x((1, 3, 5, 7), (48, 96, 240, 528), 24),
    "regnetx_008": _x((1, 3, 7, 5), (64, 128, 288, 672), 16),
    "regnetx_016": _x((2, 4, 10, 2), (72, 168, 408, 912), 24),
    "regnetx_032": _x((2, 6, 15, 2), (96, 192, 432, 1008), 48),
    "regnetx_040": _x((2, 5, 14, 2), (80, 240, 560, 1360), 40),
    "regnetx_064": _x((2, 4, 10, 1), (168, 392, 784, 1624), 56),
    "regnetx_080": _x((2, 5, 15, 1), (80, 240, 720, 1920), 120),
    "regnetx_120": _x((2, 5, 11, 1), (224, 448, 896, 2240), 112),
    "regnetx_160": _x((2, 6, 13, 1), (256, 512, 896, 2048), 128),
    "regnetx_320": _x((2, 7, 13, 1), (336, 672, 1344, 2520), 168),
    "regnety_002": _y((1, 1, 4, 7), (24, 56, 152, 368), 8),
    "regnety_004": _y((1, 3, 6, 6), (48, 104, 208, 440), 8),
    "regnety_006": _y((1, 3, 7, 4), (48, 112, 256, 608), 16),
    "regnety_008": _y((1, 3, 8, 2), (64, 128, 320, 768), 16),
    "regnety_008_tv": _y((1, 3, 8, 2), (64, 144, 320, 784), 16),
    "regnety_016": _y((2, 6, 17, 2), (48, 120, 336, 888), 24),
    "regnety_032": _y((2, 5, 13, 1), (72, 216, 576, 1512), 24),
    "regnety_040": _y((2, 6, 12, 2), (128, 192, 512, 1088), 64),
    "regnety_064": _y((2, 7, 14, 2), (144, 288, 576, 1296), 72),
    "regnety_080": _y((2, 4, 10, 1), (168, 448, 896, 2016), 56),
    "regnety_080_tv": _y((2, 4, 10, 1), (224, 448, 896, 2016), 56),
    "regnety_120": _y((2, 5, 11, 1), (224, 448, 896, 2240), 112),
    "regnety_160": _y((2, 4, 11, 1), (224, 448, 1232, 3024), 112),
    "regnety_320": _y((2, 5, 12, 1), (232, 696, 1392, 3712), 232),
    "regnety_640": _y((2, 5, 12, 1), (328, 984, 1968, 4920), 328),
    "regnety_1280": _y((2, 7, 17, 1), (528, 1056, 2904, 7392), 264),
    "regnety_2560": _y((2, 7, 17, 1), (746, 1492, 4103, 10444), 373),
    "regnetv_040": _y((2, 6, 12, 2), (128, 192, 512, 1088), 64) | _V,
    "regnetv_064": _y((2, 7, 14, 2), (144, 288, 576, 1296), 72) | _V | {"pooled_shortcut": True},
    "regnetz_040": _Z,
    "regnetz_040_h": _Z | {"top_width": 1536},
}
FAMILY = Family(regnet, timm=Timm(VARIANTS, _timm_module))
