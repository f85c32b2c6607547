"""The forms of data that `fit` and `sweep` take, settled against a model."""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from jaxcnn import compiler, nn
from jaxcnn.data import (
    Dataset,
    Heads,
    Preprocessing,
    SeveralInputs,
    Split,
    Task,
    from_arrays,
    task_of_batch,
    trees,
)
from jaxcnn.data.inference import infer_from_arrays
from jaxcnn.data.task import numbered
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.models.weights import example_for
from jaxcnn.training.batches import Batches, as_pair, first_batch, for_floats, is_arrays
from jaxcnn.training.step import Batch

AS_THEY_ARE = Task("regression")  # for outputs that only a user's own loss understands


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The splits, and what the trained model will say of its inputs and outputs."""

    train: Split | Batches
    validation: Split | Batches | None
    test: Split | None
    task: Task
    preprocessing: Preprocessing
    example: Batch  # of one prepared input and its target
    outputs: Any  # the shapes of the model's, for `example_batch`
    endings: Any  # for each of those, any softmax or sigmoid that it comes out of
    dataset: Dataset | None

    @property
    def example_batch(self) -> Batch:
        """The shapes of a small batch, as prepared."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype), self.example)

    @property
    def model_inputs(self) -> Any:
        """The shapes of its inputs as the model gets them."""
        return example_for(self.preprocessing)

    def with_task(self, task: Task) -> Self:
        """The same data, for a task that takes the same targets."""
        splits = {"train": self.train, "validation": self.validation}
        loaders: Any = {
            name: dataclasses.replace(s, task=task) for name, s in splits.items() if isinstance(s, Batches)
        }
        return dataclasses.replace(self, task=task, **loaders)

    def class_weights(self, wanted: Any) -> Any:
        """The task's weights for the option `class_weights`."""
        is_balanced = isinstance(wanted, str) and wanted == "balanced"
        return self._balanced if is_balanced else self.task.class_weights(wanted, self._targets())

    def fingerprint(self) -> dict[str, str]:
        """What a resumed run's data must match."""
        if self.dataset is not None:
            return self.dataset.fingerprint
        return {"train": f"batches of {self.preprocessing.shape or self.preprocessing.describe()} examples"}

    def describe(self) -> str:
        """How the data was read, in two lines."""
        if self.dataset is not None:
            return dataclasses.replace(self.dataset, task=self.task).describe()
        as_given = ", taken as normalised" * self.preprocessing.normalised_floats
        return f"your own batches: {self.preprocessing.describe()}{as_given}\n{self.task.describe()}"

    @functools.cached_property
    def _balanced(self) -> Any:
        return self.task.class_weights("balanced", self._targets())

    def _targets(self) -> Iterable[Any]:
        if isinstance(self.train, Split):
            yield from self.train.target_chunks()
        elif jax.process_count() > 1:
            raise JaxcnnError("each host would balance its own batches. Pass class_weights as a list.")
        else:
            yield from (y for _, y in self.train)


def make_problem(model: nn.Layer | Trained, data: Any, validation: Any = None, task: Any = None) -> Problem:
    """Settle the data, a `Dataset`, arrays `(x, y)` or a re-iterable of batches, against the model."""
    trained = model if isinstance(model, Trained) else None
    layer = model.model if isinstance(model, Trained) else model
    if not hasattr(layer, "apply"):
        raise JaxcnnError(
            f"{model!r} is not a model. Pass a layer, or what jaxcnn.load or pretrained returns."
        )
    known, steps = (trained.task, trained.preprocessing) if trained else (None, None)
    if is_arrays(data):
        told = _binding(known) if task is None else task
        classes = None if known is None or isinstance(told, Task) else known.classes
        held_out = 0.1 if validation is None else validation
        data = from_arrays(*data, validation=held_out, task=told, classes=classes, preprocessing=steps)
    elif not isinstance(data, Dataset):
        return _from_batches(layer, data, validation, task, known, steps)
    elif validation is not None or task is not None:
        raise JaxcnnError(
            "a Dataset has its own validation split and task. Leave `validation` and `task` out."
        )
    steps = data.preprocessing if steps is None else _with_scaling_of(steps, data.preprocessing)
    example = next(data.train.gather(np.zeros((1, 1), int)))
    outputs, endings = _outputs(layer, steps)
    settled = _settled(data.task, known, outputs, example[1])
    if not _binding(known) and (any(jax.tree.leaves(endings)) or _may_be_bounded(layer, settled)):
        settled = settled.unscaled()
    return Problem(
        data.train,
        data.validation or None,
        data.test or None,
        settled,
        steps,
        example,
        outputs,
        endings,
        data,
    )


def _from_batches(
    model: nn.Layer, batches: Any, validation: Any, told: Any, known: Task | None, steps: Preprocessing | None
) -> Problem:
    x, y = first_batch(batches)
    if steps is None:
        steps = SeveralInputs(parts=jax.tree.map(_unmeasured, x)) if trees.is_tree(x) else _unmeasured(x)
    else:
        steps = for_floats(steps, x)
    outputs, endings = _outputs(model, steps)
    if told is not None:
        task = told if isinstance(told, Task) else _stated(told, outputs)
    elif binding := _binding(known):
        task = binding
    else:
        task = _settled(task_of_batch(x, y, outputs), known, outputs, None)
    if is_arrays(validation):
        held, size = as_pair(validation), trees.count(x)
        validation = [
            trees.take(held, slice(start, start + size)) for start in range(0, trees.count(held), size)
        ]
    held_out = None if validation is None else Batches(validation, steps, task)
    example = trees.take(next(iter(Batches([(x, y)], steps, task))), slice(1))
    train = Batches(batches, steps, task)
    if train.steps == sys.maxsize:
        raise JaxcnnError(
            "these batches never end, and so neither would an epoch. Leave out Grain's repeat()."
        )
    return Problem(train, held_out, None, task, steps, example, outputs, endings, None)


