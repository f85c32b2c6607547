"""Models by name."""

import fnmatch
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxcnn import nn
from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.families.alexnet import alexnet
from jaxcnn.models.families.cnn_lstm import cnn_lstm
from jaxcnn.models.families.convnext import convnext
from jaxcnn.models.families.efficientnet import efficientnet
from jaxcnn.models.families.googlenet import googlenet
from jaxcnn.models.families.lenet import convnet, lenet5
from jaxcnn.models.families.mobilenet import mobilenet_v2, mobilenet_v3
from jaxcnn.models.families.resnet import resnet
from jaxcnn.models.families.unet import unet
from jaxcnn.models.families.vgg import vgg
from jaxcnn.models.spec import named

MODELS: dict[str, Callable[..., nn.Sequential]] = {
    "alexnet": alexnet,
    "cnn_lstm": cnn_lstm,
    "convnet": convnet,
    "convnext_tiny": convnext,
    "efficientnet_b0": efficientnet,
    "googlenet": googlenet,
    "lenet5": lenet5,
    "mobilenet_v2": mobilenet_v2,
    "mobilenet_v3_small": mobilenet_v3,
    "resnet18": resnet,
    "resnet20": partial(resnet, num_classes=10, depths=(3, 3, 3), widths=(16, 32, 64), small_images=True),
    "resnet34": partial(resnet, depths=(3, 4, 6, 3)),
    "resnet50": partial(resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "unet": unet,
    "vgg11": vgg,
    "vgg16": partial(vgg, depths=(2, 2, 3, 3, 3)),
}


def names(pattern: str = "*") -> list[str]:
    """The names that `create` takes and a shell-style pattern matches. A bare word matches anywhere.

    >>> names("vgg1[16]")
    ['vgg11', 'vgg16']
    """
    pattern = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
    return sorted(fnmatch.filter(MODELS, pattern.lower()))


def create(name: str, num_classes: int | None = None, **options: Any) -> nn.Sequential:
    """A model without weights. Its last layer is `head`, so `model[:-1]` gives the features.

    `num_classes` is the number of outputs, by default the usual one, and `options` go to the family.

    >>> create("resnet18", num_classes=10)["head"].features
    10
    """
    family = named(name, MODELS)
    if family is None:
        raise unknown("model", name, MODELS)
    known = inspect.signature(family).parameters
    for option, value in options.items():
        if option not in known:
            raise unknown(f"{name} option", option, known)
        if isinstance(value, str) or (isinstance(known[option].default, bool) and value not in (0, 1)):
            raise JaxcnnError(f"{option}={value!r} must be like its default, {known[option].default}.")
    if num_classes is not None:
        check_count("num_classes", num_classes)
        options["num_classes"] = num_classes
    try:
        return family(**options)
    except JaxcnnError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        defaults = {option: known[option].default for option in options}
        raise JaxcnnError(
            f"cannot make {name} with {options} ({error}). Use values like the defaults, {defaults}, "
            "with as many depths as widths."
        ) from error
