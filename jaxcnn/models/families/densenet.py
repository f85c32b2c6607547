"""DenseNet. Huang et al., 2017."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, classifier, conv_norm, numbered, stem_pool
from jaxcnn.models.families.family import Family, Options, Timm, number


def densenet(
    num_classes: int = 1000,
    depths: Sequence[int] = (6, 12, 24, 16),
    growth: int = 32,
    deep_stem: bool = False,
    antialias: nn.Layer | None = None,
    dropout: float = 0.0,
) -> nn.Sequential:
    """Stages of blocks that each add `growth` channels. Between stages, the image and the channels halve.

    Args:
        deep_stem: three 3×3 convolutions replace the stem's 7×7.
        antialias: a layer that halves the image, in place of the max pool's stride.
    """
    relu, channels = nn.ReLU(), 2 * growth
    stem: Layers = {}
    for index, width in enumerate((growth, growth, channels) if deep_stem else (channels,)):
        stem |= conv_norm(width, 3 if deep_stem else 7, relu, index, stride=1 if index else 2)
    first: Layers = {"norm": nn.BatchNorm(), "act": relu}
    new = nn.Sequential(
        **first, **conv_norm(4 * growth, 1, relu, 1), conv2=nn.Conv(growth, 3, use_bias=False)
    )
    stages: list[nn.Layer] = []
    for depth in depths:
        down = {}
        if stages:
            channels //= 2
            # The paper pools last. The two commute, and this way the convolution has a quarter of the work.
            down = first | {"pool": nn.AvgPool(2), "conv": nn.Conv(channels, 1, use_bias=False)}
        stages.append(
            nn.Sequential(**down, **numbered("block", [nn.Concat(old=nn.Identity(), new=new)] * depth))
        )
        channels += depth * growth
    return nn.Sequential(
        stem=nn.Sequential(**stem, **stem_pool(antialias)),
        **numbered("stage", stages, 1),
        top=nn.Sequential(**first),
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case ["stem", layer]:
            return f"features.{layer}"
        case ["top", _]:
            return "features.norm5"
        case [stage, layer]:
            return f"features.transition{number(stage) - 1}.{layer}"
        case [stage, block, _, layer]:
            name = {"norm": "norm1", "norm1": "norm2"}.get(layer, layer)
            return f"features.denseblock{number(stage)}.denselayer{number(block) + 1}.{name}"
    return "classifier"


VARIANTS: dict[str, Options] = {
    "densenet121": {},
    "densenet161": {"depths": (6, 12, 36, 24), "growth": 48},
    "densenet169": {"depths": (6, 12, 32, 32)},
    "densenet201": {"depths": (6, 12, 48, 32)},
    "densenetblur121d": {"deep_stem": True, "antialias": nn.BlurPool()},
}
FAMILY = Family(
    densenet, timm=Timm(VARIANTS, _timm_module, {"block_config": "depths", "growth_rate": "growth"})
)
