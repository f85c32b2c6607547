"""VGG. Simonyan and Zisserman, 2014."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxcnn import nn, ops
from jaxcnn.models.families.blocks import classifier, numbered
from jaxcnn.models.families.family import Family, Timm, number
from jaxcnn.nn.layer import Weightless


@dataclasses.dataclass(frozen=True)
class GrowTo(Weightless):
    """Stretch each spatial axis that is shorter than `size` to that length."""

    size: int

    def __call__(self, x: Array) -> Array:
        size = tuple(max(length, self.size) for length in x.shape[1:-1])
        return x if size == x.shape[1:-1] else ops.adaptive_avg_pool(x, size)


def vgg(
    num_classes: int = 1000,
    depths: Sequence[int] = (1, 1, 2, 2, 2),
    widths: Sequence[int] = (64, 128, 256, 512, 512),
    hidden: int = 4096,
    dropout: float = 0.5,
    batch_norm: bool = False,
) -> nn.Sequential:
    """Stages of 3×3 convolutions, each ending in a max pool, then two hidden layers.

    The hidden layers are convolutions that slide over an image larger than 224, as in the paper's testing.
    """
    norm = [nn.BatchNorm()] if batch_norm else []
    stages = [
        nn.Sequential(*[nn.Conv(width, 3), *norm, nn.ReLU()] * depth, nn.MaxPool(2))
        for depth, width in zip(depths, widths, strict=True)
    ]
    hidden_layers = nn.Sequential(
        *(GrowTo(7), nn.Conv(hidden, 7, padding="valid"), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Conv(hidden, 1), nn.ReLU()),
    )
    return nn.Sequential(
        **numbered("stage", stages, 1),
        hidden=hidden_layers,
        pool=nn.GlobalAvgPool(),
        **classifier(num_classes, dropout),
    )


def _timm_module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case ["head"]:
            return "head.fc"
        case ["hidden", conv]:
            return f"pre_logits.fc{number(conv) + 1}"
    return f"features.{list(model.paths()).index('/'.join(path))}"  # timm has the stages in one list


_PLAIN = {
    "vgg11": {"depths": (1, 1, 2, 2, 2)},
    "vgg13": {"depths": (2, 2, 2, 2, 2)},
    "vgg16": {"depths": (2, 2, 3, 3, 3)},
    "vgg19": {"depths": (2, 2, 4, 4, 4)},
}
VARIANTS = _PLAIN | {f"{name}_bn": {**options, "batch_norm": True} for name, options in _PLAIN.items()}
FAMILY = Family(vgg, timm=Timm(VARIANTS, _timm_module))
