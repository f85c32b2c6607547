"""What a family's file declares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxcnn import nn

Options = dict[str, Any]
Naming = Callable[[nn.Sequential, Sequence[str]], str]


@dataclasses.dataclass(frozen=True)
class Timm:
    """How timm holds a family.

    Attributes:
        variants: the builder's options for each of timm's architectures, under its name there.
        module: timm's name for a model's layer with weights, given the parts of that layer's path.
        arguments: the builder's name for each of timm's `model_args` that it follows.
        options: what timm keeps fixed where those arguments would change it here.
        linear: for an architecture, how the names of its `Linear` modules end, the head's aside.
        unused: how the names start of weights that play no part in the logits.
    """

    variants: Mapping[str, Options]
    module: Naming
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    options: Options = dataclasses.field(default_factory=dict)
    linear: Callable[[str], tuple[str, ...]] = lambda architecture: ()
    unused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Family:
    """A builder, and its options for each variant: those that timm has, and any others."""

    build: Callable[..., nn.Sequential]
    variants: Mapping[str, Options] = dataclasses.field(default_factory=dict)
    timm: Timm | None = None


def number(name: str) -> int:
    """The number that a layer's name ends in.

    >>> number("block12")
    12
    """
    return int(name[len(name.rstrip("0123456789")) :])
