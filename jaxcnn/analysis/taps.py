"""Reading and changing what flows between the layers of a model."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jax import Array

from jaxcnn import compiler, nn
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import Trained
from jaxcnn.nn.layer import Example, Tree

Apply = Callable[[Array], tuple[Array, Tree]]
# Takes a layer's path, the layer, its params, its `apply` and its input; returns what `apply` does.
Tap = Callable[[str, nn.Layer, Tree, Apply, Array], tuple[Array, Tree]]
Call = tuple[str, int]  # a layer's path, and how often it has run before
_OUTPUT = "output of /"  # no layer's name has a slash


@dataclasses.dataclass(frozen=True)
class _Tapped(nn.Layer):
    """Stands in for a layer, also where its parent slices it or reads its settings."""

    _path: str
    _layer: Any
    _tap: Tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __getitem__(self, index: Any) -> Any:
        return self._layer[index]

    @property
    def children(self) -> Mapping[str, nn.Layer]:
        return getattr(self._layer, "children", {})

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self._layer.init(key, x)

    def apply(
        self, params: Tree, state: Tree, x: Array, *, train: bool = False, key: Array | None = None
    ) -> tuple[Array, Tree]:
        def apply(x: Array) -> tuple[Array, Tree]:
            return self._layer.apply(params, state, x, train=train, key=key)

        return self._tap(self._path, self._layer, params, apply, x)


def tapped(model: nn.Layer, tap: Tap, paths: Iterable[str] | None = None) -> nn.Layer:
    """The model with `tap` called in place of each layer, or of those at `paths`."""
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

    Of a layer that runs several times, it is the last output.

    >>> import jax, jax.numpy as jnp
    >>> model = nn.Sequential(stem=nn.Sequential(nn.Conv(4, 3), nn.MaxPool(2)), head=nn.Dense(2))
    >>> x = jnp.ones((1, 8, 8, 3))
    >>> activations(model, *model.init(jax.random.key(0), x), x, "stem/conv0")["stem/conv0"].shape
    (1, 8, 8, 4)
    """
    paths = [paths] if isinstance(paths, str) else None if paths is None else list(paths)
    return {path: y for (path, _), y in outputs_of(model, params, state, x, paths)[1]}


def outputs_of(
    model: nn.Layer,
    params: Tree,
    state: Tree,
    x: Tree,
    paths: list[str] | None,
    nudges: Mapping[Call, Array] | None = None,
) -> tuple[Tree, list[tuple[Call, Tree]]]:
    """The model's output, and those of its layers in the order they finish, each with any nudge added."""
    found: dict[Call, Tree] = {}

    def keep(path: str, layer: nn.Layer, params: Tree, apply: Apply, x: Tree) -> tuple[Tree, Tree]:
        y, state = apply(x)
        call = path, sum(other == path for other, _ in found)
        found[call] = y = y + nudges[call] if nudges and call in nudges else y
        return y, {**state, f"{_OUTPUT}{call}": y} if isinstance(state, dict) else state

    def run() -> tuple[Tree, list[Tree]]:
        output, new_state = tapped(model, keep, paths).apply(params, state, x)
        # Only the state gets out of a user's jax.checkpoint, and only `found` out of a layer that drops it.
        kept = dict(_kept_outputs(new_state))
        return output, [kept.get(f"{_OUTPUT}{call}", y) for call, y in found.items()]

    output, outputs = compiler.when_traced(lambda *_: run())(None, (params, state, x, nudges))
    if missing := set(paths or ()) - {path for path, _ in found}:
        raise JaxcnnError(f"the layer {min(missing)!r} never ran. Its parent must define with_children.")
    return output, [(call, y) for call, y in zip(found, outputs, strict=True) if call[0] or paths]


def _kept_outputs(state: Tree) -> Iterator[tuple[str, Tree]]:
    for name, value in state.items() if isinstance(state, dict) else ():
        yield from [(name, value)] if str(name).startswith(_OUTPUT) else _kept_outputs(value)


def unpack(trained: Trained, images: Any) -> tuple[nn.Layer, Tree, Tree, Array]:
    """`(model, params, state, x)` for this package's functions, from whatever `trained.predict` takes."""
    steps = trained.preprocessing
    return trained.model, trained.params, trained.state, steps.normalise(steps.prepare(images))
