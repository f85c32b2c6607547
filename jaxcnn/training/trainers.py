"""From a model, an optimiser and options to a `Trainer`, for a run and for each member of a sweep."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from jax import Array

from jaxcnn import nn
from jaxcnn.checks import is_off
from jaxcnn.data import Augmentation
from jaxcnn.data.losses import Loss, cross_entropy
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.ops.operands import is_float
from jaxcnn.training import losses
from jaxcnn.training.feeds import Feed
from jaxcnn.training.options import Options
from jaxcnn.training.problems import AS_THEY_ARE, Problem, last_layer
from jaxcnn.training.step import Batch, Trainer, Weights

_TRAINERS_OWN = Trainer.__dataclass_fields__.keys() - {"loss"}  # the options that it takes as they are


class Plan(NamedTuple):
    """How one model is to be trained, and the weights that it starts from, if it has any."""

    trainer: Trainer
    start: Weights | None
    options: Options


def make_plan(
    model: nn.Layer | Trained, optimizer: Any, problem: Problem, feed: Feed, options: Options
) -> Plan:
    """The plan for these arguments of `fit`, whose numbers may be traced."""
    layer, start = (model.model, (model.params, model.state)) if isinstance(model, Trained) else (model, None)
    steps = feed.steps(options.batch_size)
    trainer = Trainer(
        layer,
        _optimizer(optimizer, steps and steps * options.epochs),
        _training_loss(layer, problem, options),
        prepare=_preparation(problem, options.augment),
        **{name: value for name, value in vars(options).items() if name in _TRAINERS_OWN},
    )
    return Plan(trainer, start, options)


def has_default_loss(problem: Problem) -> bool:
    """Whether the model's outputs are what the task's own loss takes."""
    targets = problem.example[1]
    parts = problem.task.parts(targets)
    return all(task.names or (hasattr(y, "dtype") and is_float(y)) for _, task, y in parts)


def with_own_loss(problem: Problem, model: nn.Layer | Trained) -> Problem:
    """A user's loss need not compare like with like, so only a model's own standardisation stays."""
    if _gives_labels_probabilities(problem, model):
        return problem.with_task(AS_THEY_ARE)
    is_kept = isinstance(model, Trained) and model.task == problem.task
    return problem if is_kept else problem.with_task(problem.task.unscaled())


def _gives_labels_probabilities(problem: Problem, model: nn.Layer | Trained) -> bool:
    is_squashed = problem.endings == "sigmoid" or isinstance(last_layer(model), nn.HardSigmoid)
    return problem.task.kind == "multilabel" and is_squashed


def _not_logits(ending: str) -> JaxcnnError:
    return JaxcnnError(
        f"the loss takes logits, and predict gives probabilities. Remove the last {ending.title()}."
    )


def _preparation(problem: Problem, augment: Any) -> Callable[[Array, Any, Any], Batch]:
    """A `Trainer`'s `prepare`: augment a batch, then normalise it."""
    if isinstance(augment, Augmentation):
        augment = functools.partial(augment, num_classes=problem.task.outputs or None)

    def prepare(key: Array, x: Any, y: Any) -> Batch:
        x, y = (x, y) if augment is None else augment(key, x, y)
        return problem.preprocessing.normalise(x), y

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


def _training_loss(model: nn.Layer, problem: Problem, options: Options) -> Loss:
    task, own = problem.task, options.loss
    if own is None and not has_default_loss(problem):
        raise JaxcnnError(
            "integer labels need a model that gives a logit for each class, along its last axis, for each "
            "label, and a dict or tuple of targets needs outputs of the same form. Change the model's end; "
            "or pass float targets for regression, or your own loss."
        )
    for _, head, ending in task.parts(problem.endings):
        if head.ending and ending == head.ending and (own is None or own is cross_entropy):
            raise _not_logits(ending)
    if _gives_labels_probabilities(problem, model):
        raise _not_logits("sigmoid")
    if own is None or (own is cross_entropy and task.kind in ("classification", "segmentation")):
        weights = problem.class_weights(options.class_weights)
        return functools.partial(
            task.loss, label_smoothing=options.label_smoothing, class_weights=weights, dice=options.dice
        )
    if options.class_weights is not None or not (is_off(options.label_smoothing) and is_off(options.dice)):
        raise JaxcnnError(
            "label_smoothing, class_weights and dice apply to the default loss only. Put them in your own."
        )
    return losses.for_task(task, own)
