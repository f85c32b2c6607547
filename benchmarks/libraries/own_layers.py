"""A user's own layers, written the documented way, inside the combinators."""

import dataclasses

from benchmarks.libraries.plain_functions import step
from jaxcnn import nn


@dataclasses.dataclass(frozen=True)
class Own(nn.Layer):
    settings: nn.Layer

    def init(self, key, x):
        return self.settings.init(key, x)

    def apply(self, params, state, x, *, train=False, key=None):
        return step(self.settings, params, state, x, train, key)


def translate(model, x):
    own = nn.map_layers(lambda _, layer: layer if layer.children else Own(layer), model)
    return lambda key: own.init(key, x), lambda p, s, x, key, train: own.apply(p, s, x, train=train, key=key)
