"""The loop around the step, for one model or for many members: epochs, validation and when to save."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.data import Split
from jaxcnn.errors import JaxcnnError
from jaxcnn.training import devices, updates
from jaxcnn.training.batches import Batches
from jaxcnn.training.checkpoints import Arrays, under
from jaxcnn.training.feeds import CHUNK_STEPS, Chunk, Feed, Stream
from jaxcnn.training.metrics import Monitor, Row
from jaxcnn.training.programs import Program, Values
from jaxcnn.training.scoring import Evaluation
from jaxcnn.training.signals import Signals


@dataclasses.dataclass
class Progress:
    """How far a model has come: the finished epochs, and the sums of the one under way."""

    history: list[Row] = dataclasses.field(default_factory=list)
    batches: int = 0
    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    best_epoch: int = 0
    stopped: bool = False  # by patience
    failure: str | None = None  # how it diverged

    def is_due(self, epochs: int) -> bool:
        """Whether it has yet to train, to reach this many epochs."""
        return not (self.stopped or self.failure) and len(self.history) < epochs


@dataclasses.dataclass
class Learner:
    """A model in the loop: its traced settings, its batches, its validation data and its progress."""

    values: Values
    stream: Stream
    validation: Split | Batches | None
    progress: Progress


@dataclasses.dataclass
class Loop:
    """Trains learners that have all come equally far. One that stops or diverges rides along, unrecorded.

    Attributes:
        size: the length of the members' axis. Copies of the last learner fill it up.
        monitor: decides whose weights are kept in `best`. Without one they are the last epoch's.
        save: called to write a checkpoint, if there is anywhere to write one.
    """

    program: Program
    feed: Feed
    learners: Sequence[Learner]
    monitor: Monitor | None
    signals: Signals
    save: Callable[[Loop], object] | None
    validation_batch_size: int
    size: int = 1

    def start(self, stored: Sequence[Arrays] = ()) -> None:
        """Make the first state, or go on from what `arrays` gave for each learner."""
        program, slots = self.program, self._filled(self.learners)
        self.layout, self.options = program.layout, program.first.options
        self.values = self.layout.stack([learner.values for learner in slots])
        if stored:
            self.state = self.layout.restore(
                [under("train.", a) for a in self._filled(stored)], program.shapes
            )
        else:
            seeds = self.layout.stack([np.uint32(learner.stream.seed) for learner in slots])
            self.state = program.init(self.values, seeds, jax.device_get(program.first.start))
        pairs = zip(stored, self.weights() if stored else (), strict=True)
        self.best = [under("best.", arrays) or last for arrays, last in pairs] or [{} for _ in self.learners]
        self._steps_per_call = 1
        self._has_unsaved_steps = False
        self._in_flight: tuple[Any, Chunk] | None = None
        self._saved = self._clock = time.monotonic()

    def weights(self) -> list[Arrays]:
        """Each learner's weights to predict with, in a copy that the next step cannot take away."""
        return self.layout.fetch(self.program.weights(self.state))[: len(self.learners)]

    def arrays(self) -> list[Arrays]:
        """All that a checkpoint holds for each learner, beside its progress."""
        states = self.layout.fetch({"train": self.state})
        return [
            state | {f"best.{name}": array for name, array in best.items() if self.monitor}
            for state, best in zip(states, self.best, strict=False)
        ]

    def epoch(self, show: Callable[[int], object]) -> None:
        """Finish the epoch under way, calling `show` with the number of batches in each call."""
        lead, self._clock = next(iter(self._active().values())), time.monotonic()
        streams, epoch = [learner.stream for learner in self._filled(self.learners)], len(lead.history)
        size = self.options.batch_size
        chunks = self.feed.chunks(streams, size, epoch, lead.batches, lambda: self._steps_per_call)
        with contextlib.closing(chunks):  # now, and not whenever a traceback lets go of the loader
            self._train(chunks, show)
        if not all(progress.examples for progress in self._active().values()):
            raise JaxcnnError(f"the data gave no batch in epoch {epoch + 1}. Make it restart.")
        self._end_epoch()
        self._checkpoint()

    def _train(self, chunks: Iterator[Chunk], show: Callable[[int], object]) -> None:
        with self._reading():
            chunk, wanted = next(chunks, None), self._steps_per_call
        while self._confer(chunk, wanted) and chunk:
            started, done = time.monotonic(), chunk
            self.state, losses = self.program.steps(
                self.values, self.state, done.rows, done.arrays, np.int32(done.steps)
            )
            self._in_flight, self._has_unsaved_steps = (losses, done), True
            with self._reading():
                chunk = next(chunks, None)  # while the devices work
            self._tally()
            wanted = steps_per_call((time.monotonic() - started) / done.steps)
            show(done.steps)

    def _active(self) -> dict[int, Progress]:
        everyone = enumerate(learner.progress for learner in self.learners)
        return {index: progress for index, progress in everyone if progress.is_due(self.options.epochs)}

    def _filled(self, items: Sequence[Any]) -> list[Any]:
        return [*items, *[items[-1]] * (self.size - len(items))]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        # One of several hosts cannot save alone, so there a signal waits for `_confer`.
        with (
            contextlib.nullcontext()
            if self.layout.mesh.is_multi_process
            else self.signals.waiting(self._rescue)
        ):
            yield

    def _confer(self, chunk: Chunk | None, wanted: int) -> bool:
        """Between chunks, settle with the other hosts what comes next. Returns whether training goes on."""
        due = self.save is not None and time.monotonic() > self._saved + 60 * self.options.checkpoint_minutes
        votes = devices.gather([due, self.signals.number, wanted, *(chunk[2:] if chunk else (0, 0))])
        if (votes[:, 3:] != votes[0, 3:]).any():
            raise JaxcnnError("the hosts' batches differ in number or size. Give each an equal share.")
        due, number, self._steps_per_call = votes[:, :3].max(0).tolist()
        if due or number:
            self._rescue()
        if number:
            raise self.signals.stop(number)
        return bool(self._active())

    def _rescue(self) -> None:
        """Write a checkpoint within an epoch."""
        self._tally()
        if self.save and self._has_unsaved_steps:
            self._checked_weights()
            self._checkpoint()

    def _checkpoint(self) -> None:
        self._time()
        if self.save:
            self.save(self)
        self._saved, self._has_unsaved_steps = time.monotonic(), False

    def _tally(self) -> None:
        if self._in_flight is None:
            return
        (losses, chunk), self._in_flight = self._in_flight, None
        found = self.layout.fetch({"losses": losses})
        for index, progress in self._active().items():
            own = found[index]["losses"][: chunk.steps].astype(np.float64)
            if not np.isfinite(own).all():
                first = int(np.isfinite(own).argmin())
                self._fail(index, f"the loss is {own[first]}", steps_ago=chunk.steps - 1 - first)
                continue
            progress.batches += chunk.steps
            progress.examples += chunk.steps * chunk.batch_size
            # One by one, so that the sum is the same for any chunks.
            progress.loss = float(np.append(progress.loss, own * chunk.batch_size).cumsum()[-1])

    def _end_epoch(self) -> None:
        weights, scores = self._checked_weights(), self._validate()
        self._time()
        losses = [np.float32(0)] * self.size
        for index, progress in self._active().items():
            score, train_loss = scores[index], progress.loss / progress.examples
            if score and not math.isfinite(score.loss):
                self._fail(index, f"the validation loss is {score.loss}")
                continue
            row: Row = {"epoch": len(progress.history) + 1, "train_loss": train_loss}
            found = {"loss": None, "accuracy": None} | (
                {"loss": score.loss, **score.metrics} if score else {}
            )
            row |= {f"val_{name}": value for name, value in found.items()}
            self._record(progress, row | {"seconds": round(progress.seconds, 3)})
            if progress.best_epoch == row["epoch"]:
                self.best[index] = weights[index]
            losses[index] = np.float32(score.loss if score else train_loss)
        if updates.watches_epochs(self.state.optimizer):
            self.state = self.program.end_epoch(self.values, self.state, self.layout.stack(losses))

    def _validate(self) -> Sequence[Evaluation | None]:
        data: Any = [learner.validation for learner in self._filled(self.learners)]
        if data[0] is None or not self._active():
            return [None] * self.size
        members = self.values, self.program.weights(self.state)
        try:
            return self.program.score(members, data, self.validation_batch_size, self._reading)
        except Exception:  # such as from a user's metric
            if not self.layout.mesh.is_multi_process:
                self._rescue()
            raise

    def _record(self, progress: Progress, row: Row) -> None:
        history = progress.history
        rivals = [*history[progress.best_epoch - 1 :][:1], row]
        progress.best_epoch = (self.monitor.best(rivals) if self.monitor else row)["epoch"]
        history.append(row)
        progress.batches, progress.examples, progress.loss, progress.seconds = 0, 0, 0.0, 0.0
        progress.stopped = len(history) - progress.best_epoch >= (self.options.patience or math.inf)

    def _time(self) -> None:
        """Deal out the time since the last call among the learners."""
        before, self._clock = self._clock, time.monotonic()
        for progress in (active := self._active()).values():
            progress.seconds += (self._clock - before) / len(active) * bool(progress.batches)

    def _checked_weights(self) -> list[Arrays]:
        # The last update comes after the last loss, and must not spoil a checkpoint.
        weights = self.weights()
        for index in self._active():
            if not all(np.isfinite(array).all() for array in weights[index].values()):
                self._fail(index, "the weights are not finite")
        return weights

    def _fail(self, index: int, what: str, steps_ago: int = 0) -> None:
        progress, step = (
            self.learners[index].progress,
            self.layout.fetch({"step": self.state.step})[index]["step"],
        )
        progress.failure = f"{what} at step {step - steps_ago}, in epoch {len(progress.history) + 1}"


def steps_per_call(seconds_per_step: float) -> int:
    """Half a second of steps, to stay responsive; but up to three seconds to share a call among eight."""
    rate = 1 / max(seconds_per_step, 1e-6)
    return min(max(math.ceil(0.5 * rate), min(math.ceil(3 * rate), 8)), CHUNK_STEPS)
