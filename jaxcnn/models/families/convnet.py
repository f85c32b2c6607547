"""A small net for small images."""

from collections.abc import Sequence

from jaxcnn import nn
from jaxcnn.models.families.blocks import classifier
from jaxcnn.models.families.family import Family


def convnet(num_classes: int = 10, widths: Sequence[int] = (32, 64), dropout: float = 0.25) -> nn.Sequential:
    """A 3×3 convolution, BatchNorm, ReLU and a 2×2 max pool for each width, then a linear head."""
    layers = [layer for w in widths for layer in (nn.Conv(w, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2))]
    return nn.Sequential(*layers, nn.Flatten(), **classifier(num_classes, dropout))


FAMILY = Family(convnet, {"convnet": {}})
