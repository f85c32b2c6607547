"""Pieces that several families share."""

from collections.abc import Iterable
from typing import Any

from jaxcnn import nn
from jaxcnn.checks import is_off

Layers = dict[str, nn.Layer]


def conv_norm(
    features: int,
    window: int,
    activation: nn.Layer | None = None,
    suffix: int | str = "",
    norm: nn.Layer = nn.BatchNorm(),  # noqa: B008 (layers are immutable)
    **settings: Any,
) -> Layers:
    """`conv`, `norm` and `act`, each with the suffix, to unpack into a `Sequential`.

    Both sides are padded alike, as in PyTorch. With a stride, "same" would shift ported weights by a pixel.
    """
    settings.setdefault("padding", window // 2)
    conv = nn.Conv(features, window, use_bias=False, **settings)
    layers: Layers = {f"conv{suffix}": conv, f"norm{suffix}": norm}
    return layers if activation is None else layers | {f"act{suffix}": activation}


def round_channels(channels: float, least: float = 0.9) -> int:
    """The nearest multiple of 8 that keeps at least that share of the channels."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < least * channels else rounded


def stem_pool(antialias: nn.Layer | None = None) -> Layers:
    """The 3×3 max pool that halves a stem's map. With `antialias`, that layer does the halving."""
    if antialias is None:
        return {"pool": nn.MaxPool(3, stride=2, padding=1)}
    return {"pool": nn.MaxPool(3, stride=1, padding=1), "antialias": antialias}


def numbered(prefix: str, layers: Iterable[nn.Layer], start: int = 0) -> Layers:
    """The layers under the names `prefix0`, `prefix1` and so on."""
    return {f"{prefix}{index}": layer for index, layer in enumerate(layers, start)}


def classifier(num_classes: int, dropout: float) -> Layers:
    """The end of a model: dropout, if any, and the head."""
    return ({} if is_off(dropout) else {"dropout": nn.Dropout(dropout)}) | {"head": nn.Dense(num_classes)}


def with_stochastic_depth(model: nn.Sequential, rate: float) -> Any:
    """The model with each residual block skipped in training at a rate that rises to `rate` at the last."""
    if is_off(rate):
        return model
    blocks: list[str] = []

    def note(path: str, layer: nn.Layer) -> nn.Layer:
        if isinstance(layer, nn.Residual):
            blocks.append(path)
        return layer

    def add_drop(path: str, layer: Any) -> nn.Layer:
        if path not in blocks:
            return layer
        drop = nn.StochasticDepth(rate * ((blocks.index(path) + 1) / len(blocks)))
        return layer.with_children({**layer.children, "drop": drop})

    return nn.map_layers(add_drop, nn.map_layers(note, model))
