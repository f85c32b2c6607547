"""The preprocessing of a model that has several inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxcnn.data import trees
from jaxcnn.data.preprocessing import Preprocessing
from jaxcnn.errors import JaxcnnError, ShapeError


@dataclasses.dataclass(frozen=True)
class SeveralInputs(Preprocessing):
    """A `Preprocessing` for each part of a dict or a tuple of inputs. It has no `shape` of its own."""

    shape: tuple[int, ...] = ()
    parts: Any = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        leaves = jax.tree.leaves(self.parts)
        if not leaves or not all(type(leaf) is Preprocessing for leaf in leaves):
            raise JaxcnnError(f"parts must be a dict or a tuple of preprocessings, got {self.parts!r}.")

    def __repr__(self) -> str:
        return f"SeveralInputs(parts={self.parts})"

    def _each(self, method: Callable[..., Any], inputs: Any) -> Any:
        given = trees.matching(self.parts, inputs, "inputs")
        return trees.rebuilt(self.parts, map(method, jax.tree.leaves(self.parts), given, strict=True))

    def prepare(self, inputs: Any) -> Any:
        batch = self._each(Preprocessing.prepare, inputs)
        if len(set(counts := list(map(len, jax.tree.leaves(batch))))) > 1:
            raise ShapeError(f"each of the inputs needs the same number of examples, got {counts}.")
        return batch

    def normalise(self, batch: Any) -> Any:
        return self._each(Preprocessing.normalise, batch)

    def example(self, batch: Any = 1) -> Any:
        return jax.tree.map(lambda part: part.example(batch), self.parts)

    def uncropped(self) -> Self:
        return dataclasses.replace(self, parts=jax.tree.map(Preprocessing.uncropped, self.parts))

    def describe(self) -> str:
        return ", ".join(
            f"{name}: {part.describe()}" for name, part in trees.named_leaves(self.parts).items()
        )

    def to_dict(self) -> dict[str, Any]:
        return trees.to_json(self.parts)
