"""Choosing parameters by path."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.nn.layer import Tree

Patterns = str | Iterable[str]


def named(tree: Any) -> dict[str, Any]:
    """The leaves of a tree under their paths, such as `stage2/block0/conv1/kernel`."""
    return {_text(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_paths(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    """The tree with each leaf replaced by `function(path, leaf)`."""
    return jax.tree.map_with_path(lambda path, leaf: function(_text(path), leaf), tree)


def as_tuple(patterns: Patterns) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(path: str, patterns: Patterns) -> bool:
    """Whether a shell-style pattern names this path or a layer above it. "backbone" is all but `head`.

    >>> matches("stage1/block0/conv1/kernel", "stage[12]"), matches("stage10/conv/kernel", "stage1")
    (True, False)
    """
    above = _ancestry(path)
    return any(
        fnmatch.filter(above, pattern.strip("/")) or (pattern == "backbone" and above[0] != "head")
        for pattern in as_tuple(patterns)
    )


def check_patterns(patterns: Patterns, params: Tree) -> None:
    """Refuse a pattern that names no parameter: a misspelt one would silently do nothing."""
    paths = list(named(params))
    for pattern in as_tuple(patterns):
        if pattern == "backbone" and "head" not in params:
            raise JaxcnnError(
                'the backbone is all but the layer named "head", and this model has none that trains. '
                "Name its last layer, as in nn.Sequential(..., head=nn.Dense(10))."
            )
        # A frozen backbone is hidden from the optimiser, whose rate for it then has nothing to do.
        if pattern != "backbone" and not any(matches(path, pattern) for path in paths):
            depth = pattern.count("/") + 1
            layers = dict.fromkeys("/".join(path.split("/")[:depth]) for path in paths)
            raise unknown("parameter path", pattern, layers)


def without(patterns: Patterns, tree: Tree, path: str = "") -> Tree:
    """The tree less what the patterns name."""
    result = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            if kept := without(patterns, value, f"{path}{name}/"):
                result[name] = kept
        elif not matches(f"{path}{name}", patterns):
            result[name] = value
    return result


def overlaid(tree: Tree, part: Tree) -> Tree:
    """The tree with the leaves of `part` in place of its own."""
    return tree | {
        name: overlaid(tree[name], value) if isinstance(value, dict) else value
        for name, value in part.items()
    }


def _text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _ancestry(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[: depth + 1]) for depth in range(len(names))]
