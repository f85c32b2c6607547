"""CSV files of labels, as people save them. Rows are joined to images by file name, never by order."""

import csv
import dataclasses
import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcnn.data import files as filenames
from jaxcnn.data import guessing
from jaxcnn.data.cells import ticks
from jaxcnn.data.formats import split_in
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.text import folded, some

SUFFIXES = (".csv", ".tsv")
_FILE_HEADER = re.compile(r"file|path|image|img|photo|picture|fname")
_SPLIT_HEADER = re.compile(r"split|subset|set|partition")
_LIKELY_SPLIT_HEADER = re.compile(r".*(split|set|partition|usage|phase|stage).*")
_OTHER_SPLITS = {"", "dev", "eval", "evaluation", "holdout"}
_NOTE_HEADERS = {"", "note", "notes", "comment", "comments", "remarks"}
_SAMPLED_CHARACTERS = 100_000  # below csv's field limit, which a wrong separator's quotes could exceed

Row = tuple[int, list[str]]  # its line number and its cells
Columns = str | Sequence[str] | None


class Entry(NamedTuple):
    """A row: where it is, the name in it, that image if there is one, its split, and its labels' cells."""

    where: str
    name: str
    file: str | None
    split: str
    cells: tuple[str, ...]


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
        stated = zip(self._splits([]), self.rows, strict=True)
        return all(
            split in (None, self.index.split_of(file))
            for split, (_, cells) in stated
            for file in self.index.find(cells[self.file_column])
        )

    def label_columns(self, wanted: Columns, kind: str | None) -> list[str]:
        """The headers of the columns that hold the labels."""
        if wanted:
            return [
                self.header[self._place(name)] for name in ([wanted] if isinstance(wanted, str) else wanted)
            ]
        others = {
            name: self._cells(column)
            for column, name in enumerate(self.header)
            if column != self.file_column and folded(name) not in _NOTE_HEADERS and not self._is_split(column)
        }
        if not others or not (chosen := guessing.label_columns(others, kind)):
            raise JaxcnnError(
                f"which column of {str(self.path)!r} holds the labels? Name it 'label', or set label_column "
                f"to one of {some(filter(None, self.header))}, or to a list of them."
            )
        return chosen

    def entries(self, headers: Sequence[str]) -> Iterator[Entry]:
        """The rows, with their cells under these headers."""
        columns = [self._place(name) for name in headers]
        for (line, cells), stated in zip(self.rows, self._splits(columns), strict=True):
            where, name = f"{self.path.name}, line {line}", cells[self.file_column]
            if any(cells[len(self.header) :]):
                raise JaxcnnError(f"{where} has more cells than the header. Quote a value that has a comma.")
            file = self._file(where, name, stated)
            split = stated or self.split or self.index.split_of(file or "") or "train"
            yield Entry(where, name, file, split, tuple(cells[column] for column in columns))

    def _place(self, header: str) -> int:
        places = [column for column, name in enumerate(self.header) if folded(name) == folded(header)]
        if len(places) > 1:
            raise JaxcnnError(f"{self.path.name} has {len(places)} columns called {header!r}. Rename one.")
        if not places:
            raise unknown(f"column of {self.path.name}", header, self.header)
        return places[0]

    def _cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def _is_split(self, column: int) -> bool:
        """Whether a column tells the splits: by its header, by its values, or as a flag such as `is_test`."""
        name, texts = folded(self.header[column]), set(self._cells(column))
        if column == self.file_column or name in guessing.LABEL_HEADERS:
            return False
        if split_in(name) and ticks(texts):  # a column of ticks called "train" may be the vehicle
            return name != "train" or not guessing.LABEL_HEADERS.isdisjoint(map(folded, self.header))
        if _SPLIT_HEADER.fullmatch(name):
            return True
        if len(texts) > 9 or not any(map(split_in, texts)):
            return False
        all_are = all(split_in(text) or folded(text) in _OTHER_SPLITS for text in texts)
        return (name not in _NOTE_HEADERS and all_are) or bool(_LIKELY_SPLIT_HEADER.fullmatch(name))

    def _splits(self, labels: Sequence[int]) -> list[str | None]:
        """The split that each row states, if any."""
        columns = [
            column for column in range(len(self.header)) if column not in labels and self._is_split(column)
        ]
        if len(columns) > 1:
            names = some(self.header[column] for column in columns)
            raise JaxcnnError(
                f"each of the columns {names} of {self.path.name} could tell the split. Keep one."
            )
        if not columns:
            return [None] * len(self.rows)
        texts = self._cells(columns[0])
        if (flag := split_in(self.header[columns[0]])) and (meaning := ticks(texts)):
            return [flag if meaning[text] else "test" if flag == "train" else None for text in texts]
        named = {text: split_in(text) for text in set(texts)}
        for (line, _), text in zip(self.rows, texts, strict=True):
            if text and not named[text]:
                raise JaxcnnError(
                    f"{self.path.name}, line {line}: the split {text!r} must be train, validation or test."
                )
        return [named[text] for text in texts]

    def _file(self, where: str, name: str, split: str | None) -> str | None:
        files = self.index.find(name)
        if wanted := split or self.split:
            # Splits often reuse names. A test image must not stand in for a missing one of another split.
            others = [file for file in files if self.index.split_of(file) != "test"]
            files = [file for file in files if self.index.split_of(file) == wanted] or others
        if len(files) > 1:
            files = [file for file in files if file.endswith(os.sep + name)] or files
        if len(files) > 1:
            raise JaxcnnError(f"{where}: {name!r} could be {some(files)}. Give its folder and extension.")
        return files[0] if files else None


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
        # A row of units may follow the header. It has "-" or nothing above the names of the files.
        last = words[-1:] if _count_words([rows[words[-1]][1][column]]) else words[:-3:-1]
        header = list(max((rows[i][1] for i in last), key=_count_words))
    else:
        header = [str(number) if cell else "" for number, cell in enumerate(rows[first][1], 1)]
    column = _file_column(path, header, votes[mark], column, [cells for _, cells in rows[first:]])
    body = [
        (line, cells)
        for line, cells in rows[words[-1] + 1 if words else 0 :]
        if list(map(folded, cells)) != list(map(folded, header))  # repeated where files were joined
        and (_filled(cells) > 1 or _has_suffix(cells[column]) or index.find(cells[column]))  # else a note
    ]
    while not header[-1]:
        header.pop()
    split = split_in(path.stem) or index.split_of(str(path))
    return Table(path, split, header, body, column, index)


