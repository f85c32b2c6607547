"""Which parts of an input a prediction rests on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn import nn, ops
from jaxcnn.analysis.taps import outputs_of
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.nn.activations import gives_probabilities
from jaxcnn.nn.layer import Tree
from jaxcnn.ops.operands import floating, precise


def saliency(model: nn.Layer, params: Tree, state: Tree, x: Array, target: ArrayLike | None = None) -> Array:
    """How fast a logit changes with each cell: `max over channels of |d logit / d x|`, `(batch, *spatial)`.

    `target` is the class, or one for each example; by default it is the predicted one. Simonyan et al.,
    "Deep Inside Convolutional Networks", 2013.
    """
    model = _without_softmax(model)
    gradient = jax.grad(lambda x: _score(model.apply(params, state, x)[0], target))(*floating(x))
    return jnp.abs(gradient).max(-1)


def grad_cam(
    model: nn.Layer,
    params: Tree,
    state: Tree,
    x: Array,
    target: ArrayLike | None = None,
    *,
    layer: str | None = None,
) -> Array:
    """Where a layer's output `A` speaks for a class: `relu(sum over c of mean(d logit / d A[c]) * A[c])`.

    Each map is enlarged to the input's size, `(batch, *spatial)`, and scaled to a peak of one, unless it is
    all zero. `target` is as in `saliency`. `layer` is a path, by default that of the last feature map.
    Selvaraju et al., "Grad-CAM", 2017.
    """
    model, (x,) = _without_softmax(model), floating(x)
    types = {}  # filled while tracing, since jax would sort a dict that it returned
    paths = None if layer is None else [layer]
    jax.eval_shape(
        lambda: types.update(
            {path: jax.typeof(y) for path, y in outputs_of(model, params, state, x, paths)[1].items()}
        )
    )
    maps = [path for path, y in types.items() if y.ndim == x.ndim and math.prod(y.shape[1:-1]) > 1]
    if not maps:
        whose = "no layer has a" if layer is None else f"the layer {layer!r} has no"
        raise ShapeError(f"{whose} feature map as its output. Grad-CAM needs one, such as a convolution's.")
    path = maps[-1]

    def score(nudge: Array) -> tuple[Array, Array]:
        logits, found = outputs_of(model, params, state, x, [path], nudge)
        return _score(logits, target), found[path]

    gradient, features = jax.grad(score, has_aux=True)(jnp.zeros(types[path].shape, types[path].dtype))
    space = tuple(range(1, x.ndim - 1))
    evidence = (precise(gradient).mean(space, keepdims=True) * features).sum(-1, keepdims=True)
    heat = ops.upsample(jax.nn.relu(evidence), size=x.shape[1:-1], method="linear")[..., 0]
    peak = heat.max(space, keepdims=True)
    return heat / jnp.where(peak > 0, peak, 1)


def _without_softmax(model: nn.Layer) -> nn.Layer:
    # The gradient of a confident probability vanishes.
    return model[:-1] if gives_probabilities(model) else model


def _score(logits: Array, target: ArrayLike | None) -> Array:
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
