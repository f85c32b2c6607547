"""VGG. Simonyan and Zisserman, 2014."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxcnn import nn, ops
from jaxcnn.models.families.blocks import classifier, numbered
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
) -> nn.Sequential:
    """Stages of 3×3 convolutions, each ending in a max pool, then two hidden layers.

    The hidden layers are convolutions that slide over an image larger than 224, as in the paper's testing.
    """
    stages = [
        nn.Sequential(*[nn.Conv(width, 3), nn.ReLU()] * depth, nn.MaxPool(2))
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
