"""Flax NNX."""

from flax import nnx

from benchmarks.libraries import walk, window_of
from jaxcnn import nn


def _module(layer, x, rngs):
    channels = x.shape[-1]
    match layer:
        case nn.ConvTranspose():
            return nnx.ConvTranspose(channels, layer.features, (layer.window,) * 2, layer.stride, rngs=rngs)
        case nn.Conv():
            w = window_of(layer, x.shape[1:-1])
            settings = {"padding": w.padding, "feature_group_count": layer.groups, "use_bias": layer.use_bias}
            return nnx.Conv(channels, layer.features, w.size, w.stride, **settings, rngs=rngs)
        case nn.Dense():
            return nnx.Linear(channels, layer.features, rngs=rngs)
        case nn.BatchNorm():
            return nnx.BatchNorm(channels, rngs=rngs)
        case nn.GroupNorm():
            return nnx.GroupNorm(channels, layer.groups, rngs=rngs)
        case nn.LayerNorm():
            return nnx.LayerNorm(channels, rngs=rngs)
        case nn.Dropout():
            return nnx.Dropout(layer.rate, rngs=rngs)
        case nn.MaxPool():
            w = window_of(layer, x.shape[1:-1])
            return lambda x: nnx.max_pool(x, w.size, w.stride, w.padding)
    return layer


class Network(nnx.Module):
    def __init__(self, model, x, rngs):
        self.model, self.parts = model, nnx.List()

        def build(layer, x):
            self.parts.append(_module(layer, x, rngs))
            return self.parts[-1](x)

        walk(model, x, build)

    def __call__(self, x):
        parts = iter(self.parts)
        return walk(self.model, x, lambda _, x: next(parts)(x))


def translate(model, x):
    structure = []

    def init(key):
        definition, *weights = nnx.split(Network(model, x[:1], nnx.Rngs(key)), nnx.Param, ...)
        structure[:] = [definition]
        return tuple(weights)

    def apply(params, state, x, key, train):
        network = nnx.merge(*structure, params, state, copy=True)
        network.train() if train else network.eval()
        return network(x), nnx.state(network, nnx.Not(nnx.Param))

    return init, apply
