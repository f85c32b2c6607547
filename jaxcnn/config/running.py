"""From a config to a call of `fit`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax

from jaxcnn import data, models, nn
from jaxcnn.config import schema
from jaxcnn.config.reading import read
from jaxcnn.training import Run, fit, folder, identity, make_optimizer

# These change no result. The data and the starting weights may move: `fit` compares what they hold.
_FREE_ON_RESUME = (
    *("train.devices", "train.checkpoint_minutes", "train.tensorboard"),
    *("data.path", "model.pretrained"),
)


def train(
    config: schema.Config, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: Any
) -> Run:
    """Make the run that a config describes. `options`, such as a callback, go to `fit`."""
    if out is not None and (Path(out) / "run.json").exists():  # refuse before the data is read
        _check_resume(config, Path(out), resume)
    augment = data.Augmentation(**config.augment.model_dump())
    model: nn.Layer | models.Trained
    if config.model.pretrained:
        model = models.open_model(config.model.pretrained)
        dataset = load_data(config.data, model)
        if dataset.classes is None or model.classes != dataset.classes:
            key = jax.random.key(config.train.seed)
            model = model.with_head(dataset.classes, key=key, outputs=_outputs(dataset))
    else:
        build_model(config.model, 2)  # likewise
        dataset = load_data(config.data)
        model = build_model(config.model, _outputs(dataset))
    return fit(
        model,
        dataset,
        lambda steps: make_optimizer(**config.optimizer.model_dump(), steps=steps),
        augment=augment,
        out=out,
        resume=resume,
        config=config.to_toml(),
        **config.train.model_dump() | options,
    )


def load_data(section: schema.Data, trained: models.Trained | None = None) -> data.Dataset:
    """The data that a config names, prepared for a trained model if one is given."""
    settings = section.model_dump(exclude={"path"})
    if trained is not None:
        steps = trained.preprocessing
        if size := settings.pop("size"):
            sides = (size, size) if isinstance(size, int) else size
            steps = dataclasses.replace(steps, shape=(*sides, steps.shape[-1]))
        settings["preprocessing"] = steps
    return data.load(section.path, **settings)


def build_model(section: schema.Model, outputs: int) -> nn.Layer:
    """The model that a config names or lists, with this many outputs unless it says otherwise."""
    if section.layers:
        *body, last = section.layers
        if str(last.get("type")).lower() in ("dense", "conv"):
            last = {"name": "head", "features": outputs, **last}
        return models.layer_from_spec([*body, last])
    return models.create(str(section.name), **{"num_classes": outputs, **section.options})


def _outputs(dataset: data.Dataset) -> int:
    if dataset.classes:
        return len(dataset.classes)
    shape = dataset.train.targets.shape[1:]
    return 1 if shape in ((), dataset.preprocessing.shape[:-1]) and len(shape) != 1 else shape[-1]


def _check_resume(config: schema.Config, out: Path, resume: bool) -> None:
    if not resume:
        raise folder.already_a_run(out)
    if (out / "config.toml").exists():
        binding = {key: value for key, value in config.flat().items() if key not in _FREE_ON_RESUME}
        if changes := identity.changes(read(out / "config.toml").flat(), binding):
            raise folder.cannot_resume(out, changes)
