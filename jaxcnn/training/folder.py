"""A run's folder. However the process ends, what lies there can be resumed."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import local_path, replace_file
from jaxcnn.training import devices, format_1, holdout, identity, reports
from jaxcnn.training.metrics import Row
from jaxcnn.training.options import Options
from jaxcnn.training.problems import Problem

VERSION = 2
SECONDS_BETWEEN_PLOTS = 30


class RunFolder:
    """The only writer of a run's or a sweep's files. All hosts call each method, and the first one writes."""

    def __init__(self, path: str | os.PathLike[str], kind: str = "run") -> None:
        self.path, self.kind = local_path(path), kind
        self._marker = self.path / f"{kind}.json"
        self._held = contextlib.ExitStack()
        self._board: Any = None
        self._rows = 0
        self._plotted = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def inherited(self) -> dict[str, str] | None:
        """The stored settings, if this was begun in format 1, whose defaults then still hold."""
        stored = self._stored() if self._marker.exists() else {}
        return stored.get("settings") if 1 in (stored.get("version"), stored.get("begun_in")) else None

    def claim(self, run: dict[str, Any], problem: Problem, options: Options) -> None:
        """Lock the folder, and start the run with this identity there, or check that it is the stored one."""
        run = identity.with_data(run, problem.fingerprint())

        def claim() -> None:
            import filelock

            self._check(run, problem, options.resume)  # before a lock leaves a file among others'
            self.path.mkdir(parents=True, exist_ok=True)
            try:  # the system releases this lock even after kill -9
                self._held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise JaxcnnError(
                    f"another process is writing {self.path}. Stop it, or choose another folder."
                ) from None
            self._check(run, problem, options.resume)
            if options.tensorboard:
                self._board = self._held.enter_context(reports.tensorboard_writer(self.path / "tensorboard"))
            versions = {"version": VERSION, "begun_in": 1 if self.inherited() else VERSION}
            replace_file(self._marker, json.dumps(versions | run, indent=1).encode())
            if problem.dataset is not None:
                holdout.record(self.path, problem.dataset)
            if options.config is not None:
                replace_file(self.path / "config.toml", options.config.encode())

        self.write(claim)

    def check_shared(self, seen: int) -> None:
        """Refuse hosts that do not all see the same number of checkpoints."""
        if len(set(devices.gather(seen))) > 1:
            raise JaxcnnError(f"the hosts see different checkpoints in {self.path}. Put it on a shared disk.")

    def record(self, history: Sequence[Row]) -> None:
        """Bring the metrics up to date with a history that a checkpoint already holds."""

        def record() -> None:
            # The first call starts the file again, since a killed process may have left it short.
            with (self.path / "metrics.jsonl").open("a" if self._rows else "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in history[self._rows :])
            for row in history[self._rows :] if self._board else ():
                for name, value in row.items():
                    if name != "epoch" and value is not None:
                        self._board.add_scalar(name, value, row["epoch"])
                self._board.flush()
            self._rows = len(history)
            if history and time.monotonic() > self._plotted + SECONDS_BETWEEN_PLOTS:
                self.plot(history)

        self.write(record)

    def plot(self, history: Sequence[Row]) -> None:
        """Draw the curves. Call it through `write`."""
        replace_file(self.path / "curves.png", reports.png(reports.curves(history)))
        self._plotted = time.monotonic()

    def record_test(self, scores: Row) -> None:
        """Write the scores on the test split."""
        self.write(lambda: replace_file(self.path / "test.json", json.dumps(scores).encode()))

    def _check(self, run: dict[str, Any], problem: Problem, resume: bool) -> None:
        if not self._marker.exists():
            kept = [path for path in self.path.glob("[!.]*") if path.name != "tensorboard"]
            if kept or self.path.is_file():
                raise JaxcnnError(f"{self.path} holds other files, and no {self.kind}. Choose a new folder.")
        elif not resume:
            raise already_there(self.path, self.kind)
        else:
            stored = self._stored()
            if stored["version"] == 1:
                stored, run = format_1.comparable(stored, run, problem)
            if found := identity.differences(stored, run):
                raise cannot_resume(self.path, found)

    def _stored(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._marker.read_bytes())
            newer = stored["version"] > VERSION
        except ValueError, KeyError, TypeError:
            raise JaxcnnError(
                f"{self._marker} is not a jaxcnn {self.kind}'s. Choose another folder."
            ) from None
        if newer:
            raise JaxcnnError(
                f"{self.path} has format {stored['version']}, but this jaxcnn reads {VERSION}. Upgrade it."
            )
        return stored

    def write(self, action: Callable[[], None]) -> None:
        """Do something that writes to the folder."""
        try:
            devices.on_first_host(action)
        except (OSError, JaxcnnError) as error:
            if not isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
                raise
            raise JaxcnnError(
                f"cannot write to {self.path}: {cause}. Any earlier checkpoint is intact: free some space "
                "or fix the permissions, then resume."
            ) from error


def already_there(path: Path, kind: str) -> JaxcnnError:
    """The error for starting a run or a sweep where there is one."""
    return JaxcnnError(
        f"{path} already holds a {kind}. Choose another folder, or continue it with --resume (resume=True)."
    )


def cannot_resume(path: Path, differences: Sequence[str]) -> JaxcnnError:
    """The error for resuming a run with other settings."""
    more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
    return JaxcnnError(
        f"cannot resume {path}: {'; '.join(differences[:5])}{more}. Undo that, or start in another folder."
    )
