"""Scoring one model or many, with every example counted exactly once."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn import compiler, nn
from jaxcnn.data import Preprocessing, Split, Task
from jaxcnn.data.labels import Classes
from jaxcnn.data.losses import Loss
from jaxcnn.data.trees import count, padded, take
from jaxcnn.errors import JaxcnnError
from jaxcnn.ops.operands import precise
from jaxcnn.training import devices, losses, metrics
from jaxcnn.training.batches import Batches
from jaxcnn.training.checkpoints import Arrays, under
from jaxcnn.training.step import Batch, Weights
from jaxcnn.training.tallies import Labels, Tally


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's scores on some data. Per-pixel labels are counted per pixel, and void pixels not at all.

    Attributes:
        metrics: each metric by name. One that the data leaves undefined is None.
    """

    examples: int
    loss: float
    metrics: Mapping[str, float | None]
    task: Task = dataclasses.field(repr=False)
    _tallies: Mapping[str, Tally] = dataclasses.field(repr=False)

    @property
    def scores(self) -> dict[str, Any]:
        """The figures for the whole set."""
        return {"examples": self.examples, "loss": self.loss, "accuracy": None, "top5": None, **self.metrics}

    @property
    def accuracy(self) -> float | None:
        """How often the likeliest class is the label."""
        return self.metrics.get("accuracy")

    @property
    def top5(self) -> float | None:
        """How often the label is among the five highest logits."""
        return self.metrics.get("top5")

    @property
    def classes(self) -> Classes:
        """The names of the classes."""
        return self.task.classes

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's name, count, precision, recall and F1, and for masks its IoU; 0 / 0 is None."""
        return self._rows(with_classes=True)

    @property
    def per_target(self) -> list[dict[str, Any]]:
        """For regression, each target's name, MAE, RMSE and R²."""
        return self._rows(with_classes=False)

    @property
    def confused(self) -> np.ndarray | None:
        """A row `(true, predicted, count)` for each cell of `confusion` that is not zero."""
        return tally.confused if isinstance(tally := self._tallies.get(""), Labels) else None

    @property
    def confusion(self) -> np.ndarray | None:
        """Counts, with a row for each true class and a column for each predicted one."""
        if (cells := self.confused) is None:
            return None
        matrix = np.zeros((self.task.outputs,) * 2, np.int64)
        matrix[cells[:, 0], cells[:, 1]] = cells[:, 2]
        return matrix

    def _rows(self, with_classes: bool) -> list[dict[str, Any]]:
        return [
            {"head": head, **row} if head else row
            for head, tally in self._tallies.items()
            if bool(tally.task.classes) == with_classes
            for row in tally.rows()
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """Evaluation that is compiled once, for any weights. With several hosts, all must call it.

    The model runs on batches padded to one size. The loss then sees each whole batch without its padding.

    Attributes:
        forward: from a member's weights and a prepared batch to what `outputs_of` gives.
        loss: the user's, or None for the task's.
    """

    forward: Callable[[Any, Any], Any]
    loss: Loss | None
    metrics: metrics.Metrics
    layout: devices.Layout

    def __call__(
        self,
        weights: Any,
        data: Sequence[Split | Batches],
        batch_size: int,
        reading: Any = contextlib.nullcontext,
    ) -> list[Evaluation]:
        """Score each member on its own entry of `data`. Each is read once, inside `reading()`."""
        sources = {id(source): source for source in data}
        places = [list(sources).index(id(source)) for source in data]
        totals = [_Totals(self.metrics) for _ in data]
        forward, judge = self._compiled[len(sources) > 1]
        for batches, rows in self._batches(list(sources.values()), batch_size, reading):
            x, y = self.layout.stack([batches[i] for i in places]) if len(sources) > 1 else batches[0]
            x, y = (x, y) if self.layout.has_members else self.layout.distribute((x, y))
            outputs = forward(weights, x)
            for real in {len(real): real for real in rows if len(real)}.values():  # folds may differ by one
                found = self.layout.fetch(findings := judge(outputs, y, real))
                for total, own, place in zip(totals, found, places, strict=True):
                    if len(rows[place]) == len(real):
                        total.add(len(real), own, findings.get("whole"))
        return [total.evaluation() for total in totals]

    @functools.cached_property
    def _compiled(self) -> list[tuple[Any, Any]]:
        """For batches that the members share, and for batches of their own."""

        def forward(weights: Any, x: Any) -> Any:
            return self.forward(weights, self.layout.split(x))

        compile = self.layout.compile
        return [(compile(forward, own, out_shardings=None), compile(self._judge, own)) for own in (1, 2)]

    def _judge(self, outputs: Any, targets: Any, real: Array) -> dict[str, Any]:
        task = self.metrics.task
        (outputs, logits), targets = take((outputs, targets), real)
        loss = losses.for_task(task, self.loss)(outputs, targets) if self.loss else task.loss(logits, targets)
        findings: dict[str, Any] = {"loss": jnp.mean(loss), "weight": task.weight(targets).sum()}
        tallies = self.metrics.tallies()
        for index, (head, _, *part) in enumerate(task.parts(logits, targets)):
            if head in tallies:
                findings[f"head{index}"] = tallies[head].judge(*part)
        if self.metrics.own:
            findings["whole"] = task.decode(logits), targets
        return findings

    def _batches(
        self, sources: Sequence[Split | Batches], batch_size: int, reading: Any
    ) -> Iterator[tuple[list[Batch], list[np.ndarray]]]:
        """For each source, this host's share of a batch, padded; and the real rows of all the shares."""
        hosts, size = self.layout.shard[1], 0
        multiple = 1 if self.layout.has_members else len(self.layout.mesh.local_devices)
        steps = itertools.zip_longest(*(self._shares(source, batch_size) for source in sources))
        blank = None
        while True:
            with reading():
                shares = next(steps, [None] * len(sources))
            lengths = np.array([0 if share is None else count(share) for share in shares])
            lengths = devices.gather(lengths) if hosts > 1 else lengths[None]
            if not lengths.any():
                return
            blank = next((take(share, slice(0)) for share in shares if share is not None), blank)
            size = max(size, math.ceil(lengths.max() / multiple) * multiple)  # which saves compiling again
            rows = [np.flatnonzero(np.arange(size) < own[:, None]).astype(np.int32) for own in lengths.T]
            yield [padded(blank if share is None else share, size) for share in shares], rows

    def _shares(self, source: Split | Batches, batch_size: int) -> Iterator[Batch]:
        if isinstance(source, Batches):
            return iter(source)
        shard, size = self.layout.shard, max(min(batch_size, len(source)), 1)
        batches = source.evaluation_batches(size + -size % shard[1], shard=shard)
        return (take((x, y), slice(mask.sum())) for x, y, mask in batches)


class _Totals:
    """One member's sums so far."""

    def __init__(self, chosen: metrics.Metrics) -> None:
        self.metrics, self.tallies = chosen, chosen.tallies()
        self.examples, self.loss, self.weight = 0, 0.0, 0.0
        self.whole: list[Batch] = []
        self.own: dict[str, list[float]] = {name: [] for name in chosen.own}

    def add(self, examples: int, findings: Arrays, whole: Batch | None) -> None:
        self.examples += examples
        if weight := float(findings["weight"]):
            self.loss += float(findings["loss"]) * weight
            self.weight += weight
        for index, head in enumerate(self.metrics.by_head):
            if head in self.tallies:
                self.tallies[head].add(under(f"head{index}.", findings))
        if whole is not None:
            batch = jax.tree.unflatten(jax.tree.structure(whole), under("whole.", findings).values())
            if all(targets.ndim <= 2 for targets in jax.tree.leaves(batch[1])):
                self.whole.append(batch)
            else:  # a split's pixels would fill the memory
                for index in range(examples):
                    self._apply_own(take(batch, slice(index, index + 1)))

    def evaluation(self) -> Evaluation:
        if not self.weight:
            raise JaxcnnError("there is no example to score. Pass data that holds some.")
        if self.whole:
            self._apply_own(jax.tree.map(lambda *parts: np.concatenate(parts), *self.whole))
        scores = {
            metrics.key(head, name): getattr(tally, name)()
            for head, tally in self.tallies.items()
            for name in tally.wanted
        }
        scores |= {name: float(np.mean(values)) if values else math.nan for name, values in self.own.items()}
        defined = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        return Evaluation(self.examples, self.loss / self.weight, defined, self.metrics.task, self.tallies)

    def _apply_own(self, batch: Batch) -> None:
        for name, function in self.metrics.own.items():
            if not math.isnan(value := float(np.mean(function(*batch)))):
                self.own[name].append(value)


def outputs_of(model: nn.Layer, preprocessing: Preprocessing, task: Task, weights: Weights, x: Any) -> Any:
    """A model's float32 outputs for a prepared batch, and those as the task's logits."""
    outputs = compiler.with_logits(lambda: model.apply(*weights, preprocessing.normalise(x))[0])
    values, logits = jax.tree.map(precise, (outputs.values, outputs.logits))
    return values, task.logits(outputs._replace(values=values, logits=logits))
