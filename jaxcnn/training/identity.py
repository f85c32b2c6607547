"""What makes two runs the same run, so that one may resume the other."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxcnn import nn
from jaxcnn.models import layer_to_spec
from jaxcnn.training import paths, updates
from jaxcnn.training.step import Batch, Trainer, TrainState


def identify(trainer: Trainer, state: TrainState, batch: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings and layers, and digests of the parts that are code, for `differences` to compare."""
    layers: dict[str, Any] = {}

    def note(path: str, layer: nn.Layer) -> nn.Layer:
        # An entry per setting, so that one which a later release adds is no difference.
        spec = {"type": type(layer).__name__} if getattr(layer, "children", {}) else layer_to_spec(layer)
        layers.update({f"the {name} of {path or 'the model'}": value for name, value in spec.items()})
        return layer

    def prepare(key: jax.Array, batch: Batch) -> Batch:
        return batch if trainer.prepare is None else trainer.prepare(key, *batch)

    def update(params: Any, optimizer: Any) -> Any:
        return updates.update(trainer.optimizer, params, optimizer, params, 0.0, optax.tree.sum)

    nn.map_layers(note, trainer.model)
    x, y = jax.eval_shape(prepare, state.key, batch)
    outputs, _ = jax.eval_shape(trainer.model.apply, state.params, state.state, x)
    digests = {
        "the optimizer": _digest(update, paths.trainable(state.params, trainer.freeze), state.optimizer),
        "the loss": _digest(trainer.loss, outputs, y),
        "the augmentation": _digest(prepare, state.key, batch),
    }
    for name in "freeze", "freeze_statistics", "average", "dtype":
        settings = {**settings, name: getattr(trainer, name)}
    names = digest_of([name for name in layers if name.startswith("the type of")])
    settings = {**settings, **layers, "the hash of the layers' names": names}
    return {
        "settings": {name: str(value) for name, value in settings.items()},
        "digests": {f"jax {jax.__version__}, optax {optax.__version__}, jaxcnn {_version()}": digests},
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """In words, how the identity of a stored run differs from this one's."""
    found = changes(old["settings"], new["settings"])
    for versions, digests in new["digests"].items():  # other versions trace the same code differently
        stored = old["digests"].get(versions, digests)
        found += [f"{name} has changed" for name in digests if stored[name] != digests[name]]
    return found


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """In words, the entries that both have and that differ.

    >>> changes({"seed": 0, "epochs": 5}, {"seed": 1, "epochs": 5})
    ['seed was 0 and is now 1']
    """
    return [
        f"{name} was {old[name]} and is now {new[name]}"
        for name in new
        if old.get(name, new[name]) != new[name]
    ]


def digest_of(*parts: Any) -> str:
    """A short hash of strings and arrays."""
    digest = hashlib.sha256()
    for part in jax.tree.leaves(parts):
        digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


def _digest(function: Callable[..., Any], *args: Any) -> str:
    """A function's settings hide in closures; its traced program shows them all."""
    program = jax.make_jaxpr(function)(*jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args))
    return digest_of(re.sub(r" at 0x\w+", "", str(program)), [str(constant) for constant in program.consts])


def _version() -> str:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name="jaxcnn")), "unknown")
