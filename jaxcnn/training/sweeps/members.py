"""A sweep's members, their ranking, and the files that hold them."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import replace_file
from jaxcnn.training.reports import Row
from jaxcnn.training.sweeps.space import Settings

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(eq=False)
class Member:
    """One setting trained with one seed. `history` has a row per epoch, as a `Run`'s does."""

    number: int
    settings: Settings
    seed: int
    history: list[Row] = dataclasses.field(default_factory=list, repr=False)
    diverged: bool = False


Trial = Sequence[Member]  # those that share their settings


def rank(trial: Trial, metric: str, epoch: int | None = None) -> tuple[float, ...]:
    """A sort key, best first: by the epochs survived, then by the mean over seeds at `epoch` or the last.

    One seed that diverges puts the whole setting last.
    """
    epochs = min(len(member.history) for member in trial)
    epochs = epochs if epoch is None else min(epochs, epoch)
    if any(member.diverged and (epoch is None or len(member.history) < epoch) for member in trial):
        return (math.inf,)

    def mean(name: str) -> float:
        return statistics.fmean(member.history[epochs - 1][name] for member in trial)

    return -epochs, -mean(metric) if metric == "val_accuracy" else 0, mean("val_loss")


@dataclasses.dataclass(frozen=True)
class Shelf:
    """A safetensors file per member, with its history and, while they may be needed, its arrays."""

    folder: Path

    def put(self, member: Member, arrays: Arrays) -> None:
        """Replace a member's file, whole or not at all."""
        progress = json.dumps({"history": member.history, "diverged": member.diverged})
        self.folder.mkdir(exist_ok=True)
        arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
        replace_file(self._path(member), safetensors.numpy.save(arrays, {"progress": progress}))

    def arrays(self, member: Member) -> Arrays:
        with self._open(member) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)

    def drop_arrays(self, member: Member) -> None:
        with self._open(member) as file:
            has_arrays = bool(file.keys())
        if has_arrays:
            self.put(member, {})

    def recall(self, member: Member) -> None:
        """Bring a member up to where an earlier process left it."""
        if self._path(member).exists():
            with self._open(member) as file:
                progress = json.loads(file.metadata()["progress"])
            member.history, member.diverged = progress["history"], progress["diverged"]

    def _open(self, member: Member) -> Any:
        try:
            return safetensors.safe_open(self._path(member), "numpy")
        except safetensors.SafetensorError as error:
            raise JaxcnnError(
                f"{self._path(member)} is damaged ({error}). Delete it, and that member is trained again."
            ) from error

    def _path(self, member: Member) -> Path:
        return self.folder / f"{member.number}.safetensors"
