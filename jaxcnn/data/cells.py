"""The text in a table's cells as numbers, class names, tags or ticks. A missing label comes out as None."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jaxcnn.errors import JaxcnnError
from jaxcnn.text import folded, some

_MISSING = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "?", "n/a", "#n/a", "nan", "null", "<na>"}
_MISSING_NUMBERS = {"na", "n.a.", "none", "missing", "--", ".", "#value!", "#div/0!", "#ref!"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_YES, _NO = {"true", "yes", "y", "t", "x", "\N{CHECK MARK}"}, {"false", "no", "n", "f"}


def tidied(text: str) -> str:
    """The text with one form of each accent and of each gap."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def number(text: str) -> float | None:
    """The value of a number with a decimal point or comma."""
    plain = folded(text).replace("\N{MINUS SIGN}", "-")
    return float(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else None


def missing_among(texts: Collection[str]) -> set[str]:
    """The texts that stand for no label. That depends on the rest: `-` is a label beside `+`."""
    texts = set(texts)
    missing = {text for text in texts if folded(text) in _MISSING} - ({"-"} if "+" in texts else set())
    doubtful = {text for text in texts if folded(text) in _MISSING_NUMBERS}
    rest = texts - missing - doubtful
    if all(number(text) is not None for text in rest):
        return missing | doubtful
    has_codes = any(re.fullmatch("[A-Z]{2,3}", text) for text in rest - {"YES", "NO"})  # such as EU
    return missing if has_codes else missing | (doubtful & {"NA"})


def values(texts: Sequence[str]) -> list[float | None]:
    """A column of values to regress on."""
    found = {text: number(text) for text in sorted(set(texts) - missing_among(texts))}
    if words := [text for text, value in found.items() if value is None]:
        raise JaxcnnError(f"{some(words)} is no plain number. Write values to regress on like -1250.5.")
    commas = [text for text in found if "," in text]
    grouped = all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", text) for text in commas)
    if commas and (grouped or any("." in text for text in found)):
        raise JaxcnnError(f"the comma in {some(commas)} may mark decimals or thousands. Write it without.")
    return [found.get(text) for text in texts]


def spellings(texts: Iterable[str]) -> dict[str, str]:
    """The commonest spelling of each name. "Cat" is "cat" and "3.0" is "3", but "A" and "a" are two."""
    counts = Counter(texts)
    whole = {
        text: re.sub(r"^(\D?\d+)[.,]0+$", r"\1", text) if number(text) is not None else text
        for text in counts
    }

    def identity(text: str) -> str:
        is_word = number(text) is None and (len(text) > 2 or folded(text) in ("no", "ok"))
        return folded(text) if is_word else unicodedata.normalize("NFKC", whole[text])

    chosen: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        chosen.setdefault(identity(text), whole[text])
    return {text: chosen[identity(text)] for text in counts}


def classes(texts: Sequence[str]) -> list[str | None]:
    """A column of class names."""
    missing = missing_among(texts)
    spelling = spellings(text for text in texts if text not in missing)
    return [spelling.get(text) for text in texts]


def split_tags(text: str, separator: str | None) -> list[str]:
    """The tags in a cell, which may be written as a list in Python or JSON."""
    inner = text[1:-1] if is_list(text) else text
    parts = [inner] if separator is None else inner.split(separator)
    return [tag for part in parts if (tag := part.strip().strip("'\""))]


def is_list(text: str) -> bool:
    """Whether a cell is in brackets."""
    return text[:1] + text[-1:] in ("[]", "{}")


def separator_of(texts: Collection[str], marks: str = "|;, ") -> str | None:
    """The first of the marks that parts the tags in these cells. One cell's stray comma does not."""
    texts = set(texts)

    def count_tags(mark: str) -> int:
        return len({tag for text in texts for tag in split_tags(text, mark)})

    def separates(mark: str) -> bool:
        uses = sum(len(split_tags(text, mark)) > 1 for text in texts)
        return uses > 1 or (uses == 1 and (marks[-1] != " " or count_tags(mark) <= count_tags(" ")))

    return next(filter(separates, marks), None)


def tags(texts: Sequence[str], *, has_row_per_label: bool) -> list[frozenset[str] | None]:
    """A column of cells with any number of tags. An empty cell has none."""
    separator = separator_of(texts, "|;") if has_row_per_label else separator_of(texts)
    split = {text: split_tags(text, separator) for text in set(texts) - (missing_among(texts) - {""})}
    spelling = spellings(tag for text in texts for tag in split.get(text, ()))
    return [frozenset(spelling[tag] for tag in split[text]) if text in split else None for text in texts]


def ticks(texts: Collection[str]) -> dict[str, bool | None] | None:
    """Whether each text means yes, if all mean yes or no. Blank means no where nothing else does."""
    missing = missing_among(texts)
    said = {
        text: 1 if folded(text) in _YES else 0 if folded(text) in _NO else number(text)
        for text in set(texts) - missing
    }
    meanings = set(said.values())
    if not (meanings <= {0, 1} or meanings <= {-1, 1}):
        return None
    return (
        dict.fromkeys(missing)
        | {text: value == 1 for text, value in said.items()}
        | ({"": False} if meanings <= {1} else {})
    )
