"""From labels as users hold them to a task, and to the targets that its loss takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.data import masks, trees
from jaxcnn.data.guessing import are_one_hot, in_order, kind_of_array
from jaxcnn.data.levels import pack_colours
from jaxcnn.data.losses import VOID
from jaxcnn.data.moments import offsets
from jaxcnn.data.source import Source, check_finite
from jaxcnn.data.task import KINDS, Heads, Task, numbered
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.text import some

MAX_CLASSES = 100_000
Classes = tuple[str, ...] | None
Sides = Sequence[tuple[int, ...]]  # the spatial shapes that labels may have to be per pixel


def as_array(labels: Any) -> np.ndarray:
    """A user's labels as an array of numbers or of names."""
    labels = np.asarray(labels)
    if labels.dtype.kind in "OST":
        labels = np.array(labels.tolist())  # as pandas holds them: the objects may be names or numbers
        labels = np.char.decode(labels) if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "Ubiuf":
        raise JaxcnnError(f"labels must be numbers or names, with none missing. Got {labels.dtype}.")
    return labels


def settle(source: Source, sides: Sides, task: Any = None, classes: Any = None, ignore: Any = None) -> Task:
    """The task of a source's first split. What the caller states wins, and may be a dict by head."""
    if isinstance(task, Task):
        if classes is not None or ignore is not None:
            raise JaxcnnError("a Task has its own classes and void values. Leave out classes and ignore.")
        return task
    y = next(iter(source.parts.values()))[1]
    if trees.is_tree(y):
        heads = trees.named_leaves(y)
        for stated in (task, classes, ignore):
            for name in stated.keys() - heads.keys() if isinstance(stated, Mapping) else ():
                raise unknown("head", name, heads)
        tasks = []
        for name, head in zip(heads, _by_head(source, y), strict=True):
            options = (o.get(name) if isinstance(o, Mapping) else o for o in (task, classes, ignore))
            tasks.append(settle(head, sides, *options))
        return Heads(heads=trees.rebuilt(y, tasks))
    names: Any = source.names if classes is None else tuple(map(str, classes))
    kind = task or source.kind or kind_of_array(y, sides, has_classes=names is not None or ignore is not None)
    if kind not in KINDS:
        raise unknown("task", kind, KINDS)
    if kind == "segmentation":
        own = masks.settle(_levels_in(source, sides), source.names or names, source.levels, ignore)
        return (
            own
            if None in (classes, source.names) or names == own.names
            else Task(kind, names, (), own.ignore)
        )
    if ignore is not None:
        raise JaxcnnError(f"ignore names the void value of masks, but this data is for {kind}. Leave it out.")
    if names is not None:
        return Task(kind, tuple(names))
    if kind == "regression":
        count = 1 if y.ndim == 1 or (y.ndim > 2 and y.shape[1:] in sides) else y.shape[-1]
        return Task(kind, tuple(f"output{index}" for index in range(count)))
    if y.dtype.kind == "U":
        return Task(kind, in_order(np.unique(y).tolist()))
    is_rows = y.ndim > 1 and (kind == "multilabel" or y.shape[-1] > 1)
    if kind == "multilabel" or is_rows:
        return Task(kind, numbered(y.shape[-1] if is_rows else 1))
    return Task(kind, numbered(_as_indices(y).max(initial=0) + 1))


def encode(source: Source, task: Task, sides: Sides) -> dict[str, Any]:
    """The targets of each split. Labels map to the task's by name, wherever the source has names."""
    if isinstance(task, Heads):
        heads = zip(task.parts(), _by_head(source, task.heads), strict=True)
        encoded = [encode(head, own, sides) for (_, own), head in heads]
        return {split: trees.rebuilt(task.heads, (head[split] for head in encoded)) for split in source.parts}
    if any(trees.is_tree(y) for _, y in source.parts.values()):
        if task.names:
            raise JaxcnnError(
                f"the model has one head, for {task.kind}, but the targets are a dict or a tuple."
            )
        return {split: y for split, (_, y) in source.parts.items()}
    if (source.found is not None) != (task.kind == "segmentation") and source.kind is not None:
        raise JaxcnnError(f"the data is for {source.kind}, not for {task.kind}. Pass other data.")
    if task.kind == "segmentation":
        return _encode_masks(source, task, sides)
    if task.kind == "regression" and source.names and source.kind != "regression":
        raise _no_classes()
    one = {"classification": _encode_classes, "multilabel": _encode_rows, "regression": _encode_values}
    return {split: one[task.kind](y, source.names, task, split) for split, (_, y) in source.parts.items()}


