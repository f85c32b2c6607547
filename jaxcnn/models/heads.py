"""Fresh layers on trained ones."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from jax import Array

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.layer import Example, Tree
from jaxcnn.nn.linear import Weighted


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
    params, key = weights[0], jax.random.key(0) if key is None else key
    old: Any
    if not isinstance(model, nn.Sequential):
        if not isinstance(old := getattr(model, "children", {}).get("head"), Weighted):
            raise JaxcnnError('this model has no Dense or Conv named "head". Build the new model by hand.')
        model = model.with_children({**model.children, "head": dataclasses.replace(old, features=outputs)})
        return model, {**params, **fresh(model, ["head"], x, key)[0]}
    body, (name, old) = model[:-1], model.layers[-1]
    if not isinstance(old, Weighted):
        if has_head or "head" in model.children:
            raise JaxcnnError(f"the last layer, {name}, must be a Dense or a Conv. Remove what follows it.")
        body, name, old = model, "head", nn.Dense(1)  # a model of features alone
    head = dataclasses.replace(old, features=outputs)
    drawn, _ = head.init(key, jax.eval_shape(body.apply, *weights, x)[0])
    return nn.Sequential(**body.children, **{name: head}), {**params, name: drawn}


def fresh(model: nn.Layer, names: Iterable[str], x: Example, key: Array) -> tuple[Tree, Tree]:
    """New params and state for some of a model's children. Under jit, the others' are never drawn."""
    return jax.jit(lambda key: tuple(only(names, tree) for tree in model.init(key, x)))(key)


def only(names: Iterable[str], tree: Tree) -> Tree:
    """The part of params or state that belongs to the named children."""
    return {name: tree[name] for name in names if name in tree}
