"""Predictions for image files, as they come, and as text, JSON or CSV."""

import collections
import csv
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.batching import Paths, files_in, in_chunks
from jaxcnn.models.trained import Trained
from jaxcnn.text import csv_cell, printable

OnError = Callable[[JaxcnnError], object]
_READ_AHEAD = 16  # files


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A file's likeliest classes, best first, as `(label, name, probability)`.

    For a model without classes, `top` is empty and `outputs` holds what it computed.
    """

    file: str
    top: tuple[tuple[int, str, float], ...] = ()
    outputs: tuple[float, ...] = ()


def _stop(error: JaxcnnError) -> NoReturn:
    raise error


def top_classes(
    trained: Trained, paths: Paths, top: int = 5, batch_size: int | None = None, *, on_error: OnError = _stop
) -> Iterator[Prediction]:
    """A prediction for each of the files, and each image under the folders, one batch in memory at a time.

    `on_error` is given the error of each file that fails. If it does not raise it, that file is left out.
    """
    check_count("top", top)
    waiting: collections.deque[str] = collections.deque()

    def examples() -> Iterator[np.ndarray]:
        for file, example in _readable(trained.preprocessing.prepare, files_in(paths), _READ_AHEAD, on_error):
            waiting.append(str(file))
            yield example

    for row in itertools.chain.from_iterable(trained.batches(examples(), batch_size, probabilities=True)):
        file = waiting.popleft()
        if row.ndim > 1:
            raise JaxcnnError(
                f"this model gives an array of shape {row.shape} for each image, not one row of classes. "
                "Call trained.predict from Python."
            )
        if not np.isfinite(row).all():
            on_error(JaxcnnError(f"the output for {file} is not finite. The training may have diverged."))
        elif trained.classes is None:
            yield Prediction(file, outputs=tuple(np.atleast_1d(row).tolist()))
        else:
            best = np.argsort(-row, kind="stable")[:top].tolist()
            yield Prediction(file, tuple((i, trained.classes[i], float(row[i])) for i in best))


def write_predictions(predictions: Iterable[Prediction], stream: TextIO, format: str = "text") -> None:
    """Write each prediction as it comes, as "text", "json" or "csv"."""
    writers = {"text": _write_text, "json": _write_json, "csv": _write_csv}
    if format.lower() not in writers:
        raise unknown("format", format, writers)
    writers[format.lower()](iter(predictions), stream)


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
        if prediction.outputs:
            print("", *(f"{value:.6g}" for value in prediction.outputs), sep="  ", file=stream)


def _write_json(predictions: Iterator[Prediction], stream: TextIO) -> None:
    separator = "[\n"
    try:
        for prediction in predictions:
            top = [{"label": label, "class": name, "probability": p} for label, name, p in prediction.top]
            result = {"top": top} if top else {"outputs": prediction.outputs}
            stream.write(separator + json.dumps({"file": prediction.file, **result}))
            separator = ",\n"
    finally:  # so that what was written before an error or Ctrl-C can be read
        stream.write("[]\n" if separator == "[\n" else "\n]\n")


def _write_csv(predictions: Iterator[Prediction], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for index, prediction in enumerate(predictions):
        if index == 0:
            outputs = [f"output{i}" for i in range(len(prediction.outputs))]
            writer.writerow(["file", *(outputs or ["rank", "label", "class", "probability"])])
        for rank, (label, name, probability) in enumerate(prediction.top, 1):
            writer.writerow([_cell(prediction.file), rank, label, _cell(name), f"{probability:.6g}"])
        if prediction.outputs:
            writer.writerow([_cell(prediction.file), *prediction.outputs])


def _cell(text: str) -> str:
    return csv_cell(printable(text))  # CSV may go to a terminal
