"""LeNet."""

from jaxcnn import nn
from jaxcnn.models.families.family import Family


def lenet5(num_classes: int = 10) -> nn.Sequential:
    """LeNet-5 in today's form, with ReLU and max pooling, for 28×28 images. LeCun et al., 1998."""
    return nn.Sequential(
        *(nn.Conv(6, 5), nn.ReLU(), nn.MaxPool(2)),
        *(nn.Conv(16, 5, padding="valid"), nn.ReLU(), nn.MaxPool(2)),
        *(nn.Flatten(), nn.Dense(120), nn.ReLU(), nn.Dense(84), nn.ReLU()),
        head=nn.Dense(num_classes),
    )


FAMILY = Family(lenet5, {"lenet5": {}})
