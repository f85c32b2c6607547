"""Which examples a run trained on, so that it is never scored on one of them."""

import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxcnn.data import Dataset, Split, format_1
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import storage
from jaxcnn.models.weights import read_weights
from jaxcnn.training.identity import DATA

RECORD = "examples.safetensors"


def record(folder: Path, dataset: Dataset) -> None:
    """Write the identities of the training and the validation examples."""
    identities = {"train": dataset.train.identities, "validation": dataset.validation.identities}
    storage.replace_file(folder / RECORD, safetensors.numpy.save(identities))


def unseen(run: str | os.PathLike[str], split: Split) -> Split:
    """A split less the examples that the run or sweep in a folder trained on, if it has a record of them."""
    if not (path := storage.local_path(run) / RECORD).exists():
        return split
    is_new = ~np.isin(split.identities, read_weights(path)["train"])
    if not is_new.any():
        raise JaxcnnError(f"{run} was trained on every one of these examples. Score it on others.")
    return split if is_new.all() else split.subset(is_new)


def held_out(run: str | os.PathLike[str], dataset: Dataset) -> Split:
    """What to score a run or a sweep on, from its own data loaded again, which may have changed since.

    That is the test split or, without one, those examples that the run held out for validation.
    """
    folder = storage.local_path(run)
    if dataset.test:
        return unseen(folder, dataset.test)
    if not (folder / RECORD).exists():
        return _unchanged_validation(folder, dataset)
    whole = dataset.validation.joined(dataset.train)
    was_held = np.isin(whole.identities, read_weights(folder / RECORD)["validation"])
    if not was_held.any():
        raise JaxcnnError(f"this data has no example that {run} held out. Name other data to score it on.")
    return unseen(folder, whole.subset(was_held))


def _unchanged_validation(folder: Path, dataset: Dataset) -> Split:
    """Format 1 has only a fingerprint, which tells whether the same examples were drawn to train on."""
    for marker in filter(Path.exists, [folder / "run.json", folder / "sweep.json"]):
        with storage.interpreting(marker):
            stored = storage.read_json(marker)["settings"][f"{DATA}train"]
        if stored in (format_1.fingerprint(dataset)["train"], dataset.fingerprint["train"]):
            return dataset.validation
    raise JaxcnnError(
        f"the data has changed since {folder} was trained, and that run has no record of which examples it "
        "held out. Undo the change, or name other data to score it on."
    )