def _file_column(path: Path, header: list[str], votes: Counter[int], best: int, rows: list[list[str]]) -> int:
    """The column that names the images. If their names are numbers, row numbers match them too."""
    rivals = [
        column
        for column, count in sorted(votes.items())
        if 2 * count > votes[best] and header[column] and folded(header[column]) not in guessing.LABEL_HEADERS
    ]
    rivals = [column for column in rivals if _FILE_HEADER.search(folded(header[column]))] or rivals
    rivals = [column for column in rivals if any(_has_suffix(row[column]) for row in rows)] or rivals
    if len(rivals) == 1:
        return rivals[0]
    close = [column for column in rivals if votes[column] >= 0.9 * votes[best]]
    if _filled(header) > len(close) and any(
        len({Path(row[column]).stem for column in close}) > 1 for row in rows
    ):
        raise JaxcnnError(
            f"each of the columns {some(header[column] for column in close)} of {str(path)!r} could name the "
            "images. Call the right one 'file', and give the others other names."
        )
    return best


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


def _count_words(cells: Sequence[str]) -> int:
    return sum(cell[:1].isalnum() for cell in cells)


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(filenames.SUFFIXES)


def _is_file_name(name: str) -> bool:
    return _has_suffix(name) or (" " not in name and any(map(str.isdigit, name)))
