"""From a config to a call of `fit`."""

import dataclasses
import os
from typing import Any

from jaxcnn import data, models, nn
from jaxcnn.config import schema
from jaxcnn.config.reading import read
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import decoder
from jaxcnn.models.heads import is_per_pixel
from jaxcnn.models.storage import local_path
from jaxcnn.models.weights import blank_weights, example_for
from jaxcnn.training import Run, fit, folder, identity, make_optimizer
from jaxcnn.training.options import Options

# These change no result. The data and the starting weights may move: `fit` compares what they hold.
_FREE_ON_RESUME = (
    *(f"train.{field.name}" for field in dataclasses.fields(Options) if field.metadata["free"]),
    *("data.path", "model.pretrained"),
)


def train(
    config: schema.Config, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: Any
) -> Run:
    """Make the run that a config describes. `options`, such as a callback, go to `fit`."""
    if config.sweep is not None:
        raise JaxcnnError("this config has a [sweep] table. Run it with jaxcnn sweep, or take the table out.")
    check_folder(config, out, "run", resume)
    dataset, trained = load_inputs(config, out)
    model, optimizer, arguments = build(config, dataset, trained)
    arguments |= {"out": out, "resume": resume, "config": config.to_toml()}
    return fit(model, dataset, optimizer, **arguments | options)


def load_inputs(
    config: schema.Config, out: str | os.PathLike[str] | None = None
) -> tuple[data.Dataset, models.Trained | None]:
    """The data, and any weights to start from, with a head that suits the data. `out` is the run's folder."""
    if not config.model.pretrained:
        build_model(config.model, 2)  # refuse a mistake before the data is read
        return load_data(config.data), None
    trained = models.open_model(config.model.pretrained)
    if out is not None and trained.preprocessing.crop_rounding == "floor" and _began_with_rounded_crops(out):
        trained = trained.with_preprocessing(crop_rounding="nearest")
    dataset = load_data(config.data, trained)
    task = dataset.task
    if task.kind == "segmentation" and not trained.is_per_pixel:
        trained = trained.with_decoder(task)
    elif not task.names or (trained.task.kind, trained.task.names) != (task.kind, task.names):
        trained = trained.with_head(task, outputs=_outputs(dataset))
    return dataset, trained


def build(
    config: schema.Config, dataset: data.Dataset, trained: models.Trained | None
) -> tuple[Any, Any, dict[str, Any]]:
    """The model, the optimiser and the other arguments of `fit`. The config's numbers may be traced."""
    return (
        trained or _untrained(config.model, dataset),
        lambda steps: make_optimizer(**dict(config.optimizer), steps=steps),
        {"augment": data.Augmentation(**dict(config.augment)), **dict(config.train)},
    )


def load_data(section: schema.Data, trained: models.Trained | None = None) -> data.Dataset:
    """The data that a config names, prepared for a trained model if one is given."""
    settings = section.model_dump(exclude={"path"})
    if trained is not None:
        steps = trained.preprocessing
        if size := settings.pop("size"):
            sides = (size,) * (len(steps.shape) - 1) if isinstance(size, int) else size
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


def _untrained(section: schema.Model, dataset: data.Dataset) -> nn.Layer:
    model = build_model(section, _outputs(dataset))
    if dataset.task.kind != "segmentation" or not section.name:
        return model
    blank, x = blank_weights(model, dataset.preprocessing), example_for(dataset.preprocessing)
    return model if is_per_pixel(model, blank, x) else decoder.around(model, blank, x, dataset.task.outputs)


def _outputs(dataset: data.Dataset) -> int:
    if dataset.task.outputs:
        return dataset.task.outputs
    shape = dataset.train.targets.shape[1:]
    return 1 if shape in ((), dataset.preprocessing.shape[:-1]) and len(shape) != 1 else shape[-1]


def _began_with_rounded_crops(out: str | os.PathLike[str]) -> bool:
    """Runs of format 1 cropped as timm does for transformers' checkpoints too, and must go on so."""
    markers = [path for kind in ("run", "sweep") if (path := local_path(out) / f"{kind}.json").exists()]
    return any(b"crop_rounding" not in marker.read_bytes() for marker in markers)


def check_folder(config: schema.Config, out: str | os.PathLike[str] | None, kind: str, resume: bool) -> None:
    """Refuse, before the data is read, a folder that holds another "run" or "sweep"."""
    if out is None or not ((path := local_path(out)) / f"{kind}.json").exists():
        return
    if not resume:
        raise folder.already_there(path, kind)
    if (path / "config.toml").exists():
        binding = {key: value for key, value in config.flat().items() if key not in _FREE_ON_RESUME}
        if changes := identity.changes(read(path / "config.toml").flat(), binding):
            raise folder.cannot_resume(path, changes)
