"""Open a model that another library trained."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import storage
from jaxcnn.models.channels import adapted, with_channels
from jaxcnn.models.exchange import from_timm, from_transformers
from jaxcnn.models.exchange.hub import fetch
from jaxcnn.models.trained import Trained, load
from jaxcnn.models.weights import blank_weights, by_name, fill, read_weights


def pretrained(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    size: int | Sequence[int] | Literal["test"] | None = None,
    channels: int | None = None,
) -> Trained:
    """A timm or transformers checkpoint, by Hugging Face hub id or from a folder. It needs no PyTorch.

    The result has the source's own preprocessing and class names. Every weight must fit.

    Args:
        revision: a branch, tag or commit on the hub. An id may also end in `@revision`.
        size: the side, or `(height, width)`, to bring images to. "test" is the size and crop at which timm
            scores the checkpoint, often larger than it was trained at.
        channels: another number of input channels, to which the first convolution is adapted as in timm.
    """
    sides = None if size is None or (isinstance(size, str) and size == "test") else _sides(size)
    if channels is not None:
        check_count("channels", channels)
    file = functools.partial(fetch, source, revision=revision)
    config = storage.read_json(path := file("config.json"))
    tensors = functools.cache(lambda: read_weights(file("model.safetensors")))
    with storage.interpreting(path):
        if "architecture" in config:
            found = from_timm.describe(config, tensors, test_size=size is not None and not sides)
        elif "model_type" in config:
            from_transformers.check(config)
            found = from_transformers.describe(config, storage.read_json(file("preprocessor_config.json")))
        else:
            raise JaxcnnError(f"{path} names no architecture. Give a checkpoint of timm or transformers.")
    steps = found.preprocessing
    steps = dataclasses.replace(steps, shape=(*sides, steps.shape[-1])) if sides else steps
    blank = blank_weights(found.model, steps)
    params, state = fill(blank, found.convert(tensors(), by_name(*blank)), f"the weights of {source}")
    trained = Trained(found.model, params, state, found.task, steps)
    return trained if channels is None else adapted(trained, with_channels(steps, channels))


def _sides(size: Any) -> tuple[int, ...]:
    sides = np.asarray(size, object)
    if sides.shape not in ((), (2,)) or not all(isinstance(n, Integral) and int(n) > 0 for n in sides.flat):
        raise JaxcnnError(f'size={size!r} must be a side in pixels, (height, width) or "test".')
    return tuple(np.broadcast_to(sides, 2))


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
