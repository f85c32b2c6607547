"""CSV files of labels, as people save them. Rows are joined to images by file name, never by order."""

import csv
import dataclasses
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcnn.data import files as filenames
from jaxcnn.data.formats import split_in
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.text import folded, some

SUFFIXES = (".csv", ".tsv")
_LABEL_HEADERS = {"label", "labels", "class", "classes", "category", "target", "y"}
_SPLIT_HEADERS = {"split", "subset", "set", "partition"}
_NOTE_HEADERS = {"", "note", "notes", "comment", "comments", "remarks"}
_MISSING = {"", "-", "?", "n/a", "#n/a", "nan", "null"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SAMPLED_CHARACTERS = 100_000  # below csv's field limit, which a wrong separator's quotes could exceed

Row = tuple[int, list[str]]  # its line number and its cells


class FileIndex:
    """Finds an image from a name with or without its folders and extension, in any letter case."""

    def __init__(self, root: Path, files: Sequence[str], splits: Mapping[Path, str]) -> None:
        self.splits = {f"{folder}{os.sep}": split for folder, split in splits.items()}
        self.whole: dict[str, list[str]] = {}
        self.tails: dict[str, list[str]] = {}
        for file in files:
            relative = folded(file[len(str(root)) :]).strip("/")
            for name in (relative, os.path.splitext(relative)[0]):
                self.whole.setdefault(name, []).append(file)
                for tail in _tails(name):
                    self.tails.setdefault(tail, []).append(file)

    def split_of(self, file: str) -> str | None:
        """The split whose folder a file lies in."""
        return next((split for folder, split in self.splits.items() if file.startswith(folder)), None)

    def find(self, name: str) -> list[str]:
        """The files whose path ends in `name`, or else the one whose path `name` ends in."""
        name = folded(name)
        longer = (self.whole[tail] for tail in _tails(name) if tail in self.whole)
        return self.whole.get(name) or self.tails.get(name.removeprefix("./")) or next(longer, [])


def _tails(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table in which one column names images. Without a header, columns are called "1", "2" and so on."""

    path: Path
    split: str | None
    header: list[str]
    rows: list[Row]
    file_column: int
    index: FileIndex

    def repeats_folders(self) -> bool:
        """Whether each row holds the name of its image's folder, so that the table adds nothing."""
        for _, cells in self.rows:
            folders = {folded(Path(file).parent.name) for file in self.index.find(cells[self.file_column])}
            if folders.isdisjoint(map(folded, cells)):
                return False
        return _SPLIT_HEADERS.isdisjoint(self.header)

    def entries(self, column: str | None) -> Iterator[tuple[str, str, str | None, str | None, str]]:
        """For each row: where it is, the name in it, that image or None, its label or None, and its split."""
        label_column = self._label_column(column)
        split_column = next((i for i, name in enumerate(self.header) if name in _SPLIT_HEADERS), None)
        for line, cells in self.rows:
            where, name, label = (
                f"{self.path.name}, line {line}",
                cells[self.file_column],
                cells[label_column],
            )
            if any(cells[len(self.header) :]):
                raise JaxcnnError(f"{where} has more cells than the header. Quote a value that has a comma.")
            split = "" if split_column is None else cells[split_column]
            yield (
                where,
                name,
                self._file(where, name, split),
                None if folded(label) in _MISSING else label,
                split,
            )

    def _file(self, where: str, name: str, split: str) -> str | None:
        files = self.index.find(name)
        if wanted := split_in(split) or self.split:
            # Splits often reuse names. A test image must not stand in for a missing one of another split.
            others = [file for file in files if self.index.split_of(file) != "test"]
            files = [file for file in files if self.index.split_of(file) == wanted] or others
        if len(files) > 1:
            files = [file for file in files if file.endswith(os.sep + name)] or files
        if len(files) > 1:
            raise JaxcnnError(f"{where}: {name!r} could be {some(files)}. Give its folder and extension.")
        return files[0] if files else None

    def _label_column(self, wanted: str | None) -> int:
        if wanted is not None:
            if folded(wanted) not in self.header:
                raise unknown(f"column of {self.path.name}", wanted, self.header)
            return self.header.index(folded(wanted))
        others = [
            column
            for column, name in enumerate(self.header)
            if column != self.file_column and name not in _SPLIT_HEADERS | _NOTE_HEADERS
        ]
        chosen = [column for column in others if self.header[column] in _LABEL_HEADERS] or others
        if len(chosen) != 1:
            raise JaxcnnError(
                f"which column of {str(self.path)!r} holds the labels? Name it 'label', or set label_column "
                f"to one of {some(filter(None, self.header))}."
            )
        return chosen[0]


def read_table(path: Path, index: FileIndex) -> Table | None:
    """The table in a file, or None if no row has both an image's name and something else."""
    try:
        text = path.read_text("utf-8-sig")
        # The separator and the column of names are those under which the most images turn up.
        votes = {mark: _votes(_rows(text[:_SAMPLED_CHARACTERS], mark), index) for mark in ",;\t| "}
        mark = max(votes, key=lambda mark: max(votes[mark].values(), default=0))
        rows = list(_rows(text, mark))
    except (OSError, UnicodeError, csv.Error) as error:
        raise JaxcnnError(f"cannot read {str(path)!r} ({error}). Save it as CSV in UTF-8.") from None
    if not votes[mark]:
        return None
    width = max(len(cells) for _, cells in rows)
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    best = [column for column, count in votes[mark].items() if count == max(votes[mark].values())]
    column = next((c for c in sorted(best) if rows[0][1][c]), min(best))  # pandas' index has no header
    first = next(i for i, (_, cells) in enumerate(rows) if index.find(cells[column]))
    # Above the first image found there may be titles, the header, and rows whose image is missing.
    words = [i for i in range(first) if not _is_file_name(rows[i][1][column]) and _filled(rows[i][1]) > 1]
    if words:
        header = [folded(cell) for cell in rows[words[-1]][1]]
    else:
        header = [str(number) if cell else "" for number, cell in enumerate(rows[first][1], 1)]
    body = [
        (line, cells)
        for line, cells in rows[words[-1] + 1 if words else 0 :]
        if [folded(cell) for cell in cells] != header  # repeated where files were joined
        and (_filled(cells) > 1 or _has_suffix(cells[column]) or index.find(cells[column]))  # else a note
    ]
    while not header[-1]:
        header.pop()
    split = split_in(path.stem) or index.split_of(str(path))
    return Table(path, split, header, body, column, index)


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield reader.line_num, cells


def _votes(rows: Iterator[Row], index: FileIndex) -> Counter[int]:
    """For each column, how many different images it names. A name with an extension counts double."""
    sample = (cells for _, cells in rows if _filled(cells) > 1)
    votes: Counter[int] = Counter()
    for column, name in {cell for cells in sample for cell in enumerate(cells)}:
        if index.find(name):
            votes[column] += 1 + _has_suffix(name)
    return votes


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(filenames.SUFFIXES)


def _is_file_name(name: str) -> bool:
    return _has_suffix(name) or (" " not in name and any(map(str.isdigit, name)))


def interpret(texts: Sequence[str], regression: bool | None) -> np.ndarray:
    """Labels as values to regress on or as class names: by default, values if any has a fraction."""
    texts = [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]
    counts = Counter(texts)
    plain = {text: folded(text).replace("\N{MINUS SIGN}", "-") for text in counts}
    values = {text: float(plain[text].replace(",", ".")) for text in counts if _NUMBER.fullmatch(plain[text])}
    if regression is None:
        regression = any(value % 1 for value in values.values()) and 2 * len(values) > len(counts)
        if not regression and len(counts) > max(20, len(texts) / 2):
            raise JaxcnnError(
                f"most labels occur once ({some(counts)}). Set regression to true if they are values, "
                "or to false if they are classes."
            )
    if regression:
        if words := [text for text in counts if text not in values]:
            raise JaxcnnError(f"{some(words)} is no plain number. Write values to regress on like -1250.5.")
        commas = [text for text in values if "," in text]
        grouped = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", plain[text]) for text in commas)
        if commas and (grouped or any("." in text for text in values)):
            raise JaxcnnError(
                f"the comma in {some(commas)} may mark decimals or thousands. Write it without."
            )
        return np.array([values[text] for text in texts], np.float32)

    def identity(text: str) -> object:  # "Cat" is "cat" and "3.0" is "3", but "A" and "a" are two letters
        if values.get(text, 0.5) % 1 == 0:
            return values[text]
        return plain[text] if len(text) > 1 else text

    spelling: dict[object, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spelling.setdefault(identity(text), re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", text))
    return np.array([spelling[identity(text)] for text in texts])
