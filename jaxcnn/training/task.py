"""What is to be learnt: the forms of data that `fit` takes, settled against a model."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn import nn
from jaxcnn.data import Dataset, Preprocessing, Split, format_1, from_arrays
from jaxcnn.data.inference import infer_from_arrays
from jaxcnn.data.labels import Classes
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained
from jaxcnn.ops.operands import is_float

HostBatch = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Batches:
    """A user's re-iterable of batches, made into prepared NumPy arrays and checked as they come."""

    source: Iterable[Any]
    preprocessing: Preprocessing
    classes: Classes

    def __post_init__(self) -> None:
        _check_iterable(self.source)

    def __iter__(self) -> Iterator[HostBatch]:
        for x, y in map(_as_pair, self.source):
            if self.classes and not is_float(y):
                check_labels(y, len(self.classes))
                y = y.astype(np.int32)
            if len(x):
                yield self.preprocessing.prepare(x), y


@dataclasses.dataclass(frozen=True)
class Task:
    """The splits, and what the trained model will say of its inputs and outputs."""

    train: Split | Batches
    validation: Split | Batches | None
    test: Split | None
    classes: Classes
    preprocessing: Preprocessing
    example: HostBatch  # of one prepared input and its target
    dataset: Dataset | None

    def fingerprint(self) -> dict[str, Any]:
        """What a resumed run's data must match."""
        if self.dataset is not None:
            return {f"the data's {part}": text for part, text in format_1.fingerprint(self.dataset).items()}
        return {"the data's train": f"batches of {self.preprocessing.shape} examples"}


def make_task(model: nn.Layer | Trained, data: Any, validation: Any = None) -> Task:
    """Settle the data, a `Dataset`, arrays `(x, y)` or a re-iterable of batches, against the model."""
    trained = model if isinstance(model, Trained) else None
    layer = model.model if isinstance(model, Trained) else model
    if not hasattr(layer, "apply"):
        raise JaxcnnError(
            f"{model!r} is not a model. Pass a layer, or what jaxcnn.load or pretrained returns."
        )
    known, steps = (trained.classes, trained.preprocessing) if trained else (None, None)
    if is_arrays(data):
        held_out = 0.1 if validation is None else validation
        data, validation = from_arrays(*data, validation=held_out, classes=known, preprocessing=steps), None
    if not isinstance(data, Dataset):
        return _from_batches(layer, data, validation, known, steps)
    if validation is not None:
        raise JaxcnnError("a Dataset has its own validation split. Leave `validation` out of fit.")
    steps = data.preprocessing if steps is None else _with_scaling_of(steps, data.preprocessing)
    x, y = next(data.train.gather(np.zeros((1, 1), int)))
    classes = None
    if data.classes is not None and (count := _count_classes(layer, steps, y)):
        by_index = is_numbered(data.classes) and not "".join(known or ()).isdecimal()
        if known is not None and known[: len(data.classes)] != data.classes and not by_index:
            raise JaxcnnError(
                f"the model's {len(known)} classes are not the data's {len(data.classes)}. Give it a new "
                "head with trained.with_head(data.classes), or load the data with classes=trained.classes."
            )
        check_labels(data.train.targets, count, data.classes)
        classes = known or (_numbered(count) if is_numbered(data.classes) else data.classes)
        if not len(data.classes) <= len(classes) == count:
            raise JaxcnnError(
                f"the model has {count} outputs but the data has {len(data.classes)} classes. "
                f"Give its last layer {len(data.classes)} features."
            )
    return Task(data.train, data.validation or None, data.test or None, classes, steps, (x, y), data)


def is_arrays(data: Any) -> bool:
    """Whether this is a pair `(x, y)` of all the examples, and not two batches."""
    return isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")


def is_numbered(classes: tuple[str, ...]) -> bool:
    """Whether the classes have no names but their indices."""
    return classes == _numbered(len(classes))


def check_labels(labels: np.ndarray, count: int, names: Classes = None) -> None:
    """Refuse a label that a model with this many outputs cannot give."""
    if (outside := labels[(labels < 0) | (labels >= count)]).size:
        label = int(outside.max())
        name = f" ({names[label]!r})" if names and not is_numbered(names) else ""
        raise JaxcnnError(
            f"label {label}{name} is outside the model's {count} classes, 0 to {count - 1}. "
            "Correct the label, or give the last layer more features."
        )


def _from_batches(
    model: nn.Layer, batches: Any, validation: Any, known: Classes, steps: Preprocessing | None
) -> Task:
    _check_iterable(batches)
    if (first := next(iter(batches), None)) is None:
        raise JaxcnnError("the training data gives no batch. Is it smaller than a batch that must be full?")
    x, y = _as_pair(first)
    if steps is None:  # no statistics: one batch's would change with the shuffle
        steps = infer_from_arrays(x, None)
        if x.dtype != np.uint8:
            steps = Preprocessing(x.shape[1:], dtype="float32", white=None)
    count = 0 if is_float(y) else _count_classes(model, steps, y)
    classes = known or (_numbered(count) if count else None)
    if is_arrays(validation):
        x_held, y_held = _as_pair(validation)
        validation = [(x_held[i : i + len(x)], y_held[i : i + len(x)]) for i in range(0, len(x_held), len(x))]
    held_out = None if validation is None else Batches(validation, steps, classes)
    x, y = next(iter(Batches([(x, y)], steps, classes)))
    return Task(Batches(batches, steps, classes), held_out, None, classes, steps, (x[:1], y[:1]), None)


def _count_classes(model: nn.Layer, steps: Preprocessing, labels: np.ndarray) -> int:
    """The number of logits for each label, or 0 if the output is something else, such as one score."""

    def outputs(key: jax.Array, x: jax.Array) -> Any:
        return model.apply(*model.init(key, x), x)[0]

    result = jax.eval_shape(outputs, jax.random.key(0), jax.ShapeDtypeStruct((2, *steps.shape), np.float32))
    shape: tuple[int, ...] = getattr(result, "shape", ())
    return shape[-1] if len(shape) == labels.ndim + 1 and shape[-1] > 1 else 0


def _with_scaling_of(trained: Preprocessing, data: Preprocessing) -> Preprocessing:
    """Trained weights expect the scaling that they were trained with, at whatever size the data has."""
    if trained.shape[-1] != data.shape[-1] or (trained.white is None) != (data.white is None):
        raise JaxcnnError(
            f"the model takes {trained.dtype} {trained.shape} but the data is {data.dtype} {data.shape}. "
            "Load the data with preprocessing=trained.preprocessing."
        )
    return dataclasses.replace(data, mean=trained.mean, std=trained.std)


def _check_iterable(batches: Any) -> None:
    if isinstance(batches, Iterator):
        raise JaxcnnError("an iterator or generator runs dry after one epoch. Pass a list, or a data loader.")
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise JaxcnnError(
            f"{batches!r} is not data. Pass what jaxcnn.data.load returns, arrays (x, y), or batches."
        )


def _as_pair(batch: Any) -> HostBatch:
    if isinstance(batch, Mapping) and {"image", "label"} <= batch.keys():
        batch = batch["image"], batch["label"]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise JaxcnnError('a batch must be a pair (x, y), or a dict with "image" and "label". Make it one.')
    x, y = map(np.asarray, batch)
    if x.ndim < 2 or x.shape[:1] != y.shape[:1] or y.dtype.kind in "OSU":
        raise JaxcnnError(
            f"a batch needs a numeric target for each input, got inputs {x.shape} and {y.dtype} targets "
            f"{y.shape}. Batch the examples, and number the classes."
        )
    return x, y


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