def relabel(targets: Any, own: Task, task: Task) -> Any:
    """One task's targets as those of another, in which the same name may have another place."""
    if isinstance(own, Heads) and isinstance(task, Heads):
        parts = own.parts(targets, task.heads)
        return trees.rebuilt(own.heads, (relabel(y, mine, other) for _, mine, y, other in parts))
    if not (task.names or task.kind == "heads") or (own.kind, own.names) == (task.kind, task.names):
        return targets
    if own.kind != task.kind and (own.kind, task.kind) != ("classification", "multilabel"):
        raise JaxcnnError(f"the data is for {own.kind}, but the model for {task.kind}. Load it with task=.")
    names = None if own.names == numbered(own.outputs) else own.names
    if own.kind != "segmentation":
        return encode(Source({"evaluation": (None, targets)}, names, kind=own.kind), task, ())["evaluation"]
    targets = np.array(targets)
    targets[targets != VOID] = _positions(targets[targets != VOID], names, task.names, "evaluation")
    return targets


def task_of_batch(x: Any, y: Any, outputs: Any = None) -> Task:
    """The task of a user's loader, from one batch and the shapes of the model's outputs, if given.

    One batch may lack a class, so the outputs give their number. Where they fit no task, as one score for
    integer labels does, the result is `Task("regression")`, which leaves outputs and targets as they are.
    """
    y = trees.plain(y, as_array)
    if trees.is_tree(y):
        if outputs is not None and trees.named_leaves(outputs).keys() != trees.named_leaves(y).keys():
            return Task("regression")
        parts = [y] if outputs is None else [y, outputs]
        return Heads(heads=jax.tree.map(lambda *part: task_of_batch(x, *part), *parts))
    shapes = [np.shape(part)[1:] for part in jax.tree.leaves(x)]
    source, sides = (
        Source({"train": (x, y)}),
        [shape[:-1] for shape in shapes] + [s for s in shapes if len(s) > 1],
    )
    if outputs is None:
        return settle(source, sides)
    shape = getattr(outputs, "shape", ())[1:]
    if not shape:
        return settle(source, sides) if y.ndim == 1 and y.dtype.kind == "f" else Task("regression")
    kind = kind_of_array(y, [shape[:-1]], has_classes=False)
    if kind in ("classification", "segmentation") and shape[-1] > 1:
        return settle(source, [shape[:-1]], kind, numbered(shape[-1]))
    if (kind == "multilabel" or y.dtype.kind == "f") and shape in (y.shape[1:], (*y.shape[1:], 1)):
        return settle(source, [shape[:-1]], kind)
    return Task("regression")


def encode_batch(task: Task, y: Any) -> Any:
    """The targets of a batch from a user's loader, checked. Probabilities, as mixup gives, stay."""

    def one(task: Task, y: Any) -> Any:
        if not task.names:
            return y
        is_soft = y.dtype.kind == "f" and y.ndim > 1 and y.shape[-1] == task.outputs
        if is_soft and task.kind != "regression" and (task.kind == "multilabel" or np.allclose(y.sum(-1), 1)):
            return y.astype(np.float32)
        return encode(Source({"loader's": (None, y)}), task, ())["loader's"]

    encoded = [one(head, part) for _, head, part in task.parts(trees.plain(y, as_array))]
    return trees.rebuilt(task.heads, encoded) if isinstance(task, Heads) else encoded[0]


def _by_head(source: Source, form: Any) -> list[Source]:
    parts = {split: trees.matching(form, y, f"{split} targets") for split, (_, y) in source.parts.items()}
    heads = range(len(jax.tree.leaves(form)))
    return [Source({split: (None, ys[head]) for split, ys in parts.items()}) for head in heads]


def _as_masks(y: np.ndarray, sides: Sides) -> np.ndarray:
    """Arrays of masks without a channel axis, from grey, colour or one-hot ones."""
    if y.ndim < 2 or y.dtype.kind == "U":
        raise JaxcnnError(f"segmentation needs a mask of numbers for each example, got {y.dtype} {y.shape}.")
    if y.shape[1:] not in sides and y.ndim > 2:
        if y.shape[-1] == 1:
            y = y[..., 0]
        elif y.shape[1:-1] in sides and are_one_hot(y):
            y = y.argmax(-1)
        elif y.shape[1:-1] in sides and y.shape[-1] == 3:
            y = pack_colours(y)
    if y.dtype.kind == "f" and (y % 1 != 0).any():
        raise JaxcnnError("the masks hold fractions. Pass a whole number for each pixel's class.")
    return y.view(np.uint8) if y.dtype == bool else y


def _levels_in(source: Source, sides: Sides) -> dict[int, str]:
    if source.found is not None:
        return source.found
    parts = {f"the {split} data": _as_masks(y, sides) for split, (_, y) in source.parts.items()}
    return {int(level): where for where, y in parts.items() for mask in y for level in np.unique(mask)}


def _encode_masks(source: Source, task: Task, sides: Sides) -> dict[str, Any]:
    lookup = masks.lookup(task)
    if source.names is not None:
        own = masks.settle(_levels_in(source, sides), source.names, source.levels, task.ignore or None)
        places = _positions(np.arange(own.outputs), own.names, task.names, "list of classes'")
        lookup = {
            level: VOID if label == VOID else places[label] for level, label in masks.lookup(own).items()
        }
    if source.found is not None:
        masks.check_known(source.found, lookup)
        return {split: masks.MaskFiles(y, sides[0], lookup) for split, (_, y) in source.parts.items()}
    return {
        split: np.array([masks.encode(mask, lookup, f"the {split} data") for mask in _as_masks(y, sides)])
        for split, (_, y) in source.parts.items()
    }


