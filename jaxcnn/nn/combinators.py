"""The usual ways to combine layers."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.nn.composite import Composite, Run
from jaxcnn.nn.layer import Layer, Tree, single

Named = tuple[tuple[str, Layer], ...]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Group(Composite):
    """Any number of children, named by keyword or else by type and count: conv0, relu0, conv1."""

    layers: Named

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        object.__setattr__(self, "layers", _name(layers, named))

    @property
    def children(self) -> Mapping[str, Layer]:
        return dict(self.layers)

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        return type(self)(**children)

    def __repr__(self) -> str:
        lines = "".join(f"\n{name}={layer!r}," for name, layer in self.layers).replace("\n", "\n    ")
        return f"{type(self).__name__}({lines}\n)"


class Sequential(_Group):
    """Layers in a row. Index or slice it by name or position; a slice takes the same params.

    >>> from jaxcnn import nn
    >>> model = nn.Sequential(nn.Conv(8, 3), nn.ReLU(), nn.GlobalAvgPool(), head=nn.Dense(10))
    >>> list(model.children)
    ['conv0', 'relu0', 'global_avg_pool0', 'head']
    >>> params, state = model.init(jax.random.key(0), (1, 28, 28, 1))
    >>> model[:"head"].apply(params, state, jnp.ones((4, 28, 28, 1)))[0].shape
    (4, 8)
    """

    def connect(self, x: Tree, run: Run) -> Tree:
        for name, _ in self.layers:
            x = run(name, x)
        return x

    def __getitem__(self, index: int | str | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[self._position(index)][1]
        return Sequential(
            **dict(self.layers[self._position(index.start) : self._position(index.stop) : index.step])
        )

    def paths(self) -> Iterator[str]:
        """The path of each layer in turn, with those of inner `Sequential`s in their place."""
        for name, layer in self.layers:
            yield from (f"{name}/{path}" for path in layer.paths()) if hasattr(layer, "paths") else [name]

    def _position(self, index: Any) -> Any:
        if isinstance(index, str) and index not in self.children:
            raise unknown("layer", index, self.children)
        return list(self.children).index(index) if isinstance(index, str) else index


@dataclasses.dataclass(frozen=True)
class Around(Composite):
    """Does something around a `Sequential`, whose layers lie directly under this layer's path."""

    body: Sequential

    def __post_init__(self) -> None:
        if not isinstance(self.body, Sequential):
            object.__setattr__(self, "body", Sequential(self.body))

    @property
    def children(self) -> Mapping[str, Layer]:
        return self.body.children

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        return dataclasses.replace(self, body=self.body.with_children(children))


class FeatureMaps(Around):
    """A backbone's last feature map at each stride, `{stride: map}`. It takes the backbone's own params.

    It ends before the first layer whose output has no spatial axes.

    >>> from jaxcnn import nn
    >>> maps = nn.FeatureMaps(nn.Sequential(nn.MaxPool(2), nn.ReLU(), nn.MaxPool(4), nn.Flatten()))
    >>> {stride: y.shape for stride, y in maps.apply({}, {}, jnp.ones((1, 16, 16, 3)))[0].items()}
    {2: (1, 8, 8, 3), 8: (1, 2, 2, 3)}
    """

    def connect(self, x: Tree, run: Run) -> Tree:
        maps, stride = {}, 1
        for path in self.body.paths():
            if (y := single(run(path, x))).ndim != single(x).ndim:
                break
            # Step by step, since rounded sides would hide the total stride.
            stride *= max(round(a / b) for a, b in zip(x.shape[1:-1], y.shape[1:-1], strict=True)) or 1
            maps[stride] = x = y
        return maps


class Concat(_Group):
    """Branches that all see the input; their outputs are joined along the channels."""

    def connect(self, x: Tree, run: Run) -> Tree:
        return jax.tree.map(self._join, *(run(name, x) for name, _ in self.layers))

    def _join(self, *outputs: Array) -> Array:
        if len({y.shape[:-1] for y in outputs}) != 1:
            shapes = {name: y.shape for name, y in zip(self.children, outputs, strict=True)}
            raise ShapeError(
                f"got {shapes} from the branches, but needs shapes that differ in the last axis alone. "
                'Give each branch the same stride and padding="same".'
            )
        return jnp.concatenate(outputs, axis=-1)


@dataclasses.dataclass(frozen=True)
class Residual(Composite):
    """`body(x) + shortcut(x)`, where no shortcut means `x` itself. He et al., 2015.

    The layers of a `Sequential` body lie directly under the block's path, beside `shortcut`.
    """

    body: Layer
    shortcut: Layer | None = None

    def __post_init__(self) -> None:
        _name([self.body] if self.shortcut is None else [self.body, self.shortcut], {})
        if "shortcut" in self._steps.children:
            raise JaxcnnError('a layer in the body of a Residual cannot be named "shortcut". Rename it.')

    @property
    def _steps(self) -> Sequential:
        return self.body if type(self.body) is Sequential else Sequential(body=self.body)

    @property
    def children(self) -> Mapping[str, Layer]:
        return {**self._steps.children, **({} if self.shortcut is None else {"shortcut": self.shortcut})}

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        steps = {name: layer for name, layer in children.items() if name != "shortcut"}
        body = Sequential(**steps) if type(self.body) is Sequential else steps["body"]
        return dataclasses.replace(self, body=body, shortcut=children.get("shortcut"))

    def connect(self, x: Tree, run: Run) -> Tree:
        body = self._steps.connect(x, run)
        return jax.tree.map(self._add, body, x if self.shortcut is None else run("shortcut", x))

    @staticmethod
    def _add(body: Array, shortcut: Array) -> Array:
        if body.shape != shortcut.shape:
            raise ShapeError(
                f"got {body.shape} from the body but needs the shortcut's shape, {shortcut.shape}. "
                f"Pass a shortcut that matches, such as nn.Conv({body.shape[-1]}, 1) with the body's stride."
            )
        return body + shortcut


@dataclasses.dataclass(frozen=True)
class Lambda(Layer):
    """Any function of the input, as a layer."""

    fn: Callable[[Tree], Tree]

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        return self.fn(jax.tree.map(jnp.asarray, x)), state


def kind(layer_class: type) -> str:
    """The name of a class of layers in paths and files: `BatchNorm` is `batch_norm`, `ReLU` is `relu`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", layer_class.__name__).lower()


def _name(layers: Sequence[Layer], named: Mapping[str, Layer]) -> Named:
    for layer in (*layers, *named.values()):
        if isinstance(layer, type) or not (hasattr(layer, "init") and hasattr(layer, "apply")):
            raise JaxcnnError(
                f"{layer!r} is not a layer. Call a class, as in nn.ReLU(); unpack a list, as in "
                "nn.Sequential(*layers); and wrap a function in nn.Lambda."
            )
    counts: collections.Counter[str] = collections.Counter()
    result = {}
    for layer in layers:
        prefix = kind(type(layer))
        result[f"{prefix}{counts[prefix]}"] = layer
        counts[prefix] += 1
    for name in named:
        if name in result or not name or "/" in name:
            raise JaxcnnError(f"a layer cannot be named {name!r}: a name is unique and has no '/'.")
    return (*result.items(), *named.items())
