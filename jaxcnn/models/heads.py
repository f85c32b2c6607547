"""Fresh layers on trained ones."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax import Array

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.layer import Example, Tree
from jaxcnn.nn.linear import Weighted


def is_per_pixel(model: nn.Layer, weights: tuple[Tree, Tree], x: Example) -> bool:
    """Whether a model's output for batches like `x` is a map."""
    shape = getattr(jax.eval_shape(model.apply, *weights, x)[0], "shape", ())
    return len(shape) == getattr(x, "ndim", None) and math.prod(shape[1:-1]) > 1


def with_head(
    model: nn.Layer,
    weights: tuple[Tree, Tree],
    x: Example,
    outputs: int,
    key: Array | None,
    *,
    has_head: bool,
) -> tuple[nn.Layer, Tree]:
    """The model with a fresh head that has this many outputs, and its params."""
    params = weights[0]
    old: Any
    if not isinstance(model, nn.Sequential):
        if not isinstance(old := getattr(model, "children", {}).get("head"), Weighted):
            raise JaxcnnError('this model has no Dense or Conv named "head". Build the new model by hand.')
        model = model.with_children({**model.children, "head": dataclasses.replace(old, features=outputs)})
        return model, {**params, **_fresh(model, ["head"], x, key)[0]}
    body, (name, old) = model[:-1], model.layers[-1]
    if not isinstance(old, Weighted):
        if has_head or "head" in model.children:
            raise JaxcnnError(f"the last layer, {name}, must be a Dense or a Conv. Remove what follows it.")
        body, name, old = model, "head", nn.Dense(1)  # a model of features alone
    head = dataclasses.replace(old, features=outputs)
    drawn, _ = head.init(_or_default(key), jax.eval_shape(body.apply, *weights, x)[0])
    return nn.Sequential(**body.children, **{name: head}), {**params, name: drawn}


def on_backbone(
    model: nn.Layer, weights: tuple[Tree, Tree], x: Example, key: Array | None
) -> tuple[Tree, Tree]:
    """Params and state in which the child `backbone` has its part of these weights, and the rest are new."""
    kept, others = model.children["backbone"].children, model.children.keys() - {"backbone"}
    params, state = (
        new | ({"backbone": _only(kept, old)} if _only(kept, old) else {})
        for new, old in zip(_fresh(model, others, x, key), weights, strict=True)
    )
    return params, state


def _fresh(model: nn.Layer, names: Iterable[str], x: Example, key: Array | None) -> tuple[Tree, Tree]:
    """New params and state for some of a model's children. Under jit, the others' are never drawn."""
    return jax.jit(lambda key: tuple(_only(names, tree) for tree in model.init(key, x)))(_or_default(key))


def _only(names: Iterable[str], tree: Tree) -> Tree:
    return {name: tree[name] for name in names if name in tree}


def _or_default(key: Array | None) -> Array:
    return jax.random.key(0) if key is None else key
