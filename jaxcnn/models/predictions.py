"""Predictions for image files as they come: as text, JSON or CSV, as masks, or as features."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import masks
from jaxcnn.models.batching import Paths, files_in, in_chunks
from jaxcnn.models.storage import local_path, replace_file, replacing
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
    dtype: DTypeLike = "float32",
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
    for file, row in _rows_by_file(trained, paths, batch_size, dtype, on_error):
        if trained.classes is None:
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


def write_embeddings(
    trained: Trained,
    paths: Paths,
    file: str | os.PathLike[str],
    batch_size: int | None = None,
    *,
    on_error: OnError = _stop,
    dtype: DTypeLike = "float32",
) -> list[str]:
    """Write what `embed` gives for the files, and the images under the folders, a batch at a time.

    The `.npy` file has a float32 row for each. Their names are returned, and written in the same order as a
    JSON list, to `names_file(file)`. `on_error` is as in `top_classes`.
    """
    path = local_path(file)
    names: list[str] = []
    if path.suffix != ".npy":
        raise JaxcnnError(f"features are written as NumPy's format. Name the file {path.stem}.npy.")
    with replacing(path) as stream:
        for name, row in _rows_by_file(trained.without_head(), paths, batch_size, dtype, on_error):
            if not names:
                stream.write(_npy_header(0, row.size))
            names.append(name)
            stream.write(row.astype("<f4").tobytes())
        if not names:
            raise JaxcnnError(
                f"no file gave features, so {path} was not written. Give images that can be read."
            )
        stream.seek(0)
        stream.write(_npy_header(len(names), row.size))  # NumPy leaves room for the first axis to grow
        stream.flush()
        replace_file(names_file(path), json.dumps(names, indent=0).encode())
    return names


def names_file(features: Path) -> Path:
    """Where `write_embeddings` lists the file that each row comes from."""
    return features.with_suffix(".files.json")


def _npy_header(*shape: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_predictions(predictions: Iterable[Prediction], stream: TextIO, format: str = "text") -> None:
    """Write each prediction as it comes, as "text", "json" or "csv"."""
    writers = {"text": _write_text, "json": _write_json, "csv": _write_csv}
    if format.lower() not in writers:
        raise unknown("format", format, writers)
    writers[format.lower()](iter(predictions), stream)


def _rows_by_file(
    trained: Trained, paths: Paths, batch_size: int | None, dtype: DTypeLike, on_error: OnError
) -> Iterator[tuple[str, np.ndarray]]:
    """What `predict` gives for each file that can be read."""
    waiting: collections.deque[str] = collections.deque()

    def examples() -> Iterator[np.ndarray]:
        for file, example in _readable(trained.preprocessing.prepare, files_in(paths), _READ_AHEAD, on_error):
            waiting.append(str(file))
            yield example

    for batch in trained.batches(examples(), batch_size, probabilities=True, dtype=dtype):
        for row in _rows(batch):
            file = waiting.popleft()
            if np.isfinite(row).all():
                yield file, row
            else:
                on_error(JaxcnnError(f"the output for {file} is not finite. The training may have diverged."))


def _rows(batch: Any) -> np.ndarray:
    if not isinstance(batch, np.ndarray) or batch.ndim > 2:
        shapes = jax.tree.map(lambda part: part.shape[1:], batch)
        raise JaxcnnError(
            f"this model gives outputs of shape {shapes} for each image, not one row of them. "
            "Call trained.predict or trained.embed from Python."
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
