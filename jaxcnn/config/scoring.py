"""What to score a model on, by the settings and the record of the run that made it."""

import logging
import os
from pathlib import Path

from jaxcnn import data, training
from jaxcnn.config.reading import read
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.models.storage import local_path

_OF_THE_MODEL = {"path", "size", "task", "regression", "ignore"}  # its task and preprocessing settle these


def examples_for(model: str | os.PathLike[str], trained: Trained, source: str | None = None) -> data.Split:
    """The held-out examples of `source`, or else of the run's own data. The run trained on none of them."""
    run = _run_of(model)
    section = read(run / "config.toml").data if (run / "config.toml").is_file() else None
    if source is not None:
        local_path(source)
        settings = section.model_dump(include={"label_column", "skip_bad"}) if section else {}
        every = data.load_held_out(source, trained.preprocessing, trained.task, **settings)
        if len(split := training.unseen(run, every)) < len(every):
            left_out = len(every) - len(split)
            logging.getLogger("jaxcnn").warning("Left out %d examples that the run trained on.", left_out)
        return split
    if section is None:
        raise JaxcnnError(f"{model} is not a run with a config. Name the data after it.")
    settings = section.model_dump(exclude=_OF_THE_MODEL)
    dataset = data.load(section.path, task=trained.task, preprocessing=trained.preprocessing, **settings)
    return training.held_out(run, dataset)


def _run_of(model: str | os.PathLike[str]) -> Path:
    folder = local_path(model).resolve()
    return folder.parent if folder.name == "model" and (folder / "model.json").exists() else folder
