"""Layers made of layers."""

import collections
import contextlib
import dataclasses
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.nn.layer import BuiltIn, Layer, Tree
from jaxcnn.ops.fusion import Chain

Named = tuple[tuple[str, Layer], ...]


class Combinator(BuiltIn):
    """A layer whose `connect` says how data flows through its children."""

    def connect(self, x: Chain, run: Callable[[str, Chain], Chain]) -> Chain:
        """The output, where `run(name, x)` applies a child."""
        raise NotImplementedError

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        inputs: dict[tuple[str, ...], tuple[Layer, jax.ShapeDtypeStruct]] = {}

        def walk(layer: Any, path: tuple[str, ...], key: Array, x: Chain) -> Chain:
            def run(name: str, x: Chain) -> Chain:
                with _inside(name):
                    return walk(layer.children[name], (*path, name), key, x)

            if not path or (_is_built_in(layer) and type(layer).create is Combinator.create):
                return layer.connect(x, run)
            inputs[path] = layer, x.type
            params, state = layer.init(key, x.type)
            return _extend(layer, params, state, x, False, key)[0]

        # One abstract pass finds each layer's input, and any mistake, before a weight is drawn.
        jax.eval_shape(lambda key, x: walk(self, (), key, Chain(x)).value(), key, x)
        trees: tuple[Tree, Tree] = {}, {}
        for path, (layer, example) in inputs.items():
            for tree, arrays in zip(trees, layer.init(_key_for("/".join(path), key), example), strict=True):
                if arrays:
                    for name in path[:-1]:
                        tree = tree.setdefault(name, {})
                    tree[path[-1]] = arrays
        return trees

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        children, new_state = self.children, {}

        def run(name: str, x: Chain) -> Chain:
            child = children[name]
            child_key = _key_for(name, key) if key is not None and _may_be_random(child) else None
            with _inside(name):
                x, child_state = _extend(
                    child, params.get(name, {}), state.get(name, {}), x, train, child_key
                )
            if child_state:
                new_state[name] = child_state
            return x

        return self.connect(x, run), new_state


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Group(Combinator):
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
    """Layers in a row. Index it by name or position; a slice shares its parameters' names.

    >>> from jaxcnn import nn
    >>> model = nn.Sequential(nn.Conv(8, 3), nn.ReLU(), nn.GlobalAvgPool(), head=nn.Dense(10))
    >>> list(model.children)
    ['conv0', 'relu0', 'global_avg_pool0', 'head']
    >>> params, state = model.init(jax.random.key(0), (1, 28, 28, 1))
    >>> model[:-1].apply(params, state, jnp.ones((4, 28, 28, 1)))[0].shape
    (4, 8)
    """

    def connect(self, x: Chain, run: Callable[[str, Chain], Chain]) -> Chain:
        for name, _ in self.layers:
            x = run(name, x)
        return x

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(**dict(self.layers[index]))
        return self.children[index] if isinstance(index, str) else self.layers[index][1]


class Concat(_Group):
    """Branches that all see the input; their outputs are joined along the channels."""

    def connect(self, x: Chain, run: Callable[[str, Chain], Chain]) -> Chain:
        x = Chain(x.value())
        outputs = {name: run(name, x).value() for name, _ in self.layers}
        if len({y.shape[:-1] for y in outputs.values()}) != 1:
            shapes = {name: y.shape for name, y in outputs.items()}
            raise ShapeError(
                f"got {shapes} from the branches, but needs shapes that differ in the last axis alone. "
                'Give each branch the same stride and padding="same".'
            )
        return Chain(jnp.concatenate(list(outputs.values()), axis=-1))


@dataclasses.dataclass(frozen=True)
class Residual(Combinator):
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

    def connect(self, x: Chain, run: Callable[[str, Chain], Chain]) -> Chain:
        x = Chain(x.value())
        body = self._steps.connect(x, run)
        shortcut = x if self.shortcut is None else run("shortcut", x)
        if body.shape != shortcut.shape:
            raise ShapeError(
                f"got {body.shape} from the body but needs the shortcut's shape, {shortcut.shape}. "
                f"Pass a shortcut that matches, such as nn.Conv({body.shape[-1]}, 1) with the body's stride."
            )
        return body.add(shortcut.value())


@dataclasses.dataclass(frozen=True)
class Lambda(BuiltIn):
    """Any function of one array, as a layer."""

    fn: Callable[[Array], Array]

    def compute(self, params: Tree, x: Array) -> Array:
        return self.fn(x)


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


def _is_built_in(layer: Layer) -> bool:
    return type(layer).apply is BuiltIn.apply  # a subclass with its own `apply` is the user's


def _may_be_random(layer: Any) -> bool:
    return not _is_built_in(layer) or layer.random or any(map(_may_be_random, layer.children.values()))


def _key_for(name: str, key: Array) -> Array:
    # By name, so that adding a layer leaves the others' random numbers as they were.
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)


def _extend(
    layer: Any, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
) -> tuple[Chain, Tree]:
    if _is_built_in(layer):
        return layer.extend(params, state, x, train, key)
    y, state = layer.apply(params, state, x.value(), train=train, key=key)
    return Chain(y), state


@contextlib.contextmanager
def _inside(name: str) -> Iterator[None]:
    """Put a child's name on the operations it traces and the errors it raises."""
    try:
        with jax.named_scope(name):
            yield
    except JaxcnnError as error:
        error.path = (name, *error.path)
        raise
