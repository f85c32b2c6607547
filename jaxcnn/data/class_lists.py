"""The list of classes beside a folder of masks: names alone, or each with its value or its colour."""

import csv
import re
from pathlib import Path
from typing import Any

from jaxcnn.data import cells
from jaxcnn.data.files import visible_entries
from jaxcnn.data.images import reading
from jaxcnn.data.levels import level_of, pack_colours
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import folded, some

_FILE = re.compile(r"(class(es)?|labels?)[-_]?(names?|map|dict|list|colou?rs)?\.(txt|csv|tsv)")
# A table's columns, in the order in which a line without a header has them.
_HEADERS = (
    r"((class|label).?)?names?|class(es)?|labels?|category",
    r"((class|label|pixel).?)?(id|index|value)",
    *("r|red", "g|green", "b|blue", "hex|colou?r"),
)
_GAP = r"[\s,;:|()\[\]\"]"
_NUMBER = r"-?\d+|#[0-9a-fA-F]{6}"
_LINE = re.compile(rf"{_GAP}*((?:(?:{_NUMBER}){_GAP}+)*)(.*?)((?:{_GAP}+(?:{_NUMBER}))*){_GAP}*")

Row = tuple[str, list[str]]  # a name and its numbers


def read_class_list(folder: Path, *, has_colours: bool) -> tuple[list[str] | None, list[int] | None]:
    """The names in a folder's list and their levels, each if it gives them."""
    paths = [Path(entry) for entry in visible_entries(folder) if _FILE.fullmatch(entry.name.lower())]
    if not paths:
        return None, None
    if len(paths) > 1:
        raise JaxcnnError(f"each of {some(map(str, paths))} could name the classes. Keep one.")
    with reading(paths[0], (OSError, ValueError, csv.Error)):
        lines = paths[0].read_text("utf-8-sig").splitlines()
        lines = [
            line for line in lines if re.search(r"\w", line) and not re.match(r"#(?![0-9a-fA-F]{6})", line)
        ]
        rows = _by_header(lines) or _by_position(lines)
        if not any(numbers for _, numbers in rows):
            return [name for name, _ in rows] or None, None
        counts = [len(numbers) for _, numbers in rows]
        return [name for name, _ in rows if name] or None, [
            _level(*row, max(counts), has_colours) for row in rows
        ]


def _by_header(lines: list[str]) -> list[Row]:
    for start, line in enumerate(lines[:5]):  # titles may stand above it
        table = csv.reader(lines[start:], delimiter=max(",;\t|", key=line.count), skipinitialspace=True)
        header = [folded(cell).strip() for cell in next(table)]
        name, *others = (
            [i for i, cell in enumerate(header) if re.fullmatch(known, cell)][:1] for known in _HEADERS
        )
        has_colours = len(header) > 1 and (all(others[1:4]) or others[4])  # a class may be called "colour"
        if has_colours or (name and (any(others) or (start == 0 and len(header) == 1))):
            rows = ([*map(cells.tidied, row), *[""] * len(header)] for row in table)
            columns = [column for found in others for column in found]
            found = ((row[name[0]] if name else "", [row[column] for column in columns]) for row in rows)
            titles = header[name[0]] if name else "", [header[column] for column in columns]
            return [
                (text, numbers)
                for text, numbers in found
                if (text or not name)
                and (any(numbers) or not columns)
                and (folded(text), list(map(folded, numbers))) != titles
            ]
    return []


def _by_position(lines: list[str]) -> list[Row]:
    lines = list(map(cells.tidied, lines if len(lines) != 1 else re.split("[,;]", lines[0])))
    colours = [re.findall(_NUMBER, line) for line in lines if not re.sub(f"{_NUMBER}|{_GAP}", "", line)]
    if 2 * len(colours) > len(lines) and all(len(numbers) > 2 for numbers in colours):
        return [("", numbers) for numbers in colours]
    parts = [match.groups() for line in lines if (match := _LINE.fullmatch(line))]
    rows = [
        (name, numbers)
        for before, name, after in parts
        if (numbers := re.findall(_NUMBER, f"{before} {after}"))
    ]
    names = {name for name, _ in rows}
    # Lines without a number, among lines with one, are titles. "zone 1" and "zone 2" are names.
    if 2 * len(rows) > len(lines) and len(names) == len(rows) and all(names):
        return rows
    return [(line.strip(',;" '), []) for line in lines]


def _level(name: str, numbers: list[str], count: int, has_colours: bool) -> int:
    """A class's level from a value, a colour, or a value and then a colour."""
    values = [cells.number(text) for text in numbers]
    levels: list[Any] = [
        int(v) if v is not None and v % 1 == 0 else level_of(t) for t, v in zip(numbers, values, strict=True)
    ]
    if None not in levels and len(levels) > 2 and 0 <= min(levels[-3:]) <= max(levels[-3:]) <= 255:
        levels[-3:] = [int(pack_colours(levels[-3:]))]
    if None in levels or len(levels) > 2 or len(numbers) != count:
        raise ValueError(
            f"{name!r} has {some(numbers)}. Give each class its value, or its red, green and blue"
        )
    return levels[-1 if has_colours else 0]
