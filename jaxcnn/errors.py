"""The errors that a user's mistake raises."""

import difflib
from collections.abc import Iterable


class JaxcnnError(ValueError):
    """Bad input. The message names the cause and the remedy, and the layer's path if a layer raised it."""

    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        message = super().__str__()
        return f"layer {'/'.join(self.path)}: {message}" if self.path else message


class ShapeError(JaxcnnError):
    """An array does not fit an operator or a layer."""


def unknown(what: str, name: object, known: Iterable[str], listing: str = "") -> JaxcnnError:
    """The error for a name that is not among the known ones, with the nearest that is.

    Where they are too many to list, `listing` says how to see them.
    """
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return JaxcnnError(f"unknown {what} {name!r}.{hint} {listing or f'Choose from: {", ".join(known)}'}.")
