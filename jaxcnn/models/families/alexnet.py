"""AlexNet, in the one-tower form of Krizhevsky, 2014."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.family import Family


def alexnet(
    num_classes: int = 1000,
    widths: Sequence[int] = (64, 192, 384, 256, 256),
    hidden: int = 4096,
    dropout: float = 0.5,
) -> nn.Sequential:
    """Five convolutions of the given widths and two hidden layers, for images of 63 pixels and more."""
    first, second, *rest = widths
    pool = nn.MaxPool(3, stride=2)
    return nn.Sequential(
        *(nn.Conv(first, 11, stride=4, padding=2), nn.ReLU(), pool),
        *(nn.Conv(second, 5), nn.ReLU(), pool),
        *(layer for width in rest for layer in (nn.Conv(width, 3), nn.ReLU())),
        *(pool, nn.AdaptiveAvgPool(6), nn.Flatten()),
        *(nn.Dropout(dropout), nn.Dense(hidden, kernel_init="he_uniform"), nn.ReLU()) * 2,
        head=nn.Dense(num_classes),
    )


FAMILY = Family(alexnet, {"alexnet": {}})
