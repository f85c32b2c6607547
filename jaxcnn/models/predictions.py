"""Predictions for image files, as they come, and as text, JSON or CSV."""

import collections
import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

import jax
import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import masks
from jaxcnn.models.batching import Paths, files_in, in_chunks
from jaxcnn.models.storage import local_path, replace_file
from jaxcnn.models.trained import Trained
from jaxcnn.text import csv_cell, printable

OnError = Callable[[JaxcnnError], object]
_READ_AHEAD = 16  # files
_TOP = 5


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a model says of a file.

    Attributes:
        top: the likeliest classes, best first, as `(label, name, probability)`.
        outputs: for a model without classes, what it computed. `targets` names them, if the task does.
        mask: for segmentation, the file that was written.
    """

    file: str
    top: tuple[tuple[int, str, float], ...] = ()
    outputs: tuple[float, ...] = ()
    targets: tuple[str, ...] = ()
    mask: str | None = None


def _stop(error: JaxcnnError) -> NoReturn:
    raise error


def top_classes(
    trained: Trained,
    paths: Paths,
    top: int | None = None,
    batch_size: int | None = None,
    *,
    on_error: OnError = _stop,
) -> Iterator[Prediction]:
    """A prediction for each of the files, and each image under the folders, one batch in memory at a time.

    It has the `top` likeliest classes: by default five, and with several labels any others that are likely.
    `on_error` is given the error of each file that fails. If it does not raise it, that file is left out.
    """
    if top is not None:
        check_count("top", top)
    task = trained.task
    if task.kind == "segmentation":
        raise JaxcnnError("this model gives masks. Name a folder for them with --out, or call trained.masks.")
    waiting: collections.deque[str] = collections.deque()

    def examples() -> Iterator[np.ndarray]:
        for file, example in _readable(trained.preprocessing.prepare, files_in(paths), _READ_AHEAD, on_error):
            waiting.append(str(file))
            yield example

    for row in itertools.chain.from_iterable(
        map(_rows, trained.batches(examples(), batch_size, probabilities=True))
    ):
        file = waiting.popleft()
        if not np.isfinite(row).all():
            on_error(JaxcnnError(f"the output for {file} is not finite. The training may have diverged."))
        elif trained.classes is None:
            yield Prediction(file, outputs=tuple(np.atleast_1d(row).tolist()), targets=task.names)
        else:
            best = np.argsort(-row, kind="stable")[: top or max(_TOP, (row >= 0.5).sum())].tolist()
            yield Prediction(file, tuple((i, trained.classes[i], float(row[i])) for i in best))


def write_masks(
    trained: Trained,
    paths: Paths,
    folder: str | os.PathLike[str],
    *,
    on_error: OnError = _stop,
    **options: Any,
) -> list[Prediction]:
    """Write the mask of each file, and of each image under the folders, laid out as they are. See `masks`.

    A mask is a PNG, or a `.npy` file if it is not 2-D, with the values that the training masks had. No file
    is replaced. `on_error` is as in `top_classes`, and `options` go to `trained.masks`.
    """
    trained.masks([], **options)  # a mistake in these is no file's fault
    out, suffix = local_path(folder), masks.suffix_for(trained.task, len(trained.preprocessing.shape) - 1)
    sources: dict[Path, Path] = {}
    for root in map(local_path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        for file in files_in(root):
            target = out / file.relative_to(root if root.is_dir() else root.parent).with_suffix(suffix)
            if sources.setdefault(target, file) != file:
                raise JaxcnnError(
                    f"{sources[target]} and {file} would both have the mask {target}. Rename one."
                )
            if os.path.lexists(target):
                raise JaxcnnError(f"{target} is there already. Choose another folder for the masks.")
    written = []
    for target, file in sources.items():
        try:
            (mask,) = trained.masks(file, **options)
        except JaxcnnError as error:
            on_error(error if file.name in str(error) else JaxcnnError(f"{file}: {error}"))
        else:
            replace_file(target, masks.encoded(mask, trained.task))
            written.append(Prediction(str(file), mask=str(target)))
    return written


def write_predictions(predictions: Iterable[Prediction], stream: TextIO, format: str = "text") -> None:
    """Write each prediction as it comes, as "text", "json" or "csv"."""
    writers = {"text": _write_text, "json": _write_json, "csv": _write_csv}
    if format.lower() not in writers:
        raise unknown("format", format, writers)
    writers[format.lower()](iter(predictions), stream)


def _rows(batch: Any) -> np.ndarray:
    if not isinstance(batch, np.ndarray) or batch.ndim > 2:
        shapes = jax.tree.map(lambda part: part.shape[1:], batch)
        raise JaxcnnError(
            f"this model gives outputs of shape {shapes} for each image, not one row of them. "
            "Call trained.predict from Python."
        )
    return batch


def _readable(
    read: Callable[[Path], Any], files: list[Path], ahead: int, on_error: OnError
) -> Iterator[tuple[Path, Any]]:
    def attempt(file: Path) -> Any:
        try:
            return read(file)
        except JaxcnnError as error:
            return error

    results = itertools.chain.from_iterable(in_chunks(attempt, iter(files), ahead))
    for file, result in zip(files, results, strict=True):
        if isinstance(result, JaxcnnError):
            on_error(result)
        else:
            yield file, result


def _write_text(predictions: Iterator[Prediction], stream: TextIO) -> None:
    for prediction in predictions:
        print(printable(prediction.file), file=stream)
        for _, name, probability in prediction.top:
            print(f"{probability:8.1%}  {printable(name)}", file=stream)
        names = [f"{printable(name)} " for name in prediction.targets] or itertools.repeat("")
        if values := [f"{name}{value:.6g}" for name, value in zip(names, prediction.outputs, strict=False)]:
            print("", *values, sep="  ", file=stream)
        if prediction.mask:
            print("", printable(prediction.mask), sep="  ", file=stream)


def _write_json(predictions: Iterator[Prediction], stream: TextIO) -> None:
    separator = "[\n"
    try:
        for prediction in predictions:
            top = [{"label": label, "class": name, "probability": p} for label, name, p in prediction.top]
            fields = vars(prediction) | {"top": top}
            stream.write(separator + json.dumps({name: value for name, value in fields.items() if value}))
            separator = ",\n"
    finally:  # so that what was written before an error or Ctrl-C can be read
        stream.write("[]\n" if separator == "[\n" else "\n]\n")


def _write_csv(predictions: Iterator[Prediction], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for index, prediction in enumerate(predictions):
        if index == 0:
            outputs = prediction.targets or [f"output{i}" for i in range(len(prediction.outputs))]
            others = ["mask"] if prediction.mask else ["rank", "label", "class", "probability"]
            writer.writerow(["file", *map(_cell, outputs or others)])
        for rank, (label, name, probability) in enumerate(prediction.top, 1):
            writer.writerow([_cell(prediction.file), rank, label, _cell(name), f"{probability:.6g}"])
        if not prediction.top:
            writer.writerow([_cell(prediction.file), *(prediction.outputs or [_cell(prediction.mask or "")])])


def _cell(text: str) -> str:
    return csv_cell(printable(text))  # CSV may go to a terminal
