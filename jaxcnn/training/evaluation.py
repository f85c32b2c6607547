"""Scoring a model, with every example counted exactly once."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcnn import nn
from jaxcnn.checks import check_count
from jaxcnn.data import Dataset, Preprocessing, Split, Task, held_out, load_held_out
from jaxcnn.data.dataset import pick
from jaxcnn.data.labels import Classes
from jaxcnn.data.source import Source
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.ops.operands import is_float, precise
from jaxcnn.training import feeds
from jaxcnn.training.devices import Devices, distribute, gather, make_mesh, replicate, split
from jaxcnn.training.losses import Loss, cross_entropy, squared_error
from jaxcnn.training.step import Weights
from jaxcnn.training.task import Batches, is_arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's scores. Without classes there is only the loss; per-pixel labels are counted per pixel.

    Attributes:
        top5: how often the label is among the five highest logits.
        confusion: counts, with a row for each true class and a column for each predicted one.
    """

    examples: int
    loss: float
    accuracy: float | None = None
    top5: float | None = None
    classes: Classes = dataclasses.field(default=None, repr=False)
    confusion: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def scores(self) -> dict[str, Any]:
        """The figures for the whole set."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's name, count, precision, recall and F1. A ratio of nothing to nothing is None."""
        if self.classes is None or self.confusion is None:
            return []
        counts = self.confusion.diagonal(), self.confusion.sum(1), self.confusion.sum(0)
        return [
            {
                "class": name,
                "count": true,
                "precision": right / said if said else None,
                "recall": right / true if true else None,
                "f1": 2 * right / (true + said) if true + said else None,
            }
            for name, right, true, said in zip(self.classes, *(c.tolist() for c in counts), strict=True)
        ]


def evaluate(
    trained: Trained, data: Any, *, batch_size: int = 128, loss: Loss | None = None, devices: Devices = None
) -> Evaluation:
    """Score a trained model. With several hosts, all must call this, and each reads its share.

    Args:
        data: a `Split`, arrays `(x, y)`, or batches; or a `Dataset`, name or path, of which the test split
            is scored, or else the validation split.
        loss: by default cross-entropy if the model has classes, and else the squared error.
    """
    check_count("batch_size", batch_size)
    steps, classes = trained.preprocessing, trained.classes
    if isinstance(data, str | os.PathLike):
        data = load_held_out(data, steps, classes)
    elif isinstance(data, Dataset):
        kind = data.task.kind if classes else "regression"
        data = held_out(data, steps, Task(kind, classes or ()))
    elif is_arrays(data):
        data = pick(Source({"test": (np.asarray(data[0]), np.asarray(data[1]))}), ["test"], steps, classes)
    elif not isinstance(data, Split):
        data = Batches(list(data) if isinstance(data, Iterator) else data, steps, classes)
    scorer = Scorer(trained.model, steps, classes, loss or default_loss(classes), make_mesh(devices))
    return scorer((trained.params, trained.state), data, batch_size)


def default_loss(classes: Classes) -> Loss:
    """Cross-entropy for classes, and the squared error for values."""
    return squared_error if classes is None else cross_entropy


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """Evaluation that is compiled once, for any weights. Each host scores its share on its own devices."""

    model: nn.Layer
    preprocessing: Preprocessing
    classes: Classes
    loss: Loss
    mesh: Mesh

    def score(self, weights: Weights, x: Array, y: Array) -> tuple[Array, ...]:
        """For each example, the loss and, with classes, the label, the prediction and a top-5 hit. Pure."""
        outputs = jax.tree.map(precise, self.model.apply(*weights, self.preprocessing.normalise(x))[0])

        def one_loss(*example: Any) -> Array:  # so that a loss which takes its own mean leaves padding out
            return jnp.mean(self.loss(*jax.tree.map(lambda part: part[None], example)))

        losses = jax.vmap(one_loss)(outputs, y)
        if self.classes is None:
            return (losses,)
        y = y.argmax(-1) if is_float(y) else y
        # Ties go to the lower index, as in argmax; a constant or NaN output must not score 100%.
        own = jnp.take_along_axis(outputs, y[..., None], -1)
        earlier = jax.lax.broadcasted_iota(y.dtype, outputs.shape, y.ndim) < y[..., None]
        ahead = jnp.where(earlier, outputs >= own, outputs > own).sum(-1)
        return losses, y, outputs.argmax(-1), (ahead < 5) & ~jnp.isnan(own[..., 0])

    def __call__(self, weights: Weights, data: Split | Batches, batch_size: int) -> Evaluation:
        mesh, count = self.mesh.local_mesh, len(self.classes or ())
        weights = replicate(mesh, weights)
        totals, confusion = np.zeros(3), np.zeros((count, count), np.int64)
        for x, y, mask in self._batches(data, batch_size):
            results = self._compiled(weights, *distribute(mesh, (self.preprocessing.prepare(x), y)))
            losses, *classified = (np.asarray(result)[mask] for result in results)
            totals[:2] += len(losses), losses.sum(dtype=np.float64)
            if classified:
                np.add.at(confusion, (classified[0], classified[1]), 1)
                totals[2] += classified[2].sum()
        examples, loss, top5 = gather(totals).sum(0).tolist()
        if not examples:
            raise JaxcnnError("there is no example to score. Pass data that holds some.")
        if self.classes is None:
            return Evaluation(int(examples), loss / examples)
        confusion = gather(confusion).sum(0) if self.mesh.is_multi_process else confusion
        right, judged = int(confusion.trace()), int(confusion.sum())
        return Evaluation(
            int(examples), loss / examples, right / judged, top5 / judged, self.classes, confusion
        )

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(lambda weights, *batch: self.score(weights, *split(self.mesh.local_mesh, batch)))

    def _batches(self, data: Split | Batches, batch_size: int) -> Iterator[tuple[np.ndarray, ...]]:
        if isinstance(data, Split):
            size = max(min(batch_size, len(data)), 1)
            yield from data.evaluation_batches(size + -size % self.mesh.size, shard=feeds.shard())
            return
        size = 0
        for x, y in data:
            size = max(size, len(x))  # a short batch is padded, which saves compiling again
            yield feeds.padded(x, size), feeds.padded(y, size), np.arange(size) < len(x)
