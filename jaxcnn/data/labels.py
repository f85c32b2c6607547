"""From labels as users hold them to the targets that a loss takes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxcnn.errors import JaxcnnError

MAX_CLASSES = 100_000
Classes = tuple[str, ...] | None


def some(items: Iterable[object]) -> str:
    """The first few items, for a message."""
    shown = [repr(item) for item in items]
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


def tidy(labels: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
    """Labels as names or class indices, one per example or per pixel, or else as values to regress on."""
    if labels.dtype.kind in "OST":
        labels = np.array(labels.tolist())  # as pandas holds them: the objects may be names or numbers
        labels = np.char.decode(labels) if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "Ubiuf":
        raise JaxcnnError(f"labels must be numbers or names, with none missing. Got {labels.dtype}.")
    per_pixel = input_shape[:-1]
    if labels.dtype.kind != "f" and labels.shape[1:] in ((1,), (*per_pixel, 1)):
        return labels[..., 0]
    if labels.shape[1:] in ((), per_pixel):
        return labels
    if labels.dtype.kind == "U":
        raise JaxcnnError(f"class names must be one per example, got shape {labels.shape}.")
    one_hot = labels.ndim == 2 and ((labels != 0).sum(1) == 1).all() and (labels.sum(1) == 1).all()
    return labels.argmax(1) if one_hot and labels.shape[1] > 1 else labels.astype(np.float32)


def encode(
    labels: Mapping[str, np.ndarray], names: Sequence[str] | None, classes: Sequence[str] | None
) -> tuple[dict[str, np.ndarray], Classes]:
    """The targets of each split, and the classes.

    `names` are the source's own names for its indices, and `classes` those of the caller, which win.
    """
    if len({(y.dtype.kind == "U", y.shape[1:]) for y in labels.values()}) > 1:
        found = ", ".join(f"{split} has {y.dtype} {y.shape}" for split, y in labels.items())
        raise JaxcnnError(f"the splits must have labels of one kind, but {found}.")
    first = next(iter(labels.values()))
    if first.dtype.kind == "f" and classes is None and names is None:
        for split, y in labels.items():
            check_finite(f"{split} targets", y)
        return {split: np.asarray(y, np.float32) for split, y in labels.items()}, None

    if first.dtype.kind != "U":
        labels = {split: _as_indices(y) for split, y in labels.items()}
    if classes is None:
        classes = names if names is not None else _own_classes(labels)
    classes = tuple(map(str, classes))
    numbered = all(name.isdecimal() for name in classes)
    if names is None and numbered and first.dtype.kind != "U":
        # The label 7 is the class "7", wherever that stands.
        names = [str(index) for index in range(max(y.max(initial=0) for y in labels.values()) + 1)]
    elif names is not None and tuple(names) == classes:
        names = None  # the indices stand, even where two classes share a name
    elif names is not None and numbered and not any(name.isdecimal() for name in names):
        names = None  # the model was trained on the same indices, from files without the names
    return {split: _positions(y, names, classes, split) for split, y in labels.items()}, classes


def check_finite(what: str, array: np.ndarray) -> None:
    """Refuse NaN and infinity, naming the first example that holds one."""
    finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    if not finite.all():
        raise JaxcnnError(f"the {what} hold NaN or infinity at index {finite.argmin()}. Fill in or drop it.")


def _as_indices(labels: np.ndarray) -> np.ndarray:
    wrong = labels[(labels < 0) | (labels >= np.int32(MAX_CLASSES)) | (labels % 1 != 0)]
    if wrong.size:
        raise JaxcnnError(
            f"label {wrong[0]} is not a class index from 0 to {MAX_CLASSES - 1}. "
            "Pass class names as strings, or values to regress on as floats."
        )
    return labels.astype(np.int32)


def _own_classes(labels: Mapping[str, np.ndarray]) -> list[str]:
    train = labels["train"]
    if train.dtype.kind != "U":
        return [str(index) for index in range(train.max(initial=0) + 1)]
    names = np.unique(train).tolist()
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def _positions(
    labels: np.ndarray, names: Sequence[str] | None, classes: tuple[str, ...], split: str
) -> np.ndarray:
    """Each label's position among the classes: by name wherever there is one."""
    present = np.unique(labels)
    keys = present.tolist()
    position: dict[object, int] = {name: index for index, name in enumerate(classes)}
    if labels.dtype.kind != "U":
        if names is not None:
            keys = [names[key] if key < len(names) else key for key in keys]
        else:
            position = {index: index for index in range(len(classes))}
    if outside := [key for key in keys if key not in position]:
        raise JaxcnnError(
            f"label {some(outside)} in the {split} data is not among the {len(classes)} classes "
            f"({some(classes)}). Correct the label, or train with that class."
        )
    counts = Counter(classes)
    if shared := [key for key in keys if counts[key] > 1]:
        raise JaxcnnError(f"two classes are named {some(shared)}. Label the data with class indices.")
    return np.array([position[key] for key in keys], np.int32)[np.searchsorted(present, labels)]


def hold_out(targets: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of examples drawn at random, the same fraction of each class. Every class keeps an example."""
    if not 0 <= fraction < 1:
        raise JaxcnnError(f"validation must be a fraction from 0 to below 1, got {fraction}.")
    is_class = targets.ndim == 1 and targets.dtype.kind == "i"
    groups = targets if is_class else np.zeros(len(targets), int)
    random = np.random.RandomState(seed % 2**32)
    sizes = np.bincount(groups)
    shuffled = random.permutation(len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    rank = np.empty(len(groups), int)
    rank[by_group] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking the lowest relative ranks deals the places out to the classes in proportion.
    spare = shuffled[rank[shuffled] < sizes[groups[shuffled]] - 1]
    queue = spare[np.argsort((rank[spare] + 0.5) / sizes[groups[spare]], kind="stable")]
    if fraction and not len(queue):
        raise JaxcnnError("no class has a second example to hold out for validation. Add examples.")
    mask = np.zeros(len(groups), bool)
    mask[queue[: max(round(fraction * len(groups)), int(fraction > 0))]] = True
    return mask
