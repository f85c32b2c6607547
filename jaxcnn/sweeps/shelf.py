"""Where members wait. Those that train together are a cohort, which has checkpoints as a run does."""

import collections
import dataclasses
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxcnn.errors import JaxcnnError
from jaxcnn.sweeps.members import Member
from jaxcnn.training import checkpoints, format_1
from jaxcnn.training.checkpoints import Arrays
from jaxcnn.training.loop import Progress


class Shelf:
    """A folder of cohorts, numbered in the order that they began. A member is in the last that lists it.

    Args:
        write: runs an action that changes the folder.
    """

    def __init__(self, folder: Path, write: Callable[[Callable[[], None]], None]) -> None:
        self.folder, self.write = folder, write
        self.cohorts = 0
        self._places: dict[int, int] = {}  # each member's cohort
        self._wanted: dict[int, set[int]] = {}  # for each cohort that has arrays, the members that need them

    def recall(self, members: Sequence[Member]) -> None:
        """Bring the members up to where an earlier process left them."""
        self.write(self._convert_format_1)
        by_number = {member.number: member for member in members}
        for cohort in self._stored():
            stored, self.cohorts = checkpoints.progress(self._path(cohort)), cohort
            for number, progress in stored["members"].items():
                by_number[int(number)].progress = Progress(**progress)
            self._move(map(int, stored["members"]), cohort, stored["has_arrays"])

    def new_cohort(self) -> int:
        """The number for members that are about to train together."""
        self.cohorts += 1
        return self.cohorts

    def put(self, cohort: int, members: Sequence[Member], arrays: Sequence[Arrays]) -> None:
        """Add a checkpoint of a cohort."""
        progress = {member.number: dataclasses.asdict(member.progress) for member in members}
        self.write(lambda: self._save(cohort, progress, arrays))
        self._move(progress, cohort, has_arrays=True)

    def get(self, members: Sequence[Member]) -> list[Arrays]:
        """Each member's arrays. One cohort's are in memory at a time."""
        by_cohort, found = collections.defaultdict(list), {}
        for member in members:
            by_cohort[self._places[member.number]].append(member.number)
        for cohort, numbers in by_cohort.items():
            arrays, stored = checkpoints.restore(self._path(cohort))
            for number in numbers:
                index = stored["order"].index(number)
                found[number] = {name: np.array(array[index]) for name, array in arrays.items()}
        return [found[member.number] for member in members]

    def release(self, members: Iterable[Member]) -> None:
        """Note that these cannot win, and delete the arrays of each cohort in which nobody can."""
        for member in members:
            self._wanted.get(self._places.get(member.number, 0), set()).discard(member.number)
        for cohort in [cohort for cohort, wanted in self._wanted.items() if not wanted]:
            del self._wanted[cohort]
            self.write(lambda cohort=cohort: self._strip(cohort))  # type: ignore[misc]

    def _move(self, numbers: Iterable[int], cohort: int, has_arrays: bool) -> None:
        numbers = set(numbers)
        for number in numbers:
            self._wanted.get(self._places.get(number, 0), set()).discard(number)
            self._places[number] = cohort
        if has_arrays:
            self._wanted[cohort] = numbers

    def _save(self, cohort: int, progress: dict[Any, Any], arrays: Sequence[Arrays]) -> None:
        # One that has diverged in its first epoch has no best weights.
        names = {name: array for own in arrays for name, array in own.items()}
        stacked = {name: np.stack([own.get(name, other) for own in arrays]) for name, other in names.items()}
        stored = {"members": progress, "order": list(map(int, progress)), "has_arrays": bool(stacked)}
        checkpoints.save(self._path(cohort), stacked, stored)

    def _strip(self, cohort: int) -> None:
        progress = checkpoints.progress(self._path(cohort))["members"]
        if kept := {number: each for number, each in progress.items() if self._places[int(number)] == cohort}:
            self._save(cohort, kept, [])
        else:
            shutil.rmtree(self._path(cohort))

    def _convert_format_1(self) -> None:
        """It had a safetensors file for each member, which becomes a cohort of one."""
        for path in sorted(self.folder.glob("[0-9]*.safetensors")):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    stored = json.loads(file.metadata()["progress"])
                    arrays = {f"train.{name}": file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError as error:
                raise JaxcnnError(
                    f"{path} is damaged ({error}). Delete it, and that member is trained again."
                ) from error
            progress = {
                "history": stored["history"],
                "failure": "it diverged" if stored["diverged"] else None,
            }
            arrays, progress = format_1.checkpoint(arrays, progress, None)
            self._save(int(path.stem) + 1, {path.stem: progress}, [arrays])
            path.unlink()

    def _stored(self) -> list[int]:
        folders = (path for path in self.folder.glob("*") if path.name.isdecimal())
        return sorted(int(path.name) for path in folders if checkpoints.latest(path))

    def _path(self, cohort: int) -> Path:
        return self.folder / str(cohort)
