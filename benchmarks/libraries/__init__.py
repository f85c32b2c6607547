"""The same networks in each way that people write them in JAX.

Each module has `translate(model, x) -> (init, apply)`, where `init(key) -> (params, state)` and
`apply(params, state, x, key, train) -> (outputs, state)`. `x` is channels-last for all.
"""

import importlib

import jax.numpy as jnp

from jaxcnn import nn
from jaxcnn.models.families.unet import Skip
from jaxcnn.window import Window

LIBRARIES = {
    "functions": "plain_functions",
    "own layers": "own_layers",
    "Flax": "in_linen",
    "NNX": "in_nnx",
    "Haiku": "in_haiku",
    "Keras": "in_keras",
    "Equinox": "in_equinox",
}


def translate(library: str, model: nn.Layer, x):
    return importlib.import_module(f"{__name__}.{LIBRARIES[library]}").translate(model, x)


def walk(layer, x, leaf, join=lambda parts: jnp.concatenate(parts, -1)):
    """Wire a model as its combinators do, with `leaf(layer, x)` for each other layer."""
    match layer:
        case None:
            return x
        case nn.Sequential():
            for child in layer.children.values():
                x = walk(child, x, leaf, join)
            return x
        case nn.Residual():
            return walk(layer.body, x, leaf, join) + walk(layer.shortcut, x, leaf, join)
        case Skip():
            return join([x, walk(layer.body, x, leaf, join)])
        case nn.Concat():
            return join([walk(child, x, leaf, join) for child in layer.children.values()])
        case nn.Inception() | nn.SeparableConv():
            return walk(layer.expand(), x, leaf, join)
    return leaf(layer, x)


def window_of(layer, sizes) -> Window:
    """A convolution's or a pool's window, with its padding spelt out."""
    window = Window.over(sizes, layer.window, layer.stride or layer.window, layer.padding, layer.dilation)
    return window.with_overhang() if getattr(layer, "ceil_mode", False) else window
