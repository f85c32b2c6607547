"""Which task labels are for, where nobody has said. All guessing of that is here."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxcnn.data import cells
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import folded, some

LABEL_HEADERS = {"label", "labels", "class", "classes", "category", "target", "tags"}
_COUNTER = re.compile(r"id|idx|index|no|row|fold|unnamed: \d+")


def kind_of_array(y: np.ndarray, sides: Sequence[tuple[int, ...]], *, has_classes: bool) -> str:
    """The task of labels in an array. `sides` are the spatial shapes that make them per pixel."""
    shape = y.shape[1:]
    if y.dtype.kind != "f" or has_classes:
        if shape in ((), (1,)) or y.dtype.kind == "U":
            return "classification"
        if shape in sides or (shape[-1] == 1 and shape[:-1] in sides):
            return "segmentation"
    if len(shape) == 1 and shape[0] > 1 and shape not in sides and ((y == 0) | (y == 1)).all():
        return "classification" if are_one_hot(y) else "multilabel"
    return "classification" if has_classes else "regression"


def are_one_hot(y: np.ndarray) -> bool:
    """Whether each row along the last axis holds a one among zeros."""
    return y.dtype.kind != "U" and bool(((y != 0).sum(-1) == 1).all() and (y.sum(-1) == 1).all())


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """Class names sorted, as numbers if all are."""
    return tuple(sorted(sorted(names), key=int) if all(map(str.isdecimal, names)) else sorted(names))


def label_columns(columns: Mapping[str, Sequence[str]], kind: str | None) -> list[str]:
    """Which of a table's other columns hold the labels, from their headers and cells. Empty if in doubt."""
    named = [name for name in columns if folded(name) in LABEL_HEADERS]
    rest = [name for name in columns if not _COUNTER.fullmatch(folded(name))] or list(columns)
    if named or len(rest) == 1:
        return [] if len(named) > 1 else named or rest
    texts = [_without_slips(columns[name]) for name in rest]
    if kind != "regression" and cells.ticks({text for column in texts for text in column}):
        return rest
    if kind not in (None, "regression") or not all(
        re.search(r"\d", text) for column in texts for text in column
    ):
        return []
    are_measured = all(any(re.search(r"[.,]\d*[1-9]", text) for text in column) for column in texts)
    return rest if kind or are_measured or set(map(folded, rest)) <= set("xyz") else []


def _without_slips(column: Sequence[str]) -> list[str]:
    """The cells that are filled, without a few words among numbers, which a later error is to name."""
    missing = cells.missing_among(column)
    filled = [text for text in column if text not in missing]
    numbers = [text for text in filled if cells.number(text) is not None]
    return numbers if 2 * len(numbers) > len(filled) else filled


def kind_of_cells(columns: Sequence[Sequence[str]]) -> str:
    """The task of labels in one or more columns of a table."""
    if len(columns) > 1:
        if not (meaning := cells.ticks({text for column in columns for text in column})):
            return "regression"
        counts = {
            sum(bool(meaning[text]) for text in row)
            for row in zip(*columns, strict=True)
            if None not in map(meaning.get, row)
        }
        return "classification" if counts == {1} else "multilabel"
    missing = cells.missing_among(columns[0])
    texts = [text for text in columns[0] if text not in missing]
    names = sorted(set(cells.spellings(texts).values()))
    numbers = {name: value for name in names if (value := cells.number(name)) is not None}
    has_fractions = any(value % 1 for value in numbers.values()) and 2 * len(numbers) > len(names)
    if not has_fractions and (_are_tags(names, cells.separator_of(names) or " ") or _are_tags(names, " ")):
        return "multilabel"
    if not has_fractions or 2 * len(names) <= len(texts):
        _check_distinct(names, numbers)
    if not has_fractions and len(names) > max(20, len(texts) / 2):
        raise JaxcnnError(
            f'most labels occur once ({some(names)}). Set task to "regression" if they are values, '
            'to "multilabel" if they are lists of tags, or to "classification" if they are classes.'
        )
    return "regression" if has_fractions else "classification"


def _check_distinct(names: Sequence[str], numbers: Mapping[str, float]) -> None:
    """Refuse labels that may be two spellings of one, such as 01 and 1, or CO and Co."""
    seen: dict[object, str] = {}
    for name in names:
        key = numbers.get(name, folded(name) if len(name) > 1 else name)
        if (other := seen.setdefault(key, name)) != name:
            values = ', or to "regression" if they are values' if name in numbers else ""
            raise JaxcnnError(
                f"are the labels {other!r} and {name!r} one or two? Spell them alike if they are one. "
                f'Set task to "classification" if they are two classes{values}.'
            )


def _are_tags(names: Sequence[str], mark: str) -> bool:
    """Whether cells list several labels, as `scab rust` does beside `scab` and `rust`."""
    if names and all(map(cells.is_list, names)):
        return True
    parts = {name: set(cells.split_tags(folded(name), mark)) for name in names}
    uses = Counter(part for own in parts.values() for part in own)
    alone = {part for own in parts.values() if len(own) == 1 for part in own}
    several = {name: own for name, own in parts.items() if len(own) > 1}
    recurring = [name for name, own in several.items() if min(uses[part] for part in own) > 1]
    of_labels = [name for name, own in several.items() if own <= alone]
    if 2 * len(of_labels if mark == " " else recurring) > len(several):
        return True
    if of_labels or (several and (2 * len(recurring) >= len(several) or mark in "|;")):
        raise JaxcnnError(
            f"is {(of_labels or recurring or list(several))[0]!r} one label or several? "
            'Set task to "classification" if it is one, or to "multilabel" if it is several.'
        )
    return False
