"""From the rows of tables to one label and one split for each file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.data import cells, guessing
from jaxcnn.data.source import Example
from jaxcnn.data.tables import Columns, Entry, Table
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import folded, some


class Labelled(NamedTuple):
    """Each file's example, a line for each bad row, and any names of the labels' columns, with their task."""

    examples: dict[str, Example]
    problems: list[str]
    names: Sequence[str] | None = None
    kind: str | None = None


def join(tables: Sequence[Table], wanted: Columns, kind: str | None) -> Labelled:
    """The examples that the tables label. `kind` is the task, if the user has stated it."""
    entries: list[Entry] = []
    headers: list[str] = []
    for table in tables:
        own = table.label_columns(wanted, kind)
        headers = headers or own
        if len(own) != len(headers) or (len(own) > 1 and set(map(folded, own)) != set(map(folded, headers))):
            raise JaxcnnError(
                f"the labels are in {some(headers)} in {tables[0].path.name}, but in {some(own)} in "
                f"{table.path.name}. Give the tables the same columns, or set label_column."
            )
        entries += table.entries(headers if len(own) > 1 else own)
    joined = [entry for entry in entries if entry.file]
    columns = [[cells.tidied(entry.cells[index]) for entry in joined] for index in range(len(headers))]
    kind = kind or guessing.kind_of_cells(columns)
    has_row_per_label = len({(entry.file, entry.cells) for entry in joined}) > len({e.file for e in joined})
    labels = iter(_labels(kind, headers, columns, has_row_per_label))
    examples: dict[str, Example] = {}
    problems = []
    for where, name, file, split, _ in entries:
        if file is None or (label := next(labels)) is None:
            problems.append(f"{where}: {name} has no {'label' if file else 'image'}")
            continue
        first = examples.setdefault(file, Example(file, split, label))
        if first.split == split and kind == "multilabel" and len(headers) == 1:
            examples[file] = first._replace(label=first.label | label)
        elif first[1:] != (split, label):
            several = ', or set task to "multilabel"' * (first.split == split and kind == "classification")
            raise JaxcnnError(
                f"{where}: {name!r} is listed as both {first[1:]} and {split, label}. Keep one{several}."
            )
    if kind == "regression":
        return Labelled(examples, problems, None if headers[0].isdecimal() else headers, kind)
    if kind != "multilabel":
        return Labelled(examples, problems)
    names = (
        headers
        if len(headers) > 1
        else guessing.in_order({tag for e in examples.values() for tag in e.label})
    )
    places = {name: index for index, name in enumerate(names)}
    for file, example in examples.items():
        row = np.zeros(len(names), bool)
        row[[places[tag] for tag in example.label]] = True
        examples[file] = example._replace(label=row)
    return Labelled(examples, problems, names, kind)


def _labels(
    kind: str, headers: list[str], columns: list[list[str]], has_row_per_label: bool
) -> Sequence[Any]:
    """Each row's label: a name, a set of names, a value or a tuple of values. None where it is missing."""
    if len(columns) == 1:
        if kind == "multilabel":
            return cells.tags(columns[0], has_row_per_label=has_row_per_label)
        return cells.values(columns[0]) if kind == "regression" else cells.classes(columns[0])
    if kind == "regression":
        return [None if None in row else row for row in zip(*map(cells.values, columns), strict=True)]
    texts = {text for column in columns for text in column}
    if not (meaning := cells.ticks(texts)):
        raise JaxcnnError(
            f"a column for each label holds 0 and 1, but {some(headers)} hold {some(sorted(texts))}."
        )
    ticked = [
        None
        if None in map(meaning.get, row)
        else [name for name, text in zip(headers, row, strict=True) if meaning[text]]
        for row in zip(*columns, strict=True)
    ]
    if kind == "multilabel":
        return [None if names is None else frozenset(names) for names in ticked]
    if several := next((names for names in ticked if names and len(names) > 1), None):
        raise JaxcnnError(f'a row has the labels {some(several)}. Keep one, or set task to "multilabel".')
    return [names[0] if names else None for names in ticked]
