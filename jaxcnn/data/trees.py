"""Pytrees of inputs and of targets: dicts and tuples, which JSON can describe. A list holds examples."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn.errors import JaxcnnError
from jaxcnn.text import path_text

_LONGEST_TUPLE = 8  # a longer one holds examples, as `zip(*pairs)` gives


def is_tree(value: Any) -> bool:
    """Whether this holds several inputs or targets, and not the examples of one."""
    if isinstance(value, tuple) and 0 < len(value) <= _LONGEST_TUPLE:
        return all(getattr(part, "ndim", 0) or is_tree(part) for part in value)
    return isinstance(value, Mapping)


def plain(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The tree as plain dicts and tuples, with each of its leaves converted."""
    if not is_tree(value):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(plain(part, convert) for part in value)
    if not value or not all(isinstance(name, str) for name in value):
        raise JaxcnnError(f"a dict of inputs or targets needs strings as its keys, got {list(value)}.")
    return {name: plain(part, convert) for name, part in value.items()}


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by their paths, such as "age" or "0". A lone leaf has the name ""."""
    return {path_text(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def matching(tree: Any, other: Any, what: str) -> list[Any]:
    """The parts of `other` that stand where `tree` has its leaves."""
    structure: Any = jax.tree.structure(tree)
    try:
        return structure.flatten_up_to(other)
    except ValueError:
        wanted = jax.tree.map(lambda _: "...", tree)
        got = list(other) if isinstance(other, Mapping) else f"a {type(other).__name__}"
        raise JaxcnnError(f"the {what} must have the form {wanted}, got {got}.") from None


def rebuilt(tree: Any, leaves: Any) -> Any:
    """A tree of the same form with other leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves))


def take(arrays: Any, rows: Any) -> Any:
    """The same rows of each array in a tree."""
    return jax.tree.map(lambda array: array[rows], arrays)


def count(batch: Any) -> int:
    """The number of examples in an array, or in a tree of them."""
    return len(jax.tree.leaves(batch)[0])


def padded(arrays: Any, length: int) -> Any:
    """Each array with rows of zeros up to this length."""

    def pad(array: np.ndarray) -> np.ndarray:
        result = np.zeros((length, *array.shape[1:]), array.dtype)  # whose pages cost nothing until written
        result[: len(array)] = array
        return result

    return arrays if count(arrays) == length else jax.tree.map(pad, arrays)


def to_json(tree: Any) -> dict[str, Any]:
    """A tree of objects that have `to_dict`, as JSON values."""
    if isinstance(tree, dict):
        return {"dict": {name: to_json(part) for name, part in tree.items()}}
    return {"tuple": [to_json(part) for part in tree]} if isinstance(tree, tuple) else tree.to_dict()


def from_json(settings: Mapping[str, Any], leaf: Callable[[Any], Any]) -> Any:
    """The inverse of `to_json`."""
    if "dict" in settings:
        return {name: from_json(part, leaf) for name, part in settings["dict"].items()}
    if "tuple" in settings:
        return tuple(from_json(part, leaf) for part in settings["tuple"])
    return leaf(settings)
