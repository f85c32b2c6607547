"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023)."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import Layers, classifier, numbered, with_stochastic_depth
from jaxcnn.models.families.family import Family, Options, Timm, number


def convnext(
    num_classes: int = 1000,
    depths: Sequence[int] = (3, 3, 9, 3),
    widths: Sequence[int] = (96, 192, 384, 768),
    dropout: float = 0.0,
    stochastic_depth: float = 0.0,
    response_norm: bool = False,
    stem_width: int | None = None,
    norm_first: bool = False,
    hidden: int | None = None,
    eps: float = 1e-6,
) -> nn.Sequential:
    """4×4 patches, then stages of blocks. Each stage after the first begins by halving the image.

    Args:
        response_norm: V2's blocks, which have global response normalisation in place of a layer scale.
        stem_width: in place of patches, two 3×3 convolutions with this many channels between them.
        norm_first: the last norm comes before the pooling.
        hidden: the features of a layer before the head.
    """
    norm = nn.LayerNorm(eps=eps)
    stem: Layers = {"conv": nn.Conv(widths[0], 4, stride=4, padding="valid")}
    if stem_width:
        stem = numbered("conv", (nn.Conv(n, 3, stride=2, padding=1) for n in (stem_width, widths[0])), 1)
    stages: list[nn.Layer] = []
    for depth, width in zip(depths, widths, strict=True):
        down = {"norm": norm, "conv": nn.Conv(width, 2, stride=2, padding="valid")} if stages else {}
        stages.append(
            nn.Sequential(**down, **numbered("block", [_block(width, norm, response_norm)] * depth))
        )
    pool = nn.GlobalAvgPool()
    model = nn.Sequential(
        stem=nn.Sequential(**stem, norm=norm),
        **numbered("stage", stages, 1),
        **({"top": norm, "pool": pool} if norm_first else {"pool": pool, "norm": norm}),
        **({"hidden": nn.Dense(hidden), "act": nn.GELU()} if hidden else {}),
        **classifier(num_classes, dropout),
    )
    return with_stochastic_depth(model, stochastic_depth)


def _block(width: int, norm: nn.Layer, response_norm: bool) -> nn.Layer:
    body = nn.Sequential(
        conv1=nn.Conv(width, 7, groups=width),
        norm=norm,
        conv2=nn.Conv(4 * width, 1),
        act=nn.GELU(),
        **({"response": nn.GlobalResponseNorm()} if response_norm else {}),
        conv3=nn.Conv(width, 1),
        **({} if response_norm else {"gain": nn.LayerScale(1e-6)}),
    )
    return nn.Residual(body)


_BLOCK = {
    "conv1": ".conv_dw",
    "norm": ".norm",
    "conv2": ".mlp.fc1",
    "response": ".mlp.grn",
    "conv3": ".mlp.fc2",
}
_ENDS = {"top": "norm_pre", "norm": "head.norm", "hidden": "head.pre_logits.fc", "head": "head.fc"}


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case ["stem", layer]:
            return f"stem.{list(model['stem'].children).index(layer)}"
        case [stage, layer]:
            return f"stages.{number(stage) - 1}.downsample.{int(layer == 'conv')}"
        case [stage, block, layer]:  # the gain is a parameter of the block itself
            return f"stages.{number(stage) - 1}.blocks.{number(block)}{_BLOCK.get(layer, '')}"
    return _ENDS[path[0]]


def _linear(architecture: str) -> tuple[str, ...]:
    has_convolutions = architecture.split("_")[1] in _SMALL or architecture.endswith("hnf")
    return () if has_convolutions else ("mlp.fc1", "mlp.fc2", "pre_logits.fc")


def _size(width: int, *depths: int) -> Options:
    return {"depths": depths, "widths": (width, 2 * width, 4 * width, 8 * width)}


_SMALL = {
    "atto": _size(40, 2, 2, 6, 2),
    "femto": _size(48, 2, 2, 6, 2),
    "pico": _size(64, 2, 2, 6, 2),
    "nano": _size(80, 2, 2, 8, 2),
}
_SIZES = _SMALL | {
    "tiny": _size(96, 3, 3, 9, 3),
    "small": _size(96, 3, 3, 27, 3),
    "base": _size(128, 3, 3, 27, 3),
    "large": _size(192, 3, 3, 27, 3),
}
VARIANTS = {
    **{f"convnext_{size}": options for size, options in _SIZES.items()},
    **{f"convnextv2_{size}": options | {"response_norm": True} for size, options in _SIZES.items()},
    "convnext_atto_ols": _SIZES["atto"] | {"stem_width": 24},
    "convnext_femto_ols": _SIZES["femto"] | {"stem_width": 24},
    "convnext_pico_ols": _SIZES["pico"] | {"stem_width": 32},
    "convnext_nano_ols": _SIZES["nano"] | {"stem_width": 80},
    "convnext_tiny_hnf": _SIZES["tiny"] | {"norm_first": True},
    "convnext_large_mlp": _SIZES["large"] | {"hidden": 1536},
    "convnext_xlarge": _size(256, 3, 3, 27, 3),
    "convnext_xxlarge": _size(384, 3, 4, 30, 3) | {"eps": 1e-5},
    "convnextv2_huge": _size(352, 3, 3, 27, 3) | {"response_norm": True},
}
_ARGUMENTS = {"depths": "depths", "dims": "widths", "norm_eps": "eps"}
FAMILY = Family(convnext, timm=Timm(VARIANTS, _timm_module, _ARGUMENTS, linear=_linear))
