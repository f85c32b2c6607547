"""Predictions for image files, as they come, and as text, JSON or CSV."""

import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.data import list_images
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.storage import local_path
from jaxcnn.models.trained import Trained
from jaxcnn.text import csv_cell, printable

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A file's likeliest classes, best first, as `(label, name, probability)`.

    For a model without classes, `top` is empty and `outputs` holds what it computed.
    """

    file: str
    top: tuple[tuple[int, str, float], ...] = ()
    outputs: tuple[float, ...] = ()


def top_classes(
    trained: Trained, paths: Paths, top: int = 5, batch_size: int | None = None
) -> Iterator[Prediction]:
    """A prediction for each of the files, and each image under the folders, one batch in memory at a time."""
    check_count("top", top)
    files = _files([paths] if isinstance(paths, str | os.PathLike) else paths)
    rows = itertools.chain.from_iterable(trained.batches(files, batch_size=batch_size, probabilities=True))
    for file, row in zip(map(str, files), rows, strict=True):
        if row.ndim > 1:
            raise JaxcnnError(
                f"this model gives an array of shape {row.shape} for each image, not one row of classes. "
                "Call trained.predict from Python."
            )
        if not np.isfinite(row).all():
            raise JaxcnnError(f"the model's output for {file} is not finite. Its training may have diverged.")
        if trained.classes is None:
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


def _files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    files = []
    for path in map(local_path, paths):
        if not path.exists():
            raise JaxcnnError(f"{path} does not exist. Give image files, or folders of them.")
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise JaxcnnError(f"{path} holds no images. Give image files, or folders of them.")
        files += found
    return files


def _write_text(predictions: Iterator[Prediction], stream: TextIO) -> None:
    for prediction in predictions:
        print(printable(prediction.file), file=stream)
        for _, name, probability in prediction.top:
            print(f"{probability:8.1%}  {printable(name)}", file=stream)
        if prediction.outputs:
            print("", *(f"{value:.6g}" for value in prediction.outputs), sep="  ", file=stream)


def _write_json(predictions: Iterator[Prediction], stream: TextIO) -> None:
    separator = "[\n"
    for prediction in predictions:
        top = [{"label": label, "class": name, "probability": p} for label, name, p in prediction.top]
        result = {"top": top} if top else {"outputs": prediction.outputs}
        stream.write(separator + json.dumps({"file": prediction.file, **result}))
        separator = ",\n"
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
