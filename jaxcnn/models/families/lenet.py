"""Small nets for small images."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier


def lenet5(num_classes: int = 10) -> nn.Sequential:
    """LeNet-5 in today's form, with ReLU and max pooling, for 28×28 images. LeCun et al., 1998."""
    return nn.Sequential(
        *(nn.Conv(6, 5), nn.ReLU(), nn.MaxPool(2)),
        *(nn.Conv(16, 5, padding="valid"), nn.ReLU(), nn.MaxPool(2)),
        *(nn.Flatten(), nn.Dense(120), nn.ReLU(), nn.Dense(84), nn.ReLU()),
        head=nn.Dense(num_classes),
    )


def convnet(num_classes: int = 10, widths: Sequence[int] = (32, 64), dropout: float = 0.25) -> nn.Sequential:
    """A 3×3 convolution, BatchNorm, ReLU and a 2×2 max pool for each width, then a linear head."""
    layers = [layer for w in widths for layer in (nn.Conv(w, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2))]
    return nn.Sequential(*layers, nn.Flatten(), **classifier(num_classes, dropout))
