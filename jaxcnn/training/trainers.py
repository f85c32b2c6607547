"""From the arguments of `fit` to a `Trainer`. A sweep's members are made the same way."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxcnn import nn
from jaxcnn.checks import check_range, is_off
from jaxcnn.data import Augmentation
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import Trained
from jaxcnn.nn.activations import gives_probabilities
from jaxcnn.ops.operands import is_float
from jaxcnn.training import paths
from jaxcnn.training.evaluation import default_loss
from jaxcnn.training.losses import Loss, cross_entropy
from jaxcnn.training.step import Batch, Trainer, Weights
from jaxcnn.training.task import Task

Augment = Callable[[Array, Array, Array], Batch]


def make_trainer(
    model: nn.Layer | Trained,
    optimizer: Any,
    task: Task,
    steps: int | None,
    *,
    loss: Loss | None = None,
    label_smoothing: float = 0.0,
    augment: Augmentation | Augment | None = None,
    freeze: paths.Patterns = (),
    freeze_statistics: bool = False,
    average: float | None = None,
    dtype: DTypeLike = "float32",
) -> tuple[Trainer, Weights | None]:
    """The trainer for a run of this many steps, and the weights to start from, if the model has any."""
    layer, start = (model.model, (model.params, model.state)) if isinstance(model, Trained) else (model, None)
    check_range("average", 0 if average is None else average, 0, 1)
    trainer = Trainer(
        layer,
        _optimizer(optimizer, steps),
        _training_loss(layer, task, loss, label_smoothing),
        prepare=_preparation(task, augment),
        freeze=paths.as_tuple(freeze),
        freeze_statistics=freeze_statistics,
        average=None if is_off(average) else average,
        dtype=_float_type(dtype),
    )
    return trainer, start


def metric_to_monitor(task: Task, monitor: str | None) -> str:
    """The validation metric that decides which weights are best."""
    if task.validation is None:
        raise JaxcnnError("the best weights are chosen by validation data, and there is none. Pass some.")
    known = ["val_accuracy", "val_loss"] if task.classes else ["val_loss"]
    if monitor not in (None, *known):
        raise unknown("metric to monitor", monitor, known)
    return monitor or known[0]


def _preparation(task: Task, augment: Augmentation | Augment | None) -> Augment:
    """A `Trainer`'s `prepare` for a task: augment a batch, then normalise it."""
    if isinstance(augment, Augmentation):
        augment = functools.partial(augment, num_classes=len(task.classes) if task.classes else None)

    def prepare(key: Array, x: Array, y: Array) -> Batch:
        x, y = (x, y) if augment is None else augment(key, x, y)
        return task.preprocessing.normalise(x), y

    return prepare


def _optimizer(optimizer: Any, steps: int | None) -> optax.GradientTransformation:
    if hasattr(optimizer, "update"):
        return optimizer
    if not callable(optimizer) or getattr(optimizer, "__module__", "").startswith("optax"):
        raise JaxcnnError(f"{optimizer!r} is not an optimizer. Pass one such as optax.adamw(1e-3).")
    if steps is None:
        raise JaxcnnError(
            "these batches have no len(), so the number of steps is unknown. Pass an optimizer."
        )
    return optimizer(steps)


def _training_loss(model: nn.Layer, task: Task, loss: Loss | None, smoothing: float) -> Loss:
    check_range("label_smoothing", smoothing, 0, 1)
    if loss is None and task.classes is None and not is_float(task.example[1]):
        raise JaxcnnError(
            "integer labels need a model that gives a logit for each class, along its last axis, for each "
            "label. Change the model's end; or pass float targets for regression, or your own loss."
        )
    loss = loss or default_loss(task.classes)
    if loss is cross_entropy and gives_probabilities(model):
        raise JaxcnnError("the loss takes logits, and predict gives probabilities. Remove the last Softmax.")
    if is_off(smoothing):
        return loss
    if loss is not cross_entropy:
        raise JaxcnnError("label_smoothing applies to the default loss for classes only. Leave it out.")
    return functools.partial(cross_entropy, smoothing=smoothing)


def _float_type(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("float32", "bfloat16"):  # float16 would need loss scaling
        raise unknown("dtype", name, ["float32", "bfloat16"])
    return name
