"""The architectures. A family is one file, and one line here."""

import importlib

from jaxcnn.models.families.family import Family

_FILES = (
    "alexnet",
    "cnn_lstm",
    "convnet",
    "convnext",
    "densenet",
    "efficientnet",
    "googlenet",
    "inception",
    "lenet",
    "mobilenet",
    "mobilenet_v3",
    "mobilenet_v4",
    "regnet",
    "resnet",
    "unet",
    "vgg",
)
FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _FILES}
