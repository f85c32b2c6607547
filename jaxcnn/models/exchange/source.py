"""What another library's checkpoint holds, and its PyTorch weights under our names."""

import dataclasses
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcnn import nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.families.family import Naming

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's config in our terms. `module` names its modules, and `unused` weights start so."""

    model: nn.Sequential
    module: Naming
    task: Task
    preprocessing: Preprocessing
    unused: tuple[str, ...] = ()

    def convert(self, tensors: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The tensors in float32, with our names and axis order. One with no place here keeps its name."""
        paths = {torch_name(self.model, self.module, path): path for path in wanted}
        arrays: dict[str, np.ndarray] = {}
        for name, tensor in tensors.items():
            if name.endswith(".num_batches_tracked") or name.startswith(self.unused):
                continue
            if name not in paths:
                arrays[name] = tensor
                continue
            if tensor.ndim > 1:  # (out, in, *window) to (*window, in, out)
                tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            shape = wanted[paths[name]].shape
            if (1, 1, *tensor.shape) == shape or tensor.shape == (1, 1, *shape):
                tensor = tensor.reshape(shape)  # a dense layer is a 1×1 convolution
            arrays[paths[name]] = np.asarray(tensor, np.float32, order="C")
        return arrays


def torch_name(model: nn.Sequential, module: Naming, path: str) -> str:
    """The key in a state dict of an array such as `params/stem/conv/kernel`."""
    _, *layer, leaf = path.split("/")
    return f"{module(model, layer)}.{'gamma' if layer[-1] == 'gain' else _LEAVES.get(leaf, leaf)}"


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
