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
from jaxcnn.models import Trained
from jaxcnn.models.storage import replace_file
from jaxcnn.training import checkpoints, devices, identity, reports
from jaxcnn.training.reports import Row

VERSION = 1
SECONDS_BETWEEN_PLOTS = 30


class RunFolder:
    """The only writer of a run's files. With several hosts, all call each method and the first one writes."""

    def __init__(self, path: str | os.PathLike[str], kind: str = "run") -> None:
        self.path, self.kind = Path(path).expanduser(), kind
        self._marker = self.path / f"{kind}.json"
        self._held = contextlib.ExitStack()
        self._board: Any = None
        self._rows = 0
        self._plotted = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def claim(self, run: dict[str, Any], *, resume: bool, config: str | None, tensorboard: bool) -> None:
        """Lock the folder, and start the run with this identity there, or check that it is the stored one."""

        def claim() -> None:
            import filelock

            self._check(run, resume)  # before the lock as well, which would leave a file among others'
            self.path.mkdir(parents=True, exist_ok=True)
            try:  # the system releases this lock even after kill -9
                self._held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise JaxcnnError(
                    f"another process is writing {self.path}. Stop it, or choose another folder."
                ) from None
            self._check(run, resume)
            if tensorboard:
                self._board = self._held.enter_context(reports.tensorboard_writer(self.path / "tensorboard"))
            replace_file(self._marker, json.dumps({"version": VERSION, **run}, indent=1).encode())
            if config is not None:
                replace_file(self.path / "config.toml", config.encode())

        self.write(claim)

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The last checkpoint, if there is one."""
        folder = self.path / "checkpoints"
        number = checkpoints.latest(folder)
        if len(set(devices.gather(number))) > 1:
            raise JaxcnnError(f"the hosts see different checkpoints in {folder}. Put it on a shared disk.")
        return checkpoints.restore(folder, like) if number else None

    def checkpoint(self, tree: Any, progress: dict[str, Any]) -> None:
        """Replace the checkpoint."""
        self.write(lambda: checkpoints.save(self.path / "checkpoints", tree, progress))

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
                self._plot(history)

        self.write(record)

    def finish(self, history: Sequence[Row], trained: Trained) -> None:
        """Write the model and the last curves."""

        def finish() -> None:
            trained.save(self.path / "model")
            self._plot(history)

        self.write(finish)

    def record_test(self, scores: Row) -> None:
        """Write the scores on the test split."""
        self.write(lambda: replace_file(self.path / "test.json", json.dumps(scores).encode()))

    def _check(self, run: dict[str, Any], resume: bool) -> None:
        if not self._marker.exists():
            kept = [path for path in self.path.glob("[!.]*") if path.name != "tensorboard"]
            if kept or self.path.is_file():
                raise JaxcnnError(f"{self.path} holds other files, and no {self.kind}. Choose a new folder.")
        elif not resume:
            raise already_there(self.path, self.kind)
        elif found := identity.differences(self._stored(), run):
            raise cannot_resume(self.path, found)

    def _stored(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._marker.read_bytes())
            newer = stored["version"] > VERSION
        except (ValueError, KeyError, TypeError):
            raise JaxcnnError(
                f"{self._marker} is not a jaxcnn {self.kind}'s. Choose another folder."
            ) from None
        if newer:
            raise JaxcnnError(
                f"{self.path} has format {stored['version']}, but this jaxcnn reads {VERSION}. Upgrade it."
            )
        return stored

    def _plot(self, history: Sequence[Row]) -> None:
        replace_file(self.path / "curves.png", reports.png(reports.curves(history)))
        self._plotted = time.monotonic()

    def write(self, action: Callable[[], None]) -> None:
        """Do something that writes to the folder."""
        try:
            devices.on_first_host(action)
        except OSError as error:
            raise JaxcnnError(
                f"cannot write to {self.path}: {error}. Any earlier checkpoint is intact: free some space "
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
