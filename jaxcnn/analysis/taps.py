"""Reading and changing what flows between the layers of a model."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from jaxcnn import nn
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import Trained
from jaxcnn.nn.layer import Example, Tree

Apply = Callable[[Array], tuple[Array, Tree]]
# Takes a layer's path, the layer, its params, its `apply` and its input; returns what `apply` does.
Tap = Callable[[str, nn.Layer, Tree, Apply, Array], tuple[Array, Tree]]
_OUTPUT = "output of /"  # no layer's name has a slash


@dataclasses.dataclass(frozen=True)
class _Tapped(nn.Layer):
    path: str
    layer: nn.Layer
    tap: Tap

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self.layer.init(key, x)

    def apply(
        self, params: Tree, state: Tree, x: Array, *, train: bool = False, key: Array | None = None
    ) -> tuple[Array, Tree]:
        def apply(x: Array) -> tuple[Array, Tree]:
            return self.layer.apply(params, state, x, train=train, key=key)

        return self.tap(self.path, self.layer, params, apply, x)


def tapped(model: nn.Layer, tap: Tap, paths: Iterable[str] | None = None) -> nn.Layer:
    """The model with `tap` called in place of each layer, or of those at `paths`. The rest stay fused."""
    wanted, known = None if paths is None else list(paths), []

    def wrap(path: str, layer: nn.Layer) -> nn.Layer:
        known.append(path)
        return _Tapped(path, layer, tap) if wanted is None or path in wanted else layer

    result = nn.map_layers(wrap, model)
    for path in wanted or ():
        if path not in known:
            raise unknown("layer", path, filter(None, known))
    return result


def activations(
    model: nn.Layer, params: Tree, state: Tree, x: Array, paths: str | Iterable[str] | None = None
) -> dict[str, Array]:
    """The output of the layer at each path, or of every layer, in evaluation mode. Works under jit and grad.

    >>> model = nn.Sequential(stem=nn.Sequential(nn.Conv(4, 3), nn.MaxPool(2)), head=nn.Dense(2))
    >>> x = jax.numpy.ones((1, 8, 8, 3))
    >>> activations(model, *model.init(jax.random.key(0), x), x, "stem/conv0")["stem/conv0"].shape
    (1, 8, 8, 4)
    """
    paths = [paths] if isinstance(paths, str) else None if paths is None else list(paths)
    return outputs_of(model, params, state, x, paths)[1]


def outputs_of(
    model: nn.Layer, params: Tree, state: Tree, x: Array, paths: list[str] | None, nudge: Array | None = None
) -> tuple[Array, dict[str, Array]]:
    """The model's output and the layers', in the order they finish, with `nudge` added to the latter."""
    found: dict[str, Array] = {}

    def keep(path: str, layer: nn.Layer, params: Tree, apply: Apply, x: Array) -> tuple[Array, Tree]:
        y, state = apply(x)
        found[path] = y = y if nudge is None else y + nudge
        return y, {**state, _OUTPUT + path: y}

    output, state = tapped(model, keep, paths).apply(params, state, x)
    # Only the state gets out of a user's jax.checkpoint, and only `found` out of a layer that drops it.
    for keys, y in jax.tree.leaves_with_path(state):
        if (name := str(getattr(keys[-1], "key", ""))).startswith(_OUTPUT):
            found[name.removeprefix(_OUTPUT)] = y
    if missing := [path for path in paths or () if path not in found]:
        raise JaxcnnError(f"the layer {missing[0]!r} never ran. Its parent must define with_children.")
    return output, {path: y for path, y in found.items() if path or paths}


def unpack(trained: Trained, images: Any) -> tuple[nn.Layer, Tree, Tree, Array]:
    """`(model, params, state, x)` for this package's functions, from whatever `trained.predict` takes."""
    steps = trained.preprocessing
    return trained.model, trained.params, trained.state, steps.normalise(steps.prepare(images))
