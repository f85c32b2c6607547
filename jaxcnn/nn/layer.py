"""What a layer is."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.errors import ShapeError
from jaxcnn.ops.fusion import Chain, without_rounding_on_cpu

Tree = dict[str, Any]  # nested dicts of arrays
Example = Any  # an array, a `jax.ShapeDtypeStruct`, or the shape of a float32 batch


class Layer:
    """Settings, and two pure functions over nested dicts of arrays. A layer never holds an array.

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
    """

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        """Make `(params, state)` for inputs like the batch `x`, of which only shape and dtype matter."""
        return {}, {}

    def apply(
        self, params: Tree, state: Tree, x: Array, *, train: bool = False, key: Array | None = None
    ) -> tuple[Array, Tree]:
        """Return the output and the new state. `key` is needed only where something is random."""
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    @property
    def children(self) -> Mapping[str, "Layer"]:
        """The layers inside this one, under the names that their parameters have."""
        return {}

    def with_children(self, children: Mapping[str, "Layer"]) -> Self:
        """This layer with other layers under the same names."""
        return self


class BuiltIn(Layer):
    """A layer that can join its neighbours: `extend` adds its work to a `Chain` and need not run it."""

    random: ClassVar[bool] = False  # deriving a key for every layer would slow tracing

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # lists would make the layer unhashable
            object.__setattr__(self, name, _tuples(value))

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return self.create(key, type_of(x))

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        """`init`, with the example reduced to its shape and dtype."""
        return {}, {}

    def apply(
        self, params: Tree, state: Tree, x: Array, *, train: bool = False, key: Array | None = None
    ) -> tuple[Array, Tree]:
        def run(x: Array) -> tuple[Array, Tree]:
            chain, new_state = self.extend(params, state, Chain(x), train, key)
            return chain.value(), new_state

        return without_rounding_on_cpu(run, jnp.asarray(x))

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        """`apply` on a chain. A layer without state or randomness may define `compute` instead."""
        return Chain(self.compute(params, x.value())), state

    def compute(self, params: Tree, x: Array) -> Array:
        """The output alone."""
        raise NotImplementedError(f"{type(self).__name__} must define compute or extend")


def type_of(x: Example) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an example batch."""
    if isinstance(x, tuple | list):
        return jax.ShapeDtypeStruct(tuple(x), jnp.float32)
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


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


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
