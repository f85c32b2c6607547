"""`load`: from a name or a path to a data set."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxcnn.data import folders, formats, named
from jaxcnn.data.dataset import MEMORY_LIMIT, Dataset, assemble, pick
from jaxcnn.data.files import visible_entries
from jaxcnn.data.masks import Ignore
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.data.source import Source
from jaxcnn.data.splits import Split
from jaxcnn.data.tables import Columns
from jaxcnn.data.task import KINDS, Task
from jaxcnn.errors import JaxcnnError, unknown


def load(
    source: str | os.PathLike[str],
    *,
    validation: float = 0.1,
    seed: int = 0,
    task: str | Task | None = None,
    ignore: Ignore = None,
    size: int | tuple[int, ...] | None = None,
    channels: str | None = None,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str] | None = None,
    label_column: Columns = None,
    regression: bool | None = None,
    skip_bad: bool = False,
    memory_limit: int = MEMORY_LIMIT,
) -> Dataset:
    """A data set by name, or from class folders, images and masks, a CSV, a `.npz`, IDX or CIFAR files.

    Args:
        source: "fashion_mnist_sample", "mnist", "fashion_mnist", "cifar10", "cifar100", or a path.
        validation: the fraction of the training data to hold out, if the source has no validation split.
        seed: decides which examples are held out.
        task: "classification", "multilabel", "segmentation" or "regression", where the data leaves a doubt;
            or a saved model's own.
        ignore: what marks void pixels in masks: a value, a "#rrggbb" colour, a class's name, or a list.
        size: the side, or `(height, width)`, to bring images to. Photos default to 224.
        channels: "first", "last" or "none": where arrays have their channels, if their shape leaves a doubt.
        preprocessing: a pretrained or saved model's own. By default it is measured on the training split.
        classes: a saved model's own. Labels map to them by name.
        label_column: the CSV's column of labels, or a list of them, if its header leaves that open.
        regression: true for `task="regression"`, and false for `task="classification"`.
        skip_bad: leave out and count unreadable images, and a CSV's rows that lack an image or a label.
        memory_limit: image files that decode to more bytes than this are streamed.

    >>> load("fashion_mnist_sample").train
    ArraySplit(uint8 (5400, 28, 28, 1))
    """
    if size is not None and preprocessing is not None:
        raise JaxcnnError("pass size or preprocessing, not both: the preprocessing has a size of its own.")
    kind = task.kind if isinstance(task, Task) else task
    if kind not in (None, *KINDS):
        raise unknown("task", kind, KINDS)
    if regression is not None and kind is not None and regression != (kind == "regression"):
        raise JaxcnnError(f"task is {kind!r}, but regression is {regression}. Leave regression out.")
    if kind is None and regression is not None:
        kind = "regression" if regression else "classification"
    return assemble(
        _read(source, label_column, kind or (None if ignore is None else "segmentation"), skip_bad),
        task=task,
        ignore=ignore,
        channels=channels,
        validation=validation,
        seed=seed,
        size=size,
        preprocessing=preprocessing,
        classes=classes,
        memory_limit=memory_limit,
    )


def load_held_out(
    source: str | os.PathLike[str],
    preprocessing: Preprocessing,
    classes: Task | Sequence[str] | None,
    *,
    label_column: Columns = None,
    skip_bad: bool = False,
) -> Split:
    """What to score a trained model on: a source's test split, else its validation split, else all of it.

    `classes` is the model's task, or just its classes.
    """
    kind = classes.kind if isinstance(classes, Task) else None if classes else "regression"
    found = _read(source, label_column, kind, skip_bad)
    return pick(found, ("test", "validation", "train"), preprocessing, classes)


def _read(source: str | os.PathLike[str], label_column: Columns, kind: str | None, skip_bad: bool) -> Source:
    if isinstance(source, str) and source in named.NAMES:
        return named.read_named(source)
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise JaxcnnError(
            f"there is no file or folder {str(path)!r}, and {unknown('data set', str(source), named.NAMES)}"
        )
    while path.is_dir() and (inner := _only_folder(path)):
        path = inner
    if path.suffix.lower() == ".npz" and path.is_file():
        return formats.read_npz(path)
    if path.is_dir() and (files := formats.find_idx(path)):
        return formats.read_idx(files)
    if formats.find_cifar(path) if path.is_dir() else path.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return formats.read_cifar(path)
    return folders.read_files(path, label_column, kind, skip_bad)


def _only_folder(folder: Path) -> Path | None:
    """The folder that unpacking an archive wrapped around the data, if `folder` holds nothing else."""
    entries = visible_entries(folder)
    if len(entries) != 1 or not entries[0].is_dir():
        return None
    inner = Path(entries[0])
    is_class = folders.holds_images(inner) and not folders.find_tables(inner)
    is_split = formats.split_in(inner.name) and not any(
        formats.split_in(e.name) for e in visible_entries(inner)
    )
    return None if is_class or is_split else inner
