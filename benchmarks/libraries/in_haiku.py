"""Haiku."""

import haiku as hk

from benchmarks.libraries import walk, window_of
from jaxcnn import nn


def translate(model, x):
    @hk.transform_with_state
    def network(x, train):
        def leaf(layer, x):
            match layer:
                case nn.ConvTranspose():
                    return hk.Conv2DTranspose(layer.features, layer.window, layer.stride)(x)
                case nn.Conv():
                    w = window_of(layer, x.shape[1:-1])
                    settings = {"with_bias": layer.use_bias, "feature_group_count": layer.groups}
                    return hk.Conv2D(layer.features, w.size, w.stride, padding=w.padding, **settings)(x)
                case nn.Dense():
                    return hk.Linear(layer.features)(x)
                case nn.BatchNorm():
                    return hk.BatchNorm(True, True, 0.9)(x, train)
                case nn.GroupNorm():
                    return hk.GroupNorm(layer.groups)(x)
                case nn.LayerNorm():
                    return hk.LayerNorm(-1, True, True)(x)
                case nn.Dropout():
                    return hk.dropout(hk.next_rng_key(), layer.rate, x) if train else x
                case nn.MaxPool():
                    w = window_of(layer, x.shape[1:-1])
                    return hk.max_pool(x, (1, *w.size, 1), (1, *w.stride, 1), "SAME")
            return layer(x)

        return walk(model, x, leaf)

    return lambda key: network.init(key, x[:2], True), lambda p, s, x, key, train: network.apply(
        p, s, key, x, train
    )
