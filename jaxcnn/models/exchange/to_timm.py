"""A trained model as a folder that timm loads."""

import dataclasses
import json
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import storage
from jaxcnn.models.exchange.from_timm import ARCHITECTURES
from jaxcnn.models.exchange.source import torch_name
from jaxcnn.models.registry import create
from jaxcnn.models.weights import blank_weights, by_name, check_weights

if TYPE_CHECKING:
    from jaxcnn.models.trained import Trained

_INSTEAD = "Export it to a name that ends in .onnx instead."


def write(trained: "Trained", folder: str | os.PathLike[str]) -> None:
    """Write what `timm.create_model(f"local-dir:{folder}", pretrained=True)` loads, to the same logits."""
    folder = storage.local_path(folder)
    architecture = _architecture(trained.model)
    steps, task, timm = trained.preprocessing, trained.task, ARCHITECTURES[architecture]
    if len(steps.shape) != 3 or steps.offset or task.kind == "heads":
        raise JaxcnnError(f"timm's models take one image, and this one takes {steps.describe()}. {_INSTEAD}")
    arrays = by_name(trained.params, trained.state)
    check_weights(arrays, by_name(*blank_weights(trained.model, steps)), "params and state")
    if task.mean:  # timm has no step that brings values back to the user's units
        arrays["params/head/kernel"] = arrays["params/head/kernel"] * np.array(task.std, ndmin=2)
        arrays["params/head/bias"] = arrays["params/head/bias"] * np.array(task.std) + np.array(task.mean)

    model: Any = trained.model
    tensors = {}
    for path, array in arrays.items():
        name, tensor = torch_name(model, timm.module, path), np.asarray(array, np.float32)
        module = name.rpartition(".")[0]
        if path.endswith("/kernel"):  # (*window, in, out) to (out, in, *window)
            tensor = tensor.transpose(-1, -2, *range(tensor.ndim - 2))
            if path == "params/head/kernel" or module.endswith(timm.linear(architecture)):
                tensor = tensor.reshape(tensor.shape[:2])
            elif tensor.ndim == 2:
                tensor = tensor[..., None, None]
        elif path.endswith("/variance"):
            tensors[f"{module}.num_batches_tracked"] = np.zeros((), np.int64)
        tensors[name] = np.asarray(tensor, order="C")

    outputs = model["head"].features if "head" in model.children else 0
    *sides, channels = steps.shape
    first = next(path for path in model.paths() if f"params/{path}/kernel" in arrays)
    config = {
        "architecture": architecture,
        "num_classes": outputs,
        **({"label_names": task.names} if len(task.names) == outputs > 0 else {}),
        **({} if channels == 3 else {"model_args": {"in_chans": channels}}),
        "pretrained_cfg": {
            "input_size": (channels, *sides),
            "mean": np.broadcast_to(steps.mean, channels).tolist(),
            "std": np.broadcast_to(steps.std, channels).tolist(),
            **{key: getattr(steps, key) for key in ("interpolation", "crop_pct", "crop_mode")},
            "num_classes": outputs,
            "first_conv": timm.module(model, first.split("/")),
            "classifier": timm.module(model, ["head"]),
        },
        "jaxcnn_task": task.kind,  # timm has no word for it
    }
    storage.replace_file(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
    storage.replace_file(folder / "config.json", json.dumps(config, indent=1).encode())


def _architecture(model: nn.Layer) -> str:
    """timm's name for a model, which its layers alone decide: a saved one has no other record."""
    if isinstance(model, nn.Sequential):
        head = model.children.get("head")
        body = _in_inference(model if head is None else model[:-1])
        if head is None or (model[-1] is head and isinstance(head, nn.Dense) and head.use_bias):
            for name in ARCHITECTURES:
                candidate = create(name)[:-1]
                if _outline(candidate) == _outline(body) and _in_inference(candidate) == body:
                    return name
    raise JaxcnnError(
        "timm has no architecture with this model's layers. It has those of models.create(name) for its own "
        f"names, with any head, dropout and input channels, but no other depths or widths. {_INSTEAD}"
    )


def _outline(model: Any) -> list[str]:
    """Enough to rule most models out quickly."""
    return [path for path in model.paths() if "drop" not in path and path.count("/") < 2]


def _in_inference(model: nn.Layer) -> nn.Layer:
    """The model without the layers and settings that matter in training alone."""

    def plain(path: str, layer: nn.Layer) -> nn.Layer:
        if isinstance(layer, nn.BatchNorm):
            return nn.BatchNorm(eps=layer.eps)
        if isinstance(layer, nn.Conv | nn.Dense):
            return dataclasses.replace(layer, kernel_init="he_uniform")
        if isinstance(layer, nn.Sequential | nn.Residual):
            return layer.with_children(
                {n: c for n, c in layer.children.items() if not isinstance(c, nn.Dropout)}
            )
        return layer

    return nn.map_layers(plain, model)
