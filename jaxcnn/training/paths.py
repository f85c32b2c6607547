"""Choosing parameters by path, in any pytree."""

import fnmatch
import glob
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxcnn.data.trees import named_leaves
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.text import path_text

Patterns = str | Iterable[str]


def map_paths(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """The tree with each leaf replaced by `function(path, leaf)`."""
    return jax.tree.map_with_path(lambda path, leaf: function(path_text(path), leaf), tree)


def as_tuple(patterns: Patterns) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(path: str, patterns: Patterns) -> bool:
    """Whether a shell-style pattern names this path or a layer above it.

    >>> matches("stage1/block0/conv1/kernel", "stage[12]"), matches("stage10/conv/kernel", "stage1")
    (True, False)
    """
    names = path.split("/")
    above = ["/".join(names[: depth + 1]) for depth in range(len(names))]
    return any(fnmatch.filter(above, pattern.strip("/")) for pattern in as_tuple(patterns))


def spelt_out(patterns: Patterns, params: Any) -> tuple[str, ...]:
    """The patterns, with "backbone" replaced by the layers that it stands for.

    >>> spelt_out("backbone", {"stem": 0, "stage1": 0, "head": 0})
    ('stem', 'stage1')
    >>> spelt_out("backbone", {"backbone": 0, "decoder": 0, "head": 0})
    ('backbone',)
    """
    if "backbone" not in (patterns := as_tuple(patterns)):
        return patterns
    layers = _top_layers(params)
    added = ("head", "decoder") if "backbone" in layers else ("head",)
    backbone = [glob.escape(name) for name in layers if name not in added]
    return (*backbone, *(pattern for pattern in patterns if pattern != "backbone"))


def check_patterns(patterns: Patterns, params: Any) -> None:
    """Refuse a pattern that names no parameter: a misspelt one would silently do nothing."""
    paths = list(named_leaves(params))
    for pattern in as_tuple(patterns):
        if pattern == "backbone" and "head" not in _top_layers(params):
            raise JaxcnnError(
                'the backbone is all but the layer named "head", and this model has none that trains. '
                "Name its last layer, as in nn.Sequential(..., head=nn.Dense(10))."
            )
        # A frozen backbone is hidden from the optimiser, whose rate for it then has nothing to do.
        if pattern != "backbone" and not any(matches(path, pattern) for path in paths):
            depth = pattern.count("/") + 1
            layers = dict.fromkeys("/".join(path.split("/")[:depth]) for path in paths)
            raise unknown("parameter path", pattern, layers)


def trainable(params: Any, freeze: Patterns) -> Any:
    """The parameters less the frozen ones, and less any integers or keys, which have no gradient."""
    patterns = spelt_out(freeze, params)

    def kept(path: str, leaf: Any) -> Any:
        is_number = jax.dtypes.issubdtype(leaf.dtype, jax.numpy.inexact)
        return leaf if is_number and not matches(path, patterns) else None

    return _pruned(map_paths(kept, params))


def overlaid(tree: Any, part: Any) -> Any:
    """The tree with the leaves of `part` in place of its own."""
    leaves = dict(jax.tree.leaves_with_path(part))
    return jax.tree.map_with_path(leaves.get, tree)


def _pruned(tree: Any) -> Any:
    """Dicts lose their emptied entries; other nodes hold None there. `spelt_out` needs to see a backbone."""
    if type(tree) is not dict:
        return tree
    return {name: _pruned(part) for name, part in tree.items() if jax.tree.leaves(part) or name == "backbone"}


def _top_layers(params: Any) -> list[str]:
    paths = map(str, params) if isinstance(params, Mapping) else named_leaves(params)
    return list(dict.fromkeys(path.partition("/")[0] for path in paths))
