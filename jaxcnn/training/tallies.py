"""What is gathered over a split, a batch at a time, and the metrics that follow from it.

Devices judge each example or pixel, and the host adds up in 64 bits. So a metric is exact for any batch size
and any number of devices. A metric is NaN where it is undefined; a mean over classes leaves those out.
"""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.data import VOID, Task
from jaxcnn.ops.operands import is_float
from jaxcnn.training.checkpoints import Arrays

_UNCOUNTED_LABELS = 2**16


class Tally(abc.ABC):
    """The findings for one head of one model. Each metric in `wanted` is a method."""

    def __init__(self, task: Task, wanted: Collection[str]) -> None:
        self.task, self.wanted = task, wanted
        self._batches: list[Arrays] = []

    @abc.abstractmethod
    def judge(self, outputs: Array, targets: Array) -> dict[str, Array]:
        """On the device: what `add` needs to know of a batch."""

    def add(self, findings: Arrays) -> None:
        """Take in what `judge` found."""
        self._batches.append(findings)

    @abc.abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """The figures for each class or target."""

    def _all(self, name: str) -> np.ndarray:
        return np.concatenate([batch[name] for batch in self._batches])


class _Classes(Tally):
    @property
    @abc.abstractmethod
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class, how often it was rightly predicted, was true, and was predicted."""

    @abc.abstractmethod
    def _over_classes(self, metric: Callable[[np.ndarray, np.ndarray], float]) -> float:
        """The mean of a metric of each class's probabilities and of where it is true."""

    def rows(self) -> list[dict[str, Any]]:
        figures = self._figures
        if self.task.kind != "segmentation":
            del figures["iou"]
        return _rows({"class": self.task.names, "count": self.counts[1].tolist()}, figures)

    def f1(self) -> float:
        return _mean(self._figures["f1"])

    dice = f1

    def iou(self) -> float:
        return _mean(self._figures["iou"])

    def auc(self) -> float:
        return self._over_classes(_area_under_roc)

    def average_precision(self) -> float:
        return self._over_classes(_average_precision)

    @property
    def _figures(self) -> Arrays:
        right, true, said = self.counts
        shares = {"precision": _ratio(right, said), "recall": _ratio(right, true)}
        return shares | {"f1": _ratio(2 * right, true + said), "iou": _ratio(right, true + said - right)}


