"""What a model is to learn: its targets, default loss and metrics, and what its outputs mean."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn import compiler
from jaxcnn.checks import is_off
from jaxcnn.data import losses, trees
from jaxcnn.data.levels import level_name
from jaxcnn.data.losses import VOID
from jaxcnn.data.moments import rounded_moments
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.ops.operands import is_float, precise
from jaxcnn.text import some

_METRICS = {
    "classification": ("accuracy",),
    "multilabel": ("average_precision", "f1"),
    "segmentation": ("iou", "accuracy"),
    "regression": ("mae", "rmse", "r2"),
}
KINDS = tuple(_METRICS)


@dataclasses.dataclass(frozen=True)
class Task:
    """One of `KINDS`, with what is needed to read a model's outputs. It is saved with the model.

    Its methods take targets as a `Split` holds them: int32 labels, in which a void pixel is `VOID`; float32
    rows of 0 and 1; or float32 values in the user's units.

    Attributes:
        names: of each output: the classes, or the values to regress on. With none, outputs stay as they are.
        levels: the value that each class has in the user's masks, unless that is its index.
        ignore: the values in the user's masks that mark void pixels.
        mean, std: of each value to regress on. The model learns `(value - mean) / std`.

    >>> task = Task("regression", ["metres"], mean=[9000], std=[500])
    >>> task.decode(jnp.array([[2.0]])).tolist(), task.loss(jnp.array([[2.0]]), jnp.array([9500.0])).tolist()
    ([[10000.0]], [[1.0]])
    """

    kind: str
    names: tuple[str, ...] = ()
    levels: tuple[int, ...] = ()
    ignore: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("task", self.kind, KINDS)
        if isinstance(self.names, str) or not (len(self.names) or self.kind == "regression"):
            raise JaxcnnError(f"classes={self.names!r} must be a list of names, one for each output.")
        for name, kind in {"names": str, "levels": int, "ignore": int, "mean": float, "std": float}.items():
            object.__setattr__(self, name, tuple(map(kind, getattr(self, name))))
        if not {len(self.levels), len(self.mean)} <= {0, len(self.names)} or len(self.std) != len(self.mean):
            raise JaxcnnError(f"levels, mean and std need one value for each name, or none. Got {self}.")
        if not np.isfinite(self.mean + self.std).all() or min(self.std, default=1) <= 0:
            raise JaxcnnError(f"mean and std must be finite, and std above 0. Got {self}.")

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class, or None for regression."""
        return None if self.kind == "regression" else self.names or None

    @property
    def outputs(self) -> Any:
        """How many outputs the model's head needs."""
        return len(self.names)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the default metrics, the most telling first."""
        return _METRICS[self.kind] if self.names else ()

    @property
    def ending(self) -> str | None:
        """What makes probabilities of the logits."""
        return ("sigmoid" if self.kind == "multilabel" else "softmax") if self.classes else None

    def logits(self, outputs: compiler.Outputs) -> Any:
        """What `decode` and `loss` take: a model's outputs, less their `ending` if it applies that itself."""
        parts = self.parts(*outputs)
        chosen = (logits if ending == task.ending else values for _, task, values, ending, logits in parts)
        return trees.rebuilt(getattr(self, "heads", self), chosen)

    def parts(self, *values: Any) -> Iterator[tuple[Any, ...]]:
        """For each head: its name, its task, and its part of each of the values, such as outputs."""
        yield "", self, *values

    def standardise(self, targets: Any) -> Any:
        """The targets on the scale of the model's outputs."""
        if not self.mean:
            return targets
        return (targets - _along_last(self.mean, targets)) / _along_last(self.std, targets)

    def decode(self, outputs: Any) -> Any:
        """A model's outputs as predictions: probabilities, or values in the user's units. Works under jit."""
        if self.names and (self.outputs > 1 or self.classes) and outputs.shape[-1] != self.outputs:
            raise JaxcnnError(
                f"the model has {outputs.shape[-1]} outputs but {self.outputs} "
                f"{'classes' if self.classes else 'targets'}. Name each output."
            )
        if self.ending:
            return getattr(jax.nn, self.ending)(precise(outputs))
        if not self.mean:
            return outputs
        return precise(outputs) * _along_last(self.std, outputs) + _along_last(self.mean, outputs)

    def loss(
        self,
        outputs: Any,
        targets: Any,
        label_smoothing: ArrayLike = 0.0,
        class_weights: Any = None,
        dice: ArrayLike = 0.0,
    ) -> Array:
        """The default loss, an array whose mean is minimised. For masks, `dice` adds that much Dice loss."""
        if self.kind != "segmentation" and not is_off(dice):
            raise JaxcnnError(f"the Dice loss is for segmentation, and this is {self.kind}. Leave it out.")
        if self.kind == "regression":
            if not is_off(label_smoothing):
                raise JaxcnnError("label_smoothing applies to classes, and this is regression. Leave it out.")
            return losses.squared_error(outputs, self.standardise(targets))
        entropy = losses.binary_cross_entropy if self.kind == "multilabel" else losses.cross_entropy
        loss = entropy(outputs, targets, label_smoothing, class_weights)
        return loss if is_off(dice) else loss + dice * losses.dice_loss(outputs, targets)

    def weight(self, targets: Any, class_weights: Any = None) -> Array:
        """How much each example counts in the mean of `loss`, for an exact mean over several batches."""
        if self.kind not in ("classification", "segmentation"):
            return jnp.ones(len(jax.tree.leaves(targets)[0]))
        weights = jnp.ones(self.outputs) if class_weights is None else jnp.asarray(class_weights)
        each = targets @ weights if is_float(targets) else jnp.where(targets == VOID, 0, weights[targets])
        return each.reshape(len(each), -1).mean(1)

    def class_weights(self, wanted: Any, targets: Iterable[Any]) -> Any:
        """A weight for each class, from a list, a dict by name, or "balanced". None stays None.

        "balanced" counts the examples or pixels in the batches of `targets`, and weighs each class by the
        inverse of its count, as scikit-learn does; or each label's positives as much as its negatives.
        """
        if wanted is None:
            return None
        if self.classes is None:
            raise JaxcnnError("class_weights apply to classes, and this is regression. Leave them out.")
        if isinstance(wanted, str):
            if wanted != "balanced":
                raise unknown("class_weights", wanted, ["balanced"])
            return self._balanced(targets)
        if isinstance(wanted, Mapping):
            named = {str(name): weight for name, weight in wanted.items()}
            if outside := [name for name in named if name not in self.names]:
                raise JaxcnnError(
                    f"class_weights has {some(outside)}, but the classes are {some(self.names)}."
                )
            wanted = [named.get(name, 1.0) for name in self.names]
        weights: Any = jnp.asarray(wanted, np.float32)
        is_traced = isinstance(weights, jax.core.Tracer)  # as in a sweep
        if weights.shape != (self.outputs,) or not (
            is_traced or 0 <= weights.min() < np.inf > weights.max() > 0
        ):
            raise JaxcnnError(f"class_weights needs {self.outputs} numbers from 0 up, got {wanted}.")
        return weights

    def _balanced(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        counts, rows = np.zeros(self.outputs), 0
        for targets in batches:
            if is_float(targets):
                counts += targets.reshape(-1, self.outputs).sum(0, np.float64)
                rows += targets.size // self.outputs
            else:
                counts += np.bincount(targets[targets != VOID], minlength=self.outputs)
        others = rows - counts if self.kind == "multilabel" else counts.sum() / max((counts > 0).sum(), 1)
        return np.divide(others, counts, np.ones_like(counts), where=others * counts > 0).astype(np.float32)

    def scaled_to(self, targets: Any) -> Self:
        """This task with the mean and deviation of these values to regress on."""
        if self.classes or not self.names:
            return self
        mean, std = rounded_moments([targets.reshape(-1, self.outputs)])
        return dataclasses.replace(self, mean=mean, std=std)

    def unscaled(self) -> Self:
        """This task without standardised targets, for a loss that compares outputs with them as they are."""
        return dataclasses.replace(self, mean=(), std=())

    def describe(self) -> str:
        """The task in a line.

        >>> Task("segmentation", ["sky", "road"], ignore=[255]).describe()
        "segmentation, 2 classes ('sky', 'road'), 255 is void"
        """
        if not self.names:
            return "outputs as they are"
        noun = {"multilabel": ("label", "labels"), "regression": ("target", "targets")}.get(self.kind)
        count = f"{self.outputs:,} {(noun or ('class', 'classes'))[self.outputs > 1]}"
        void = f", {' or '.join(map(level_name, self.ignore))} is void" if self.ignore else ""
        return f"{self.kind}, {count} ({some(self.names)}){void}{', standardised' if self.mean else ''}"

    def to_dict(self) -> dict[str, Any]:
        """The task as JSON values."""
        return {name: list(v) if isinstance(v, tuple) else v for name, v in vars(self).items() if v}

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> Task:
        """The inverse of `to_dict`."""
        try:
            tree = trees.from_json(settings, lambda leaf: Task(**leaf))
        except TypeError as error:
            raise JaxcnnError(f"this is not a task of this version: {error}.") from None
        return tree if isinstance(tree, Task) else Heads(heads=tree)


@dataclasses.dataclass(frozen=True)
class Heads(Task):
    """A task for each part of a pytree of targets. The model's output is a pytree of the same form.

    The loss is the sum of the heads' losses. `class_weights` is "balanced", or a dict by the head's name.
    """

    kind: str = "heads"
    heads: Any = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        leaves = jax.tree.leaves(self.heads)
        if not leaves or not all(type(leaf) is Task for leaf in leaves):
            raise JaxcnnError(f"heads must be a dict or a tuple of tasks, got {self.heads!r}.")

    @property
    def outputs(self) -> Any:
        return jax.tree.map(lambda task: task.outputs, self.heads)

    def parts(self, *values: Any) -> Iterator[tuple[Any, ...]]:
        tasks = trees.named_leaves(self.heads)
        shares = (trees.matching(self.heads, value, "outputs and the targets") for value in values)
        return zip(tasks, tasks.values(), *shares, strict=True)

    def _each(self, method: Any, *values: Any) -> Any:
        return trees.rebuilt(self.heads, (method(*part) for _, *part in self.parts(*values)))

    def standardise(self, targets: Any) -> Any:
        return self._each(Task.standardise, targets)

    def decode(self, outputs: Any) -> Any:
        return self._each(Task.decode, outputs)

    def loss(
        self,
        outputs: Any,
        targets: Any,
        label_smoothing: ArrayLike = 0.0,
        class_weights: Any = None,
        dice: ArrayLike = 0.0,
    ) -> Array:
        total: Any = 0
        for name, task, output, target in self.parts(outputs, targets):
            smoothing, share = (
                label_smoothing if task.classes else 0,
                dice if task.kind == "segmentation" else 0,
            )
            loss = task.loss(output, target, smoothing, (class_weights or {}).get(name), share)
            total += loss.reshape(len(loss), -1).mean(1)
        return total

    def class_weights(self, wanted: Any, targets: Iterable[Any]) -> Any:
        if wanted is None:
            return None
        tasks = trees.named_leaves(self.heads)
        if isinstance(wanted, str):
            wanted = {name: wanted for name, task in tasks.items() if task.classes}
        if not isinstance(wanted, Mapping) or not wanted or not wanted.keys() <= tasks.keys():
            raise JaxcnnError(
                f"class_weights must be a dict by head ({some(tasks)}), for heads with classes."
            )
        batches = (
            list(map(trees.named_leaves, targets)) if any(isinstance(w, str) for w in wanted.values()) else []
        )
        return {name: tasks[name].class_weights(wanted[name], (b[name] for b in batches)) for name in wanted}

    def scaled_to(self, targets: Any) -> Self:
        return dataclasses.replace(self, heads=self._each(Task.scaled_to, targets))

    def unscaled(self) -> Self:
        return dataclasses.replace(self, heads=self._each(Task.unscaled))

    def describe(self) -> str:
        return "; ".join(f"{name}: {task.describe()}" for name, task in self.parts())

    def to_dict(self) -> dict[str, Any]:
        return trees.to_json(self.heads)


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none but their indices."""
    return tuple(map(str, range(count)))


def _along_last(values: tuple[float, ...], like: Any) -> np.ndarray:
    return np.array(values, np.float32, ndmin=like.ndim)
