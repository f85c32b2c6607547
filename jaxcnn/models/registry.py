"""Models by name."""

import fnmatch
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxcnn import nn
from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.families import FAMILIES
from jaxcnn.models.spec import named

LISTING = "`jaxcnn models` and models.names() list them all"
MODELS: dict[str, Callable[..., nn.Sequential]] = {
    name: partial(family.build, **options)
    for family in FAMILIES.values()
    for name, options in {**family.variants, **(family.timm.variants if family.timm else {})}.items()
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
        raise unknown("model", name, MODELS, LISTING)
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
