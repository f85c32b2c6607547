"""Which parts of an input a prediction rests on."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn import compiler, nn, ops
from jaxcnn.analysis.taps import Call, outputs_of
from jaxcnn.compiler.graph import Graph, ancestors
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.nn.layer import Tree
from jaxcnn.ops.operands import floating, precise


def saliency(model: nn.Layer, params: Tree, state: Tree, x: Tree, target: Tree = None) -> Tree:
    """How fast a logit changes with each cell: `max over channels of |d logit / d x|`, `(batch, *spatial)`.

    `target` is the class, or one for each example; by default it is the predicted one. With several heads
    their logits add up, and a `target` such as `{"colour": 2}` picks among them. With several inputs there is
    a map for each. Simonyan et al., "Deep Inside Convolutional Networks", 2013.
    """
    x = jax.tree.map(lambda leaf: leaf if jnp.ndim(leaf) < 2 else floating(leaf)[0], x)

    def score(x: Tree) -> Array:  # of logits, since the gradient of a confident probability vanishes
        return _scores(compiler.with_logits(lambda: model.apply(params, state, x)[0]).logits, target)

    gradient = jax.grad(score, allow_int=True)(x)
    return jax.tree.map(lambda g: jnp.abs(g).max(-1) if g.ndim > 1 else None, gradient)


def grad_cam(
    model: nn.Layer, params: Tree, state: Tree, x: Tree, target: Tree = None, *, layer: str | None = None
) -> Tree:
    """Where a layer's output `A` speaks for a class: `relu(sum over c of mean(d logit / d A[c]) * A[c])`.

    Each map is enlarged to the input's size, `(batch, *spatial)`, and scaled to a peak of one, unless it is
    all zero. `target` is as in `saliency`. `layer` is a path, by default that of the last feature map. With
    several inputs, each gets the last that depends on it, or None. Selvaraju et al., "Grad-CAM", 2017.
    """
    x = jax.tree.map(lambda leaf: floating(leaf)[0] if jnp.ndim(leaf) > 2 else leaf, x)
    inputs, structure = jax.tree.flatten(x)
    chosen, zeros = _last_maps(model, params, state, x, layer)

    def score(nudges: dict[Call, Array]) -> tuple[Array, dict[Call, Array]]:
        def outputs() -> tuple[Tree, dict[Call, Array]]:
            output, found = outputs_of(model, params, state, x, [path for path, _ in nudges], nudges)
            return output, {call: y for call, y in found if call in nudges}

        (_, features), _, (logits, _) = compiler.with_logits(outputs)
        return _scores(logits, target), features

    gradients, features = jax.grad(score, has_aux=True)(zeros)
    pairs = zip(chosen, inputs, strict=True)
    return jax.tree.unflatten(
        structure, [c and _heat(gradients[c], features[c], a.shape[1:-1]) for c, a in pairs]
    )


def _last_maps(
    model: nn.Layer, params: Tree, state: Tree, x: Tree, layer: str | None
) -> tuple[list[Call | None], dict[Call, Array]]:
    """For each input, the last feature map that depends on it; and zeros like those."""
    calls: list[Call] = []

    def maps(x: Tree) -> Any:
        _, found = outputs_of(model, params, state, x, None if layer is None else [layer])
        found = [(call, y) for call, y in found if getattr(y, "ndim", 0) > 2 and math.prod(y.shape[1:-1]) > 1]
        calls.extend(call for call, _ in found)
        return [y for _, y in found]

    graph = Graph.of(jax.make_jaxpr(compiler.as_written(maps))(x))
    last_first = list(zip(calls, graph.outputs, strict=True))[::-1]

    def last_map(source: Any) -> tuple[Call, Any] | None:
        for call, y in last_first if source.ndim > 2 else ():
            if y.ndim == source.ndim and (y is source or any(source in n.inputs for n in ancestors([y]))):
                return call, y
        return None

    chosen = [last_map(source) for source in graph.inputs]
    if not any(chosen):
        whose = "no layer has a" if layer is None else f"the layer {layer!r} has no"
        raise ShapeError(f"{whose} feature map as its output. Grad-CAM needs one, such as a convolution's.")
    zeros = {call: jnp.zeros(y.shape, y.dtype) for call, y in filter(None, chosen)}
    return [found and found[0] for found in chosen], zeros


def _heat(gradient: Array, features: Array, size: tuple[int, ...]) -> Array:
    space = tuple(range(1, features.ndim - 1))
    evidence = (precise(gradient).mean(space, keepdims=True) * features).sum(-1, keepdims=True)
    heat = ops.upsample(jax.nn.relu(evidence), size=size, method="linear")[..., 0]
    peak = heat.max(space, keepdims=True)
    return heat / jnp.where(peak > 0, peak, 1)


def _scores(outputs: Tree, target: Tree) -> Any:
    """The sum of `_score` over the heads that the target names, or over all."""
    if hasattr(outputs, "shape"):
        return _score(outputs, target)
    if target is None:
        return sum(_score(logits, None) for logits in jax.tree.leaves(outputs))
    heads = outputs if isinstance(outputs, dict) else dict(enumerate(outputs))
    if not isinstance(target, dict) or not target or not target.keys() <= heads.keys():
        example = f"{{{next(iter(heads))!r}: 0}}"
        raise JaxcnnError(f"the model has the heads {list(heads)}. Give a target such as {example}.")
    return sum(_scores(heads[name], own) for name, own in target.items())


def _score(logits: Array, target: Any) -> Array:
    """The sum of each example's logit for its target. Per-pixel logits are averaged first."""
    logits = logits.reshape(len(logits), -1, logits.shape[-1] if logits.ndim > 1 else 1).mean(1)
    batch, classes = logits.shape
    if target is None:
        target = logits.argmax(-1)
    elif not isinstance(target, jax.core.Tracer):
        target = np.asarray(target)
        if target.dtype.kind not in "iu" or not ((target >= 0) & (target < classes)).all():
            raise JaxcnnError(f"target={target} must hold class indices, from 0 to {classes - 1}.")
    if jnp.shape(target) not in ((), (batch,)):
        raise ShapeError(f"target has shape {jnp.shape(target)} but needs one class, or {batch} of them.")
    chosen = jax.nn.one_hot(jnp.broadcast_to(target, batch), classes)
    # A traced target cannot be refused, so one out of range gives NaN.
    return (logits * jnp.where(chosen.any(-1, keepdims=True), chosen, jnp.nan)).sum()
