"""What another library's checkpoint holds, and its PyTorch weights under our names."""

import dataclasses
import importlib.resources
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcnn import nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.errors import JaxcnnError

Renames = Sequence[tuple[str, Any]]  # arguments of `re.sub`, applied in turn


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's config in our terms. `renames` turn its dotted module names into our paths."""

    model: nn.Sequential
    renames: Renames
    task: Task
    preprocessing: Preprocessing

    def convert(self, tensors: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The tensors in float32, with our names and axis order. One with no place here keeps its name."""
        arrays: dict[str, np.ndarray] = {}
        for name, tensor in tensors.items():
            if name.endswith(".num_batches_tracked"):
                continue
            path = self._path(name, tensor.ndim)
            if path not in wanted or path in arrays:
                arrays[name] = tensor
                continue
            if tensor.ndim > 1:  # (out, in, *window) to (*window, in, out)
                tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            shape = wanted[path].shape
            if (1, 1, *tensor.shape) == shape or tensor.shape == (1, 1, *shape):
                tensor = tensor.reshape(shape)  # a dense layer is a 1×1 convolution
            arrays[path] = np.asarray(tensor, np.float32, order="C")
        return arrays

    def _path(self, name: str, rank: int) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        *modules, leaf = name.split(".")
        ours = {
            "weight": "kernel" if rank > 1 else "scale",
            "running_mean": "mean",
            "running_var": "variance",
        }
        return "/".join(
            ["state" if leaf.startswith("running_") else "params", *modules, ours.get(leaf, leaf)]
        )


def next_stage(match: re.Match[str]) -> str:
    """A replacement for a pattern whose first group counts stages from 0. Ours count from 1."""
    return f"stage{int(match[1]) + 1}."


def class_names(count: int, labels: Sequence[str] | Mapping[Any, str] | None) -> tuple[str, ...]:
    """The name of each output: its label, else ImageNet's if there are 1,000, else its number."""
    if not labels and count == 1000:
        text = importlib.resources.files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8")
        return tuple(line for line in text.splitlines() if not line.startswith("#"))
    pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels or ())
    names = {int(index): str(name) for index, name in pairs}
    if not names.keys() <= set(range(count)) or (isinstance(labels, list) and 0 < len(labels) < count):
        raise JaxcnnError(
            f"config.json has {len(names)} labels that do not fit its {count} classes. Correct it."
        )
    return tuple(names.get(index, str(index)) for index in range(count))
