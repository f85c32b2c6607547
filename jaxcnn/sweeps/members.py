"""A sweep's members, and their ranking."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from jaxcnn.sweeps.space import Settings
from jaxcnn.training.loop import Progress
from jaxcnn.training.metrics import Monitor, Row


@dataclasses.dataclass(eq=False)
class Member:
    """One setting, trained with one seed and, if there are folds, validated on one of them."""

    number: int
    settings: Settings
    seed: int
    fold: int | None = None
    progress: Progress = dataclasses.field(default_factory=Progress, repr=False)

    @property
    def history(self) -> list[Row]:
        """A row per epoch, as a `Run` has."""
        return self.progress.history

    @property
    def diverged(self) -> bool:
        """Whether its loss or its weights stopped being finite."""
        return self.progress.failure is not None


Trial = Sequence[Member]  # those that share their settings


@dataclasses.dataclass(frozen=True)
class Ranking:
    """How members compare: by `monitor` in their last epoch, or with `keep_best` in their best."""

    monitor: Monitor
    keep_best: bool
    epochs: int

    def row(self, member: Member, epoch: int | None = None) -> Row:
        """The row that a member is judged by, among those up to `epoch`."""
        history = member.history[:epoch]
        return self.monitor.best(history) if self.keep_best else history[-1]

    def key(self, trial: Trial, epoch: int | None = None) -> tuple[float, ...]:
        """A sort key, best first: by the epochs survived, then by the mean over the members up to `epoch`.

        One member that diverges puts the whole setting last. One that patience has stopped is finished.
        """
        if any(member.diverged and (epoch is None or len(member.history) < epoch) for member in trial):
            return (math.inf,)
        survived = min(self.epochs if member.progress.stopped else len(member.history) for member in trial)
        survived = min(survived, epoch or survived)
        rows = [self.row(member, survived) for member in trial]
        loss = statistics.fmean(row["val_loss"] for row in rows)
        return -survived, statistics.fmean(map(self.monitor.badness, rows)), loss

    def reached(self, trial: Trial, epoch: int) -> bool:
        """Whether all of a trial's members came this far."""
        return self.key(trial, epoch)[0] == -epoch
