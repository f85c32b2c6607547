"""Users' text, kept as text in a terminal, in CSV and in HTML."""

import html
import unicodedata
from collections.abc import Iterable, Sequence

import jax

_UNSAFE = "Cc", "Cs", "Zl", "Zp"  # controls, halves of surrogate pairs, and line breaks


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE else c for c in text)


def folded(text: str) -> str:
    """The text as names are compared: in one letter case and one Unicode form, and with forward slashes."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\\", "/")


def some(items: Iterable[object]) -> str:
    """The first few items, for a message."""
    shown = [repr(item) for item in items]
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


def path_text(path: jax.tree_util.KeyPath) -> str:
    """A leaf's place in a pytree, such as `stage2/block0/conv1/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def csv_cell(text: str) -> str:
    """The text in a form that a spreadsheet will not run as a formula."""
    return (
        "'" + text
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )


def text_table(headers: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> str:
    """Aligned columns, the first to the left and the rest to the right, with a note below."""
    cells = [[printable(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]).rstrip()
        for row in cells
    )
    return "\n".join([*lines, printable(note)]).rstrip()


def html_table(headers: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> str:
    """The same table for Jupyter."""

    def line(tag: str, cells: Sequence[str]) -> str:
        styles = [' style="text-align: left; white-space: pre"', *[""] * (len(cells) - 1)]
        pairs = zip(styles, map(html.escape, cells), strict=True)
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in pairs) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f"<table><thead>{line('th', headers)}</thead><tbody>{body}</tbody></table><p>{html.escape(note)}</p>"
    )
