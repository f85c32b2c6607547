"""Plain functions over `jaxcnn.ops`, with the weights in a list."""

import jax
import jax.numpy as jnp

from benchmarks.libraries import walk
from jaxcnn import nn, ops


def step(layer, params, state, x, train, key):
    """One layer, as a user would write it."""
    match layer:
        case nn.ConvTranspose():
            x = ops.conv_transpose(x, params["kernel"], stride=layer.stride)
        case nn.Conv():
            x = ops.conv(x, params["kernel"], stride=layer.stride, padding=layer.padding, groups=layer.groups)
        case nn.Dense():
            x = x @ params["kernel"]
        case nn.BatchNorm() if train:
            batch = dict(zip(("mean", "variance"), ops.moments(x), strict=True))
            return ops.batch_norm(x, **params), {
                name: 0.9 * state[name] + 0.1 * batch[name] for name in batch
            }
        case nn.BatchNorm():
            return ops.batch_norm(x, **params, **state), state
        case nn.GroupNorm():
            return ops.group_norm(x, **params, groups=layer.groups), state
        case nn.LayerNorm():
            return ops.layer_norm(x, **params), state
        case nn.Dropout():
            return layer.apply(params, state, x, train=train, key=key)
        case _:
            return layer(x), state
    return x + jnp.broadcast_to(params["bias"], x.shape) if "bias" in params else x, state


def translate(model, x):
    def init(key):
        weights = []

        def build(layer, x):
            weights.append(layer.init(key, x))
            return jnp.zeros(jax.eval_shape(layer.apply, *weights[-1], x)[0].shape)

        walk(model, x[:2], build)
        return tuple(map(list, zip(*weights, strict=True)))

    def apply(params, state, x, key, train):
        weights, new_state = zip(params, state, strict=True), []

        def leaf(layer, x):
            x, own = step(layer, *next(weights), x, train, key)
            new_state.append(own)
            return x

        return walk(model, x, leaf), new_state

    return init, apply
