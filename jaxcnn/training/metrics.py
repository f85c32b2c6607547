"""Which metrics there are, which a run scores, and which of them says what is best."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxcnn.data import Task
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.training import tallies

Row = dict[str, Any]  # one epoch's metrics


class Metric(NamedTuple):
    """A built-in metric. Its value comes from the tally's method of the same name."""

    title: str
    kinds: tuple[str, ...]
    higher_is_better: bool = True
    is_share: bool = True


_LABELS, _RANKED = ("classification", "segmentation"), ("classification", "multilabel")
METRICS = {
    "balanced_accuracy": Metric("balanced accuracy", _LABELS),
    "accuracy": Metric("accuracy", (*_LABELS, "multilabel")),
    "top5": Metric("top-5 accuracy", _LABELS),
    "f1": Metric("F1", (*_LABELS, "multilabel")),
    "iou": Metric("IoU", (*_LABELS, "multilabel")),
    "dice": Metric("Dice", (*_LABELS, "multilabel")),
    "auc": Metric("AUC", _RANKED),  # for masks these two would need every pixel's probabilities
    "average_precision": Metric("average precision", _RANKED),
    "mae": Metric("MAE", ("regression",), higher_is_better=False, is_share=False),
    "rmse": Metric("RMSE", ("regression",), higher_is_better=False, is_share=False),
    "r2": Metric("R²", ("regression",), is_share=False),
}
LOSS = Metric("loss", (), higher_is_better=False, is_share=False)
_TALLIES: dict[str, Any] = {"multilabel": tallies.Tags, "regression": tallies.Values}


def built_in(name: str) -> Metric | None:
    """The metric behind a name such as "val_iou" or "val_age_mae", unless it is a user's own."""
    return next((m for key, m in {**METRICS, "loss": LOSS}.items() if f"_{name}".endswith(f"_{key}")), None)


@dataclasses.dataclass(frozen=True)
class Metrics:
    """The built-in metrics to score each head by, and the user's own functions by name."""

    task: Task
    by_head: Mapping[str, Sequence[str]]
    own: Mapping[str, Callable[..., Any]]

    @classmethod
    def chosen(cls, task: Task, wanted: Any = (), monitor: str | None = None, *, final: bool = False) -> Self:
        """The task's own, the wanted ones and the monitored one; for a `final` score also the top-5."""
        names, own = _sorted_out(wanted)
        possible = _possible(task)
        for name in (name for name in names if name not in possible and name not in _metric_names(possible)):
            raise unknown(f"metric for {task.kind}", name, _metric_names(possible))
        for name in (name for name in own if name in {*possible, *METRICS, "loss", "examples", "epoch"}):
            raise JaxcnnError(f'a built-in metric is called {name}. Name yours, as in metrics={{"mine": f}}.')
        by_head = {}
        for head, part in task.parts():
            usual = [*part.metrics, *["top5"] * (final and part.kind in _LABELS)]
            asked = [
                metric
                for key, (owner, metric) in possible.items()
                if owner == head and (key in names or metric in names or f"val_{key}" == monitor)
            ]
            by_head[head] = tuple(dict.fromkeys(usual + asked))
        return cls(task, by_head, own)

    @property
    def names(self) -> list[str]:
        """The key of each built-in score."""
        return [key(head, name) for head, names in self.by_head.items() for name in names]

    def tallies(self) -> dict[str, tallies.Tally]:
        """An empty tally for each head that has a metric."""
        return {
            head: _TALLIES.get(part.kind, tallies.Labels)(part, self.by_head[head])
            for head, part in self.task.parts()
            if self.by_head[head]
        }

    def monitor(self, name: str | None, mode: str | None) -> Monitor:
        """The metric with this name. By default the task's first, or the loss where it has no classes."""
        name = name or (f"val_{self.task.metrics[0]}" if self.task.classes else "val_loss")
        known = [f"val_{each}" for each in ("loss", *_possible(self.task), *self.own)]
        if name not in known:
            raise unknown("metric to monitor", name, known)
        metric = None if name.removeprefix("val_") in self.own else built_in(name)
        if metric is None and mode is None:
            raise JaxcnnError(f'is a higher {name} better, or a lower? Pass monitor_mode="max" or "min".')
        return Monitor(name, metric.higher_is_better if metric and mode is None else mode == "max")


@dataclasses.dataclass(frozen=True)
class Monitor:
    """The column of a history that says which epoch, or which member of a sweep, is best."""

    name: str
    higher_is_better: bool

    def badness(self, row: Row) -> float:
        """A sort key, best first."""
        value = row.get(self.name)
        return math.inf if value is None else -value if self.higher_is_better else value

    def best(self, rows: Sequence[Row]) -> Row:
        """The first of the best rows. Where the metric is undefined throughout, the last row."""
        best = min(rows, key=self.badness)
        return rows[-1] if best.get(self.name) is None else best


def key(head: str, metric: str) -> str:
    """The name of a head's score."""
    return f"{head}_{metric}" if head else metric


def _possible(task: Task) -> dict[str, tuple[str, str]]:
    """The head and the metric of each score that a task can have."""
    return {
        key(head, name): (head, name)
        for head, part in task.parts()
        for name, metric in METRICS.items()
        if part.kind in metric.kinds
    }


def _metric_names(possible: Mapping[str, tuple[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for _, name in possible.values()))


def _sorted_out(wanted: Any) -> tuple[list[str], dict[str, Any]]:
    """The names and the named functions in one of either, a dict of functions, or a list of those."""
    names, own = [], {}
    for item in wanted if isinstance(wanted, list | tuple | set) else [wanted] * (wanted is not None):
        if isinstance(item, str):
            names.append(item.strip().lower())
            continue
        named = getattr(getattr(item, "func", item), "__name__", "")
        for name, function in (item if isinstance(item, Mapping) else {named: item}).items():
            if not callable(function) or not re.fullmatch(r"[^<]+", str(name)) or name in own:
                raise JaxcnnError(
                    f"the metric {function!r} must be a name such as 'f1', or a function with a name of its "
                    'own. Give it one, as in metrics={"mine": f}.'
                )
            own[name] = function
    return names, own
