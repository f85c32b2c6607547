"""The loop around the step: epochs, validation, checkpoints and signals."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxcnn.errors import JaxcnnError
from jaxcnn.training import devices
from jaxcnn.training.evaluation import Evaluation
from jaxcnn.training.feeds import CHUNK_STEPS, Chunk, Feed
from jaxcnn.training.folder import RunFolder
from jaxcnn.training.reports import Row
from jaxcnn.training.step import Batch, Trainer, TrainState, Weights


class Diverged(JaxcnnError):
    """The loss or the weights stopped being finite."""


@dataclasses.dataclass
class Position:
    """How far a run has come: the finished epochs, and the sums of the one under way."""

    history: list[Row] = dataclasses.field(default_factory=list)
    batches: int = 0
    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


@dataclasses.dataclass
class Loop:
    """Trains an epoch at a time. `monitor` names the metric whose best weights are kept, if any are."""

    trainer: Trainer
    state: TrainState
    feed: Feed
    validate: Callable[[Weights], Evaluation] | None
    monitor: str | None
    folder: RunFolder | None
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self.position = Position()
        self.best = self.weights() if self.monitor else None
        self._signal = 0
        self._steps_per_call = 1
        self._saved = self._clock = time.monotonic()

    def restore(self) -> None:
        """Go on from the folder's checkpoint, if it has one."""
        if self.folder is None:
            return
        if stored := self.folder.restore({"train": self.state, "best": self.best}):
            self.state = devices.replicate(self.feed.mesh, stored[0]["train"])
            self.best, self.position = stored[0]["best"], Position(**stored[1])
        self.folder.record(self.position.history)

    def weights(self) -> Weights:
        """A copy on the host of the weights to predict with, which the next step cannot take away."""
        return jax.tree.map(np.array, self.trainer.weights(self.state))

    def best_epoch(self) -> int:
        """The first epoch with the best value of the monitored metric, or else the last epoch."""
        history = self.position.history
        if not history or self.monitor is None:
            return len(history)
        choose = max if self.monitor == "val_accuracy" else min
        return choose(history, key=lambda row: row[self.monitor or ""])["epoch"]

    def epoch(self, show: Callable[[int], object]) -> Row:
        """Finish the epoch under way, calling `show` with the number of its batches that are done."""
        position, self._clock = self.position, time.monotonic()
        chunks = self.feed.chunks(len(position.history), position.batches, lambda: self._steps_per_call)
        chunk, wanted = next(chunks, None), self._steps_per_call
        while self._confer(chunk, wanted) and chunk:
            started, done = time.monotonic(), chunk
            self.state, losses = self._steps(self.state, done.arrays, done.rows, np.int32(done.steps))
            chunk = next(chunks, None)  # while the devices work
            self._tally(np.asarray(losses)[: done.steps].tolist(), done.batch_size)
            wanted = steps_per_call((time.monotonic() - started) / done.steps)
            show(position.batches)
        if not position.examples:
            raise JaxcnnError(
                f"the data gave no batch in epoch {len(position.history) + 1}. Make it restart."
            )
        return self._end_epoch()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Put off Ctrl-C and SIGTERM until a checkpoint is written. A second signal acts at once."""
        if self.folder is None or threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(number: int, frame: object) -> None:
            if self._signal:
                raise _stop(number)
            self._signal = number

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if number := devices.gather(self._signal).max():
            raise _stop(number)

    @functools.cached_property
    def _steps(self) -> Any:
        trainer, mesh = self.trainer, self.feed.mesh

        def steps(state: TrainState, arrays: Batch, rows: Array, count: Array) -> tuple[TrainState, Array]:
            def batch_at(index: Array) -> Batch:
                return devices.split(mesh, (arrays[0][rows[index]], arrays[1][rows[index]]))

            return trainer.steps(state, batch_at, count, len(rows))

        return jax.jit(steps, donate_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def _confer(self, chunk: Chunk | None, wanted: int) -> bool:
        """Between chunks, settle with the other hosts what comes next. Returns whether a chunk does."""
        due = self.folder is not None and time.monotonic() > self._saved + self.checkpoint_seconds
        votes = devices.gather([due, self._signal, wanted, *(chunk[2:] if chunk else (0, 0))])
        if (votes[:, 3:] != votes[0, 3:]).any():
            raise JaxcnnError("the hosts' batches differ in number or size. Give each an equal share.")
        due, number, self._steps_per_call = votes[:, :3].max(0).tolist()
        if (due or number) and self.position.batches:
            self._check_weights()
            self._checkpoint()
        if number:
            raise _stop(number)
        return chunk is not None

    def _tally(self, losses: list[float], batch_size: int) -> None:
        for index, loss in enumerate(losses):  # one by one, so that the sum is the same for any chunks
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is {loss}", steps_ago=len(losses) - 1 - index)
            self.position.batches += 1
            self.position.examples += batch_size
            self.position.loss += loss * batch_size

    def _end_epoch(self) -> Row:
        self._check_weights()
        position, weights = self.position, self.weights()
        scores = self.validate(weights) if self.validate else None
        if scores and not math.isfinite(scores.loss):
            raise self._diverged(f"the validation loss is {scores.loss}")
        row = {
            "epoch": len(position.history) + 1,
            "train_loss": position.loss / position.examples,
            "val_loss": scores and scores.loss,
            "val_accuracy": scores and scores.accuracy,
            "seconds": round(self._seconds(), 3),
        }
        self.position = Position([*position.history, row])
        if self.monitor and self.best_epoch() == row["epoch"]:
            self.best = weights
        if self.folder:
            self._checkpoint()
            self.folder.record(self.position.history)
        return row

    def _seconds(self) -> float:
        """The time that this epoch has taken, in this process and in earlier ones."""
        before, self._clock = self._clock, time.monotonic()
        self.position.seconds += self._clock - before
        return self.position.seconds

    def _checkpoint(self) -> None:
        assert self.folder is not None
        self._seconds()
        self.folder.checkpoint({"train": self.state, "best": self.best}, dataclasses.asdict(self.position))
        self._saved = time.monotonic()

    def _check_weights(self) -> None:
        # The last update comes after the last loss, and must not spoil a checkpoint.
        if not all(
            np.isfinite(leaf).all() for leaf in jax.tree.leaves((self.state.params, self.state.state))
        ):
            raise self._diverged("the weights are not finite")

    def _diverged(self, what: str, steps_ago: int = 0) -> Diverged:
        kept = f" Any checkpoint in {self.folder.path} is from before that." if self.folder else ""
        return Diverged(
            f"{what} at step {int(self.state.step) - steps_ago}, in epoch {len(self.position.history) + 1}."
            f"{kept} Lower the learning rate, clip the gradients, or look for NaN in the data."
        )


def steps_per_call(seconds_per_step: float) -> int:
    """Half a second of steps, to stay responsive; but up to three seconds to share a call among eight."""
    rate = 1 / max(seconds_per_step, 1e-6)
    return min(max(math.ceil(0.5 * rate), min(math.ceil(3 * rate), 8)), CHUNK_STEPS)


def _stop(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + int(number))
