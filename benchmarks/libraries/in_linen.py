"""Flax Linen."""

import flax.linen as linen

from benchmarks.libraries import walk, window_of
from jaxcnn import nn


class Network(linen.Module):
    model: nn.Layer

    @linen.compact
    def __call__(self, x, train):
        def leaf(layer, x):
            match layer:
                case nn.ConvTranspose():
                    sizes = (layer.window,) * 2, (layer.stride,) * 2
                    return linen.ConvTranspose(layer.features, *sizes, dtype=x.dtype)(x)
                case nn.Conv():
                    w = window_of(layer, x.shape[1:-1])
                    settings = {"feature_group_count": layer.groups, "use_bias": layer.use_bias}
                    settings |= {"kernel_dilation": w.dilation}
                    return linen.Conv(layer.features, w.size, w.stride, w.padding, **settings, dtype=x.dtype)(
                        x
                    )
                case nn.Dense():
                    return linen.Dense(layer.features, dtype=x.dtype)(x)
                case nn.BatchNorm():
                    return linen.BatchNorm(use_running_average=not train, dtype=x.dtype)(x)
                case nn.GroupNorm():
                    return linen.GroupNorm(layer.groups, dtype=x.dtype)(x)
                case nn.LayerNorm():
                    return linen.LayerNorm(dtype=x.dtype)(x)
                case nn.LayerScale():
                    ones = linen.initializers.ones
                    return linen.Einsum(x.shape[-1:], "nhwc,c->nhwc", False, x.dtype, kernel_init=ones)(x)
                case nn.SqueezeExcite():
                    gate = nn.Dense(layer.hidden), layer.activation, nn.Dense(x.shape[-1]), layer.gate
                    return x * walk(nn.Sequential(*gate), x.mean((1, 2), keepdims=True), leaf)
                case nn.MaxPool() | nn.AvgPool():
                    w = window_of(layer, x.shape[1:-1])
                    pool = linen.max_pool if isinstance(layer, nn.MaxPool) else linen.avg_pool
                    return pool(x, w.size, w.stride, w.padding)
                case nn.LSTM():
                    return linen.RNN(linen.OptimizedLSTMCell(layer.features))(x)[:, -1]
                case nn.Dropout():
                    return linen.Dropout(layer.rate, deterministic=not train)(x)
            return layer(x)  # plain jax.nn or jax.numpy

        return walk(self.model, x, leaf)


def translate(model, x):
    network = Network(model)

    def init(key):
        state = network.init(key, x[:1], False)
        return state.pop("params"), state

    def apply(params, state, x, key, train):
        return network.apply({"params": params, **state}, x, train, rngs=key, mutable=list(state))

    return init, apply