def _encode_classes(y: np.ndarray, names: Sequence[str] | None, task: Task, split: str) -> np.ndarray:
    if y.ndim == 2 and (y.shape[1] == 1 or are_one_hot(y)):
        y = y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    if y.ndim != 1:
        raise JaxcnnError(
            f"classification needs one label or one-hot row for each example, but the {split} labels are "
            f'{y.dtype} {y.shape}. For several labels, pass rows of 0 and 1 with task="multilabel".'
        )
    return _positions(y if y.dtype.kind == "U" else _as_indices(y), names, task.names, split)


def _encode_rows(y: np.ndarray, names: Sequence[str] | None, task: Task, split: str) -> np.ndarray:
    if y.dtype.kind == "U" or (y.ndim == 1 and (names is not None or task.outputs > 1)):  # one label each
        return (_encode_classes(y, names, task, split)[:, None] == np.arange(task.outputs)).astype(np.float32)
    y = y[:, None] if y.ndim == 1 else y
    if (wrong := y[~((y >= 0) & (y <= 1))]).size:
        raise JaxcnnError(f"multi-label targets are 0 or 1, but the {split} data holds {wrong[0]}.")
    if names is None or len(names) != y.shape[-1]:
        _check_width(y, task, split)
        return y.astype(np.float32)
    rows, used = np.zeros((*y.shape[:-1], task.outputs), np.float32), y.any(tuple(range(y.ndim - 1)))
    rows[..., _positions(np.flatnonzero(used), names, task.names, split)] = y[..., used]
    return rows


def _encode_values(y: np.ndarray, names: Sequence[str] | None, task: Task, split: str) -> np.ndarray:
    if y.dtype.kind == "U":
        raise _no_classes()
    if task.outputs > 1:
        _check_width(y, task, split)
        if names is not None and set(names) == set(task.names):
            y = y[..., [list(names).index(name) for name in task.names]]
        elif names is not None and not any(n[0].startswith("output") for n in (names, task.names)):
            raise JaxcnnError(
                f"the {split} targets are {some(names)}, and not {some(task.names)}. Rename them."
            )
    check_finite(f"{split} targets", y)
    if split == "train" and (base := offsets(y.reshape(-1, max(task.outputs, 1)), steps=64)).any():
        raise JaxcnnError(
            f"the targets lie so close to {base[base != 0][0]:.10g} that float32 would round their "
            "differences away. Subtract that value from them."
        )
    return np.asarray(y, np.float32)


def _check_width(y: np.ndarray, task: Task, split: str) -> None:
    if y.ndim < 2 or y.shape[-1] != task.outputs:
        raise JaxcnnError(f"the {split} targets have shape {y.shape}, but the task is {task.describe()}.")


def _no_classes() -> JaxcnnError:
    return JaxcnnError("the data is labelled with classes, but the model has none. Pass classes=.")


def _as_indices(labels: np.ndarray) -> np.ndarray:
    wrong = labels[(labels < 0) | (labels >= np.int32(MAX_CLASSES)) | (labels % 1 != 0)]
    if wrong.size:
        raise JaxcnnError(
            f"label {wrong[0]} is not a class index from 0 to {MAX_CLASSES - 1}. "
            "Pass class names as strings, or values to regress on as floats."
        )
    return labels.astype(np.int32)


def _positions(
    labels: np.ndarray, names: Sequence[str] | None, classes: tuple[str, ...], split: str
) -> np.ndarray:
    """Each label's position among the classes: by name wherever there is one."""
    present = np.unique(labels)
    keys = present.tolist()
    position: dict[object, int] = {name: index for index, name in enumerate(classes)}
    if labels.dtype.kind != "U":
        are_numbers = all(name.isdecimal() for name in classes)
        if names is None and are_numbers:
            keys = list(map(str, keys))  # the label 7 is the class "7", wherever that stands
        elif names is None or tuple(names) == classes or (are_numbers and not any(map(str.isdecimal, names))):
            # The indices stand: even where two classes share a name, or the model never saw the names.
            position = {index: index for index in range(len(classes))}
        else:
            keys = [names[key] if key < len(names) else key for key in keys]
    if outside := [key for key in keys if key not in position]:
        raise JaxcnnError(
            f"label {some(outside)} in the {split} data is not among the {len(classes)} classes "
            f"({some(classes)}). Correct the label, or train with that class."
        )
    counts = Counter(classes)
    if shared := [key for key in keys if counts[key] > 1]:
        raise JaxcnnError(f"two classes are named {some(shared)}. Label the data with class indices.")
    return np.array([position[key] for key in keys], np.int32)[np.searchsorted(present, labels)]
