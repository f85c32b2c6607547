"""What makes two runs the same run, so that one may resume the other."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxcnn import nn
from jaxcnn.models import layer_to_spec
from jaxcnn.training import checkpoints, jaxprs, paths, updates
from jaxcnn.training.programs import Program
from jaxcnn.training.step import Batch

DATA = "the data's "


def identify(settings: Mapping[str, Any], programs: Mapping[str, Program]) -> dict[str, Any]:
    """Settings, layers, and digests of the parts that are code, for `differences` to compare.

    Args:
        programs: each with the words that begin the names of its entries.
    """
    settings = dict(settings)
    digests: dict[str, str] = {}
    for prefix, program in programs.items():
        settings |= {prefix + name: value for name, value in _settings(program).items()}
        digests |= {prefix + name: value for name, value in _digests(program).items()}
    return {
        "settings": {name: str(value) for name, value in settings.items()},
        "digests": {f"jax {jax.__version__}, optax {optax.__version__}, jaxcnn {_version()}": digests},
    }


def with_data(run: Mapping[str, Any], fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """An identity with this fingerprint of the data, in place of any other."""
    settings = {name: text for name, text in run["settings"].items() if not name.startswith(DATA)}
    return {**run, "settings": settings | {DATA + part: text for part, text in fingerprint.items()}}


def _settings(program: Program) -> dict[str, Any]:
    trainer, start, options = program.first
    layers: dict[str, Any] = {}

    def note(path: str, layer: nn.Layer) -> nn.Layer:
        # An entry per setting, so that one which a later release adds is no difference.
        spec = {"type": type(layer).__name__} if getattr(layer, "children", {}) else layer_to_spec(layer)
        layers.update({f"the {name} of {path or 'the model'}": value for name, value in spec.items()})
        return layer

    nn.map_layers(note, trainer.model)
    return {
        **options.binding("member"),
        "the starting weights": start and digest_of(*checkpoints.flatten(start).values()),
        **layers,
        "the hash of the layers' names": digest_of(
            [name for name in layers if name.startswith("the type of")]
        ),
    }


def _digests(program: Program) -> dict[str, str]:
    """A function's settings hide in closures; its traced program shows them all."""
    trainer, state, batch = program.first.trainer, program.shapes, program.problem.example_batch

    def prepare(key: jax.Array, batch: Batch) -> Batch:
        return batch if trainer.prepare is None else trainer.prepare(key, *batch)

    def update(params: Any, optimizer: Any) -> Any:
        return updates.update(trainer.optimizer, params, optimizer, params, 0.0, optax.tree.sum)

    x, y = jax.eval_shape(prepare, state.key, batch)
    outputs, _ = jax.eval_shape(trainer.model.apply, state.params, state.state, x)
    traced = {
        "the optimizer": jaxprs.traced(
            update, paths.trainable(state.params, trainer.freeze), state.optimizer
        ),
        "the loss": jaxprs.traced(trainer.loss, outputs, y),
        "the augmentation": jaxprs.traced(prepare, state.key, batch),
    }
    digests = {}
    for name, each in traced.items():
        digests[name] = digest_of(without_addresses(each), list(map(str, each.consts)))
        digests[f"a constant of {name}"] = digest_of(checkpoints.flatten(jaxprs.constants(each)))
    return digests


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """In words, how the identity of a stored run differs from this one's."""
    found = changes(old["settings"], new["settings"])
    for versions, digests in new["digests"].items():  # other versions trace the same code differently
        stored = old["digests"].get(versions, digests)
        found += [
            f"{name} has changed" for name in digests if stored.get(name, digests[name]) != digests[name]
        ]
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


def without_addresses(value: Any) -> str:
    """A value as text that is the same in another process."""
    return re.sub(r" at 0x\w+", "", str(value))


def code_of(function: Callable[..., Any], *args: Any) -> str:
    """A digest of what a function computes for such arguments."""
    program = jaxprs.traced(function, *args)
    return digest_of(without_addresses(program), checkpoints.flatten(jaxprs.constants(program)))


def _version() -> str:
    """A hash of jaxcnn's code, which can change between two installs of one version number."""
    return digest_of([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])
