"""What a layer is."""

import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import compiler
from jaxcnn.errors import ShapeError

Tree = Any  # a pytree of arrays; the built-in layers' weights are nested dicts
Example = Any  # an array, a `jax.ShapeDtypeStruct` or the shape of a float32 batch; or a pytree of those


class Layer:
    """Settings, and two pure functions over pytrees of arrays. A layer never holds an array.

    Your own layer is a frozen dataclass that defines `apply`, and `init` if it has weights or state:

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Gain(Layer):
    ...     start: float = 1.0
    ...
    ...     def init(self, key, x):
    ...         return {"gain": jnp.full((), self.start)}, {}
    ...
    ...     def apply(self, params, state, x, *, train=False, key=None):
    ...         return x * params["gain"], state

    Under a transform such as jit, the outermost layer's `apply` runs through `jaxcnn.accelerate`.
    """

    def __init_subclass__(cls) -> None:
        for name, wrap in {"init": _taking_shapes, "apply": compiler.when_traced}.items():
            if name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        """Make `(params, state)` for inputs like the batch `x`, of which only shape and dtype matter."""
        return {}, {}

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        """Return the output and the new state. `key` is needed only where something is random."""
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    @property
    def children(self) -> Mapping[str, Layer]:
        """The layers inside this one, under the names that their parameters have."""
        return {}

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        """This layer with other layers under the same names."""
        return self


def lists_to_tuples(layer: Any) -> None:
    """Settings given as lists would make a layer unhashable."""
    for name, value in vars(layer).items():
        object.__setattr__(layer, name, _tuples(value))


def _taking_shapes(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def wrapped(self: Layer, key: Array, x: Example, *args: Any, **options: Any) -> Any:
        x = jax.tree.map(lambda leaf: type_of(leaf) if _is_shape(leaf) else leaf, x, is_leaf=_is_shape)
        return init(self, key, x, *args, **options)

    return wrapped


class Weightless(Layer):
    """A layer that is a function of one array. Given a pytree, it applies to each array."""

    __post_init__ = lists_to_tuples

    def __call__(self, x: Array) -> Array:
        raise NotImplementedError

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        return jax.tree.map(lambda leaf: self(jnp.asarray(leaf)), x), state


def type_of(x: Example) -> Any:
    """The shape and dtype of each array of an example batch."""

    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        if _is_shape(leaf):
            return jax.ShapeDtypeStruct(tuple(leaf), jnp.float32)
        return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf))

    return jax.tree.map(one, x, is_leaf=_is_shape)


def single(x: Tree) -> Any:
    """The input of a layer whose weights fit one array."""
    if not hasattr(x, "shape"):
        raise ShapeError(
            f"got a {type(x).__name__} but needs one array. Pick or join its parts first, with nn.Lambda or "
            "in the `connect` of an nn.Composite."
        )
    return x


def require(arrays: Tree, *names: str) -> list[Any]:
    """The named entries of a layer's parameters or state."""
    if missing := [name for name in names if name not in arrays]:
        raise ShapeError(
            f"got {sorted(arrays) or 'no arrays'} but needs {missing}. "
            "Pass the params and the state that this model's init made, in that order."
        )
    return [arrays[name] for name in names]


def map_layers(function: Callable[[str, Layer], Layer], model: Layer, path: str = "") -> Layer:
    """A model with each layer replaced by `function(path, layer)`, inner layers first."""
    children = {
        name: map_layers(function, child, f"{path}/{name}".lstrip("/"))
        for name, child in getattr(model, "children", {}).items()
    }
    return function(path, model.with_children(children) if children else model)


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(n, Integral) for n in value)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) in (list, tuple) else value
