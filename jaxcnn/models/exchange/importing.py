"""Open a model that another library trained."""

import functools
import os
import shlex

from jaxcnn.errors import JaxcnnError
from jaxcnn.models import storage
from jaxcnn.models.exchange import from_timm, from_transformers
from jaxcnn.models.exchange.hub import fetch
from jaxcnn.models.trained import Trained, load
from jaxcnn.models.weights import blank_weights, by_name, fill, read_weights


def pretrained(source: str | os.PathLike[str]) -> Trained:
    """A timm or transformers checkpoint, by Hugging Face hub id or from a folder. It needs no PyTorch.

    The result has the source's own preprocessing and class names. Every weight must fit.
    """
    path = fetch(source, "config.json")
    config = storage.read_json(path)
    tensors = functools.cache(lambda: read_weights(fetch(source, "model.safetensors")))
    with storage.interpreting(path):
        if "architecture" in config:
            found = from_timm.describe(config, tensors)
        elif "model_type" in config:
            from_transformers.check(config)
            processor = storage.read_json(fetch(source, "preprocessor_config.json"))
            found = from_transformers.describe(config, processor)
        else:
            raise JaxcnnError(f"{path} names no architecture. Give a checkpoint of timm or transformers.")
    blank = blank_weights(found.model, found.preprocessing)
    params, state = fill(blank, found.convert(tensors(), by_name(*blank)), f"the weights of {source}")
    return Trained(found.model, params, state, found.task, found.preprocessing)


def open_model(source: str | os.PathLike[str]) -> Trained:
    """A saved model, a run's folder, another library's checkpoint folder, or a hub id."""
    folder = storage.local_path(source)
    for candidate in (folder, folder / "model"):
        if (candidate / storage.MANIFEST).is_file():
            return load(candidate)
    for command, marker in {"train": "run.json", "sweep": "sweep.json"}.items():
        if (folder / marker).exists():
            again = shlex.join(["jaxcnn", command, "--out", str(folder), "--resume"])
            raise JaxcnnError(f"{folder} has written no model yet. Resume it, and it will: {again}")
    is_ours = folder.is_dir() and not (folder / "config.json").exists()
    return load(folder) if is_ours else pretrained(source)
