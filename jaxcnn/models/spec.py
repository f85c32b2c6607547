"""Layers as plain dicts, for the saved-model format and for configs."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.decoder import Decoder, EncoderDecoder
from jaxcnn.models.families.unet import Skip
from jaxcnn.models.families.vgg import GrowTo
from jaxcnn.nn.combinators import kind

Spec = dict[str, Any]

_EXPORTED = [getattr(nn, name) for name in nn.__all__ if name not in ("Layer", "Composite")]
BUILT_IN: dict[str, type] = {
    kind(cls): cls
    for cls in (*_EXPORTED, Decoder, EncoderDecoder, GrowTo, Skip)
    if isinstance(cls, type) and issubclass(cls, nn.Layer)
}
_GROUPS = nn.Sequential, nn.Concat
_CUSTOM = "custom."  # keeps a user's own `Conv` apart from ours
_CODE = "python"  # the key that stands in for a setting which is not data, such as a function
_PASS_MODEL = "Build the model in your code and pass it, as in jaxcnn.load(folder, model=model)."


def layer_to_spec(layer: nn.Layer) -> Spec:
    """A layer as a dict that JSON can hold. Every setting is written, so later defaults cannot change it.

    >>> layer_to_spec(nn.Sequential(nn.Dropout(0.25)))
    {'type': 'sequential', 'layers': [{'name': 'dropout0', 'type': 'dropout', 'rate': 0.25}]}
    """
    cls = type(layer)
    spec: Spec = {"type": kind(cls) if BUILT_IN.get(kind(cls)) is cls else _CUSTOM + kind(cls)}
    if cls in _GROUPS:
        return spec | {"layers": [{"name": n, **layer_to_spec(child)} for n, child in layer.children.items()]}
    settings = {name: getattr(layer, name) for name in _fields(cls)}
    hidden = getattr(layer, "__dict__", {}).keys() - settings.keys()
    if hidden or isinstance(layer, _GROUPS) or settings.keys() & {"type", "name", _CODE}:
        return spec | {_CODE: cls.__qualname__}  # its settings alone would not make it again
    if cls in BUILT_IN.values() and callable(settings.get("kernel_init")):
        del settings["kernel_init"]  # its work is in the weights
    return spec | {name: _plain(value) for name, value in settings.items()}


def layer_from_spec(spec: Any, layers: Iterable[type] = ()) -> nn.Layer:
    """The layer that a dict describes; a list of dicts is a `Sequential`. `layers` are your own classes.

    >>> layer_from_spec({"type": "conv", "features": 32, "window": 3}) == nn.Conv(32, 3)
    True
    >>> list(layer_from_spec([{"type": "relu"}, {"type": "dense", "features": 2, "name": "head"}]).children)
    ['relu0', 'head']
    """
    return _build(spec, BUILT_IN | {_CUSTOM + kind(cls): cls for cls in layers})


def named(name: str, known: Mapping[str, Any]) -> Any:
    """The entry under a name, whatever its letter case and separators, or None."""

    def letters(text: str) -> str:
        return re.sub(r"[\s_-]", "", str(text)).lower()

    return {letters(key): value for key, value in known.items()}.get(letters(name))


def _fields(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {f.name: f for f in dataclasses.fields(cls) if f.init} if dataclasses.is_dataclass(cls) else {}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return [_plain(item) for item in value]
    if isinstance(value, nn.Layer):
        return layer_to_spec(value)
    return {_CODE: getattr(value, "__qualname__", type(value).__qualname__)}


def _build(spec: Any, known: Mapping[str, type]) -> nn.Layer:
    if isinstance(spec, list | tuple):
        spec = {"type": "sequential", "layers": spec}
    if not isinstance(spec, Mapping) or not isinstance(spec.get("type"), str):
        raise JaxcnnError(f'{spec!r} is not a layer. Give it a type, as in {{"type": "relu"}}.')
    if _CODE in spec:
        raise JaxcnnError(f"{spec[_CODE]} is Python code, which a file cannot hold. {_PASS_MODEL}")
    cls = _class_named(spec["type"], known)
    settings = {key: value for key, value in spec.items() if key not in ("type", "name")}
    _check_keys(cls, settings)
    if cls in _GROUPS:
        return cls(**_children(settings["layers"], known))
    for key, value in settings.items():
        as_layer = (
            cls in (nn.Residual, nn.FeatureMaps, Skip) and value is not None
        )  # so a list there is a Sequential
        settings[key] = _build(value, known) if as_layer else _setting(value, known)
    try:
        return cls(**settings)
    except TypeError as error:
        raise JaxcnnError(f"cannot make a {spec['type']} layer from {settings}: {error}") from error


def _class_named(name: str, known: Mapping[str, type]) -> type:
    if cls := named(name, known):
        return cls
    if name.startswith(_CUSTOM):
        raise JaxcnnError(
            f"{name.removeprefix(_CUSTOM)!r} is your own layer, and loading imports nothing. Pass its class, "
            "as in jaxcnn.load(folder, layers=[MyLayer]), or the whole model, with model=model."
        )
    raise unknown("layer type", name, sorted(known))


def _check_keys(cls: type, settings: Spec) -> None:
    fields = _fields(cls)
    for key, value in settings.items():
        if key not in fields:
            raise unknown(f"{kind(cls)} setting", key, [*fields, "name"])
        wanted = fields[key].type
        if wanted is bool and not isinstance(value, bool | dict):
            raise JaxcnnError(f"{key}={value!r} must be true or false.")
        if wanted in (int, float) and isinstance(value, str):
            raise JaxcnnError(f"{key}={value!r} must be a number, without quotes.")
    for key, field in fields.items():
        if key not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise JaxcnnError(f"a {kind(cls)} layer needs {key!r}. Add it.")


def _setting(value: Any, known: Mapping[str, type]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_setting(item, known) for item in value)
    if isinstance(value, Mapping):
        return _build({"type": "", **value} if _CODE in value else value, known)
    return value


def _children(specs: Any, known: Mapping[str, type]) -> dict[str, nn.Layer]:
    if not isinstance(specs, list | tuple):
        raise JaxcnnError(f"layers={specs!r} must be a list of layers.")
    names = [spec.get("name") if isinstance(spec, Mapping) else None for spec in specs]
    layers = []
    for position, (name, spec) in enumerate(zip(names, specs, strict=True), 1):
        try:
            layers.append(_build(spec, known))
        except JaxcnnError as error:
            error.path = (str(name or position), *error.path)
            raise
    unnamed = (layer for name, layer in zip(names, layers, strict=True) if name is None)
    automatic = iter(nn.Sequential(*unnamed).children)
    chosen = [next(automatic) if name is None else str(name) for name in names]
    children = dict(zip(chosen, layers, strict=True))
    if len(children) < len(layers):
        raise JaxcnnError(f"two layers are named {max(chosen, key=chosen.count)!r}. Rename one.")
    return children