class Labels(_Classes):
    """For one class per example or pixel. It holds the cells of the confusion matrix that are not zero."""

    def __init__(self, task: Task, wanted: Collection[str]) -> None:
        super().__init__(task, wanted)
        self._cells = self._sizes = np.zeros(0, np.int64)
        self._uncounted: list[Arrays] = []
        self._waiting = self._top5 = 0

    def judge(self, outputs: Array, targets: Array) -> dict[str, Array]:
        labels = targets.argmax(-1) if is_float(targets) else targets
        findings = {"labels": labels, "said": outputs.argmax(-1)}
        if "top5" in self.wanted:
            # Ties go to the lower index, as in argmax; a constant or NaN output must not score 100%.
            own = jnp.take_along_axis(outputs, labels[..., None], -1)
            earlier = jax.lax.broadcasted_iota(labels.dtype, outputs.shape, labels.ndim) < labels[..., None]
            ahead = jnp.where(earlier, outputs >= own, outputs > own).sum(-1)
            findings["top5"] = ((ahead < 5) & ~jnp.isnan(own[..., 0]) & (labels != VOID)).sum()
        if "auc" in self.wanted or "average_precision" in self.wanted:
            findings["probabilities"] = self.task.decode(outputs)
        return findings

    def add(self, findings: Arrays) -> None:
        if "probabilities" in findings:
            super().add(findings)
        self._top5 += int(findings.get("top5", 0))
        self._uncounted.append(findings)
        self._waiting += findings["labels"].size
        if self._waiting > max(_UNCOUNTED_LABELS, len(self._cells)):
            self._count()

    @property
    def confused(self) -> np.ndarray:
        """A row `(true, predicted, count)` for each pair that occurred."""
        self._count()
        return np.stack([*np.divmod(self._cells, self.task.outputs), self._sizes], 1)

    @functools.cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        true, said, sizes = self.confused.T

        def total(classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            return np.bincount(classes, sizes, self.task.outputs).astype(np.int64)

        return total(true, sizes * (true == said)), total(true, sizes), total(said, sizes)

    def accuracy(self) -> float:
        return float(_ratio(self.counts[0].sum(), self.counts[1].sum()))

    def top5(self) -> float:
        return float(_ratio(self._top5, self.counts[1].sum()))

    def balanced_accuracy(self) -> float:
        return _mean(self._figures["recall"])

    def _over_classes(self, metric: Callable[[np.ndarray, np.ndarray], float]) -> float:
        probabilities, labels = self._all("probabilities"), self._all("labels")
        classes = [1] if self.task.outputs == 2 else np.unique(labels)
        return _mean([metric(probabilities[:, index], labels == index) for index in classes])

    def _count(self) -> None:
        if not self._uncounted:
            return
        labels, said = (np.concatenate([b[k].ravel() for b in self._uncounted]) for k in ("labels", "said"))
        cells, sizes = np.unique(
            (labels * np.int64(self.task.outputs) + said)[labels != VOID], return_counts=True
        )
        self._cells, places = np.unique(np.append(self._cells, cells), return_inverse=True)
        self._sizes = np.bincount(places, np.append(self._sizes, sizes)).astype(np.int64)
        self._uncounted, self._waiting = [], 0


class Tags(_Classes):
    """For any number of labels per example. One is predicted where its probability is above a half."""

    def judge(self, outputs: Array, targets: Array) -> dict[str, Array]:
        findings = {"true": targets.reshape(outputs.shape) > 0.5, "probabilities": self.task.decode(outputs)}
        return {name: array.reshape(-1, self.task.outputs) for name, array in findings.items()}

    @functools.cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        true, said = self._all("true"), self._all("probabilities") > 0.5
        return (true & said).sum(0), true.sum(0), said.sum(0)

    def accuracy(self) -> float:
        return float((self._all("true") == (self._all("probabilities") > 0.5)).all(1).mean())

    def _over_classes(self, metric: Callable[[np.ndarray, np.ndarray], float]) -> float:
        return _mean(list(map(metric, self._all("probabilities").T, self._all("true").T, strict=True)))


class Values(Tally):
    """For regression, in the user's units. It holds a few sums for each batch and target."""

    def judge(self, outputs: Array, targets: Array) -> dict[str, Array]:
        columns = self.task.outputs or (outputs.shape[-1] if outputs.ndim > 1 else 1)
        return {"said": self.task.decode(outputs).reshape(-1, columns), "true": targets.reshape(-1, columns)}

    def add(self, findings: Arrays) -> None:
        true = findings["true"].astype(np.float64)
        error = findings["said"] - true
        means = {
            "absolute": abs(error),
            "squared": error**2,
            "true": true,
            "spread": (true - true.mean(0)) ** 2,
        }
        super().add({name: x.mean(0)[None] for name, x in means.items()} | {"size": np.array([len(true)])})

    def rows(self) -> list[dict[str, Any]]:
        return _rows({"target": self.task.names}, self._figures) if self.task.names else []

    def mae(self) -> float:
        return _mean(self._figures["mae"])

    def rmse(self) -> float:
        return _mean(self._figures["rmse"])

    def r2(self) -> float:
        return _mean(self._figures["r2"])

    @property
    def _figures(self) -> Arrays:
        mean = functools.partial(np.average, axis=0, weights=self._all("size"))
        squared, centres = mean(self._all("squared")), self._all("true")
        variance = mean(self._all("spread") + (centres - mean(centres)) ** 2)
        return {"mae": mean(self._all("absolute")), "rmse": squared**0.5, "r2": 1 - _ratio(squared, variance)}


def _area_under_roc(scores: np.ndarray, is_true: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with a tie as half."""
    positives, negatives = _by_score(scores, is_true)
    wins = (negatives * (positives.cumsum() - positives / 2)).sum()
    return float(_ratio(wins, positives.sum() * negatives.sum()))


def _average_precision(scores: np.ndarray, is_true: np.ndarray) -> float:
    """The mean, over the positives, of the precision at each one's score."""
    positives, negatives = _by_score(scores, is_true)
    precisions = positives.cumsum() / (positives + negatives).cumsum()
    return float(_ratio((positives * precisions).sum(), positives.sum()))


def _by_score(scores: np.ndarray, is_true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of positives and of negatives at each score, the highest first."""
    _, places = np.unique(-scores, return_inverse=True)
    return np.bincount(places, is_true), np.bincount(places, ~is_true)


def _ratio(part: Any, whole: Any) -> np.ndarray:
    return np.divide(part, whole, np.full(np.shape(whole), np.nan), where=np.not_equal(whole, 0))


def _mean(values: Any) -> float:
    return float(_ratio(np.nansum(values), (~np.isnan(values)).sum()))


def _rows(labels: dict[str, Any], figures: Arrays) -> list[dict[str, Any]]:
    columns = labels | {name: [None if x != x else x for x in xs.tolist()] for name, xs in figures.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