def last_layer(model: nn.Layer | Trained) -> nn.Layer:
    """The layer that gives a model's outputs their values, as far as it can be seen."""
    layer = model.model if isinstance(model, Trained) else model
    for _, inner in reversed(layer.layers) if isinstance(layer, nn.Sequential) else ():
        if not isinstance(last := last_layer(inner), nn.Identity | nn.Flatten | nn.Dropout):
            return last
    return layer


def _may_be_bounded(model: nn.Layer, task: Task) -> bool:
    """Whether standardised targets might be out of the model's reach, as they are after a sigmoid.

    A layer of the user's own may hide one. But its targets then lie within ±1, and need no scaling.
    """
    scales = [pair for _, head in task.parts() for pair in zip(head.mean, head.std, strict=True)]
    is_activation = type(last_layer(model)).__module__ == nn.ReLU.__module__
    return is_activation or all(std > 0.02 and math.hypot(mean, std) <= 1 for mean, std in scales)


def _binding(known: Task | None) -> Task | None:
    """A model's own task, if it says more than arrays or a batch could: then they are read by it."""
    if known and (known.kind in ("multilabel", "heads") or known.levels or known.ignore or known.mean):
        return known
    return None


def _unmeasured(x: np.ndarray) -> Preprocessing:
    """No statistics: one batch's would change with the shuffle."""
    x = x[:, None] if x.ndim == 1 else x
    steps = infer_from_arrays(x, None)
    return steps if x.dtype == np.uint8 else Preprocessing(x.shape[1:], dtype="float32", white=None)


def _stated(kinds: Any, outputs: Any) -> Task:
    """The task of this kind, or of these by head, for a model with such outputs."""
    tasks = jax.tree.map(lambda kind, part: Task(kind, numbered(part.shape[-1])), kinds, outputs)
    return tasks if isinstance(tasks, Task) else Heads(heads=tasks)


def _settled(task: Task, known: Task | None, outputs: Any, targets: Any) -> Task:
    """The data's task as the model will have it. `known` is the model's own, if it has been trained."""
    if isinstance(task, Heads):
        if trees.named_leaves(outputs).keys() != trees.named_leaves(task.heads).keys():
            return AS_THEY_ARE
        before = dict(known.parts()) if known else {}
        heads = [
            _settled(head, before.get(name), *rest)
            for name, head, *rest in task.parts(outputs, targets or jax.tree.map(lambda _: None, outputs))
        ]
        return Heads(heads=trees.rebuilt(task.heads, heads))
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    if task.kind in ("regression", "multilabel"):
        if not shape or (targets is not None and math.prod(shape[1:]) != targets.size):
            return AS_THEY_ARE
        if known and known.kind == task.kind == "regression" and (known.mean or not known.names):
            return known if known.mean else task.unscaled()  # its outputs stay on the scale that they have
    elif not shape or shape[-1] < 2 or (targets is not None and len(shape) != targets.ndim + 1):
        return AS_THEY_ARE
    return task if task.classes is None else _with_classes_of(task, known and known.classes, shape[-1])


def _with_classes_of(task: Task, known: Any, outputs: int) -> Task:
    """The task with a name for each of the model's outputs: the model's own, where the data has none."""
    names, is_numbered = task.names, task.names == numbered(task.outputs)
    by_index = is_numbered and not "".join(known or ()).isdecimal()
    if known and known[: len(names)] != names and not by_index:
        raise JaxcnnError(
            f"the model's {len(known)} classes are not the data's {len(names)}. Give it a new "
            "head with trained.with_head(data.classes), or load the data with classes=trained.classes."
        )
    if len(names) > outputs:
        name = "" if is_numbered else f" ({names[-1]!r})"
        raise JaxcnnError(
            f"label {len(names) - 1}{name} is outside the model's {outputs} classes, 0 to {outputs - 1}. "
            "Correct the label, or give the last layer more features."
        )
    classes = known or (numbered(outputs) if is_numbered else names)
    if len(classes) != outputs or (task.levels and outputs != len(names)):
        raise JaxcnnError(
            f"the model has {outputs} outputs but the data has {len(names)} classes. "
            f"Give its last layer {len(names)} features."
        )
    return dataclasses.replace(task, names=classes)


def _outputs(model: nn.Layer, steps: Preprocessing) -> tuple[Any, Any]:
    endings = []

    def outputs(key: jax.Array, x: Any) -> Any:
        weights = model.init(key, x)
        found = compiler.with_logits(lambda: model.apply(*weights, x)[0])
        endings.append(found.endings)
        return found.values

    return jax.eval_shape(compiler.as_written(outputs), jax.random.key(0), example_for(steps)), endings[0]


def _with_scaling_of(trained: Preprocessing, data: Preprocessing) -> Preprocessing:
    """Trained weights expect the scaling that they were trained with, at whatever size the data has."""
    if isinstance(trained, SeveralInputs) and isinstance(data, SeveralInputs):
        parts = trees.matching(trained.parts, data.parts, "inputs")
        scaled = map(_with_scaling_of, jax.tree.leaves(trained.parts), parts, strict=True)
        return SeveralInputs(parts=trees.rebuilt(trained.parts, scaled))
    if len({(each.shape[-1:], each.white is None, each.offset) for each in (trained, data)}) > 1:
        raise JaxcnnError(
            f"the model takes {trained.describe()} but the data is {data.describe()}. "
            "Load the data with preprocessing=trained.preprocessing."
        )
    return dataclasses.replace(data, mean=trained.mean, std=trained.std)
