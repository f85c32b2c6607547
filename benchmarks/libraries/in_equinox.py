"""Equinox: one channels-first example at a time, under vmap."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.libraries import walk, window_of
from jaxcnn import nn


def _module(layer, shape, key):
    channels, *sizes = shape
    match layer:
        case nn.ConvTranspose():
            return eqx.nn.ConvTranspose2d(channels, layer.features, layer.window, layer.stride, key=key)
        case nn.Conv():
            w = window_of(layer, sizes)
            settings = {"groups": layer.groups, "use_bias": layer.use_bias, "key": key}
            return eqx.nn.Conv2d(channels, layer.features, w.size, w.stride, w.padding, **settings)
        case nn.Dense():
            return eqx.nn.Linear(channels, layer.features, key=key)
        case nn.BatchNorm():
            return eqx.nn.BatchNorm(channels, "batch", mode="batch")
        case nn.GroupNorm():
            return eqx.nn.GroupNorm(layer.groups, channels)
        case nn.LayerNorm():
            return eqx.nn.LayerNorm(channels)
        case nn.Dropout():
            return eqx.nn.Dropout(layer.rate)
        case nn.MaxPool():
            w = window_of(layer, sizes)
            return eqx.nn.MaxPool2d(w.size, w.stride, w.padding)
        case nn.Upsample():
            return lambda x: jax.image.resize(x, (channels, *(n * layer.factor for n in sizes)), "nearest")
        case nn.GlobalAvgPool():
            return lambda x: x.mean((1, 2))
    return layer.__call__


def _call(part, x, key):
    if isinstance(part, eqx.nn.Dropout):
        return part(x, key=key)
    for axis in range(1, x.ndim) if isinstance(part, eqx.nn.LayerNorm) else ():
        part = jax.vmap(part, axis, axis)
    return part(x)


class Network(eqx.Module):
    model: nn.Layer = eqx.field(static=True)
    parts: list

    def __init__(self, model, x, key):
        self.model, self.parts = model, []

        def build(layer, x):
            self.parts.append(part := _module(layer, x.shape, jax.random.fold_in(key, len(self.parts))))
            return x if isinstance(part, eqx.nn.BatchNorm) else _call(part, x, key)

        walk(model, x, build, jnp.concatenate)

    def __call__(self, x, state, key):
        parts = iter(self.parts)

        def leaf(_, x):
            nonlocal state
            if not isinstance(part := next(parts), eqx.nn.BatchNorm):
                return _call(part, x, key)
            x, state = part(x, state)
            return x

        return walk(self.model, x, leaf, jnp.concatenate), state


def translate(model, x):
    structure = []

    def init(key):
        network, state = eqx.nn.make_with_state(Network)(model, jnp.moveaxis(x[0], -1, 0), key)
        params, *structure[:] = eqx.partition(network, eqx.is_inexact_array)
        return params, state

    def apply(params, state, x, key, train):
        network = eqx.nn.inference_mode(eqx.combine(params, *structure), not train)
        state = jax.tree.map(lambda array: array, state)  # Equinox marks the one that it is given as spent
        batched = jax.vmap(network, (0, None, 0), (0, None), axis_name="batch")
        y, state = batched(jnp.moveaxis(x, -1, 1), state, jax.random.split(key, len(x)))
        return jnp.moveaxis(y, 1, -1), state

    return init, apply
