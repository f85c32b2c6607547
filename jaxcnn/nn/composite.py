"""A layer made of layers, wired in any way."""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
from jax import Array

from jaxcnn import compiler
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.nn.layer import Example, Layer, Tree, lists_to_tuples, type_of

Run = Callable[[str, Tree], Tree]
Path = tuple[str, ...]


class Composite(Layer):
    """A layer whose `connect` says how data flows through its `children`.

    Those are the fields that hold layers; a tuple of them, `blocks`, gives `blocks0`, `blocks1` and so on.
    A child that runs twice shares its weights, threads its state and gets a new key.

    >>> from jaxcnn import nn
    >>> @dataclasses.dataclass(frozen=True)
    ... class Siamese(nn.Composite):
    ...     encoder: nn.Layer
    ...     head: nn.Layer
    ...
    ...     def connect(self, x, run):
    ...         return run("head", abs(run("encoder", x["left"]) - run("encoder", x["right"])))
    >>> model = Siamese(nn.Dense(4), nn.Dense(1))
    >>> params, _ = model.init(jax.random.key(0), {"left": (1, 3), "right": (1, 3)})
    >>> list(params)
    ['encoder', 'head']
    """

    __post_init__ = lists_to_tuples

    def connect(self, x: Tree, run: Run) -> Tree:
        """The output, where `run(name, x)` applies a child, or the layer at a path such as "stem/conv"."""
        raise NotImplementedError(f"{type(self).__name__} must define connect")

    @property
    def children(self) -> Mapping[str, Layer]:
        return {name: layer for group in self._fields().values() for name, layer in group.items()}

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        changes = {
            field: children[field] if field in group else tuple(children[name] for name in group)
            for field, group in self._fields().items()
        }
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _fields(self) -> dict[str, dict[str, Layer]]:
        """For each field that holds layers, those by name."""
        fields = {}
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                fields[name] = {name: value}
            elif isinstance(value, tuple | list) and value and all(isinstance(v, Layer) for v in value):
                fields[name] = {f"{name}{index}": layer for index, layer in enumerate(value)}
        return fields

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        inputs: dict[Path, tuple[Layer, Example]] = {}

        def walk(layer: Any, path: Path, key: Array, x: Tree) -> Tree:
            def run(name: str, x: Tree) -> Tree:
                with _inside(layer, name) as (names, child):
                    return walk(child, path + names, key, x)

            if not path or (type(layer).init, type(layer).apply) == (Composite.init, Composite.apply):
                return layer.connect(x, run)
            _, example = inputs.setdefault(path, (layer, type_of(x)))
            return layer.apply(*layer.init(key, example), x, train=False, key=key)[0]

        # One abstract pass finds each layer's input, and any mistake, before a weight is drawn.
        jax.eval_shape(compiler.as_written(lambda key, x: walk(self, (), key, x)), key, type_of(x))
        params: Tree = {}
        state: Tree = {}
        for path, (layer, example) in inputs.items():
            own_params, own_state = layer.init(_key_for("/".join(path), key), example)
            params, state = _put(params, path, own_params), _put(state, path, own_state)
        return params, state

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        state = {name: state[name] for name in self.children if name in state}  # a slice drops the rest
        runs: collections.Counter[str] = collections.Counter()

        def run(name: str, x: Tree) -> Tree:
            nonlocal state
            with _inside(self, name) as (names, child):
                child_key = key
                for part in () if key is None else (*names, *[f"/{runs[name]}"] * bool(runs[name])):
                    child_key = _key_for(part, child_key)
                runs[name] += 1
                y, own = child.apply(_get(params, names), _get(state, names), x, train=train, key=child_key)
            state = _put(state, names, own)
            return y

        return self.connect(x, run), state


def _get(tree: Tree, path: Path) -> Tree:
    return _get(tree.get(path[0], {}), path[1:]) if path else tree


def _put(tree: Tree, path: Path, part: Tree) -> Tree:
    """A copy of nested dicts with `part` at the path. A layer without arrays gets no entry."""
    if part is None or (isinstance(part, dict) and not part):
        return tree
    return tree | {path[0]: _put(tree.get(path[0], {}), path[1:], part)} if path else part


def _key_for(name: str, key: Any) -> Array:
    # By name, so that adding a layer leaves the others' random numbers as they were.
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)


@contextlib.contextmanager
def _inside(layer: Any, path: str) -> Iterator[tuple[Path, Any]]:
    """Find the layer at a path, and put that path on the operations it traces and the errors it raises."""
    names = tuple(path.split("/"))
    for name in names:
        if name not in (children := layer.children):
            raise unknown("child layer", name, children)
        layer = children[name]
    try:
        with jax.named_scope(path):
            yield names, layer
    except JaxcnnError as error:
        error.path = (*names, *error.path)
        raise
