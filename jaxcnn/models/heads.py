"""Fresh layers on trained ones, and models without their heads."""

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


def has_head(model: nn.Layer) -> bool:
    """Whether it has a layer named `head` that has not been taken out."""
    return not isinstance(getattr(model, "children", {}).get("head", nn.Identity()), nn.Identity)


def without_head(model: nn.Layer, weights: tuple[Tree, Tree], per_pixel: bool) -> tuple[nn.Layer, Tree, Tree]:
    """The model that gives what goes into the head, with its params and state."""
    children = getattr(model, "children", {})
    last = [name for name, layer in children.items() if isinstance(layer, Weighted)][-1:]
    if isinstance(model, nn.Sequential) and (names := ["head"] if has_head(model) else last):
        position = list(children).index(names[0])
        if names == ["head"] or not any(name in weights[0] for name in list(children)[position + 1 :]):
            body = model[:position]
            return body, _only(body.children, weights[0]), _only(body.children, weights[1])
    elif has_head(model) and not per_pixel:  # what follows a decoder's head is sized for its outputs
        kept = children.keys() - {"head"}
        params, state = (_only(kept | (tree.keys() - children.keys()), tree) for tree in weights)
        return model.with_children({**children, "head": nn.Identity()}), params, state
    raise JaxcnnError(
        "cannot tell which features this model's outputs come from. Use a Sequential that ends in a Dense "
        "or a Conv, or a classifier with a layer named head. analysis.activations gives any layer's output."
    )


def less_unused_head(model: nn.Layer, weights: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    """The weights, less those of a head that `model[:-1]` has cut off."""
    if not isinstance(model, nn.Sequential) or "head" in model.children:
        return weights
    params, state = ({name: part for name, part in tree.items() if name != "head"} for tree in weights)
    return params, state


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
