"""A model with everything that it needs to predict."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn import nn
from jaxcnn.checks import check_count
from jaxcnn.data import Preprocessing
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import storage
from jaxcnn.models.batching import prepared
from jaxcnn.models.spec import layer_from_spec, layer_to_spec
from jaxcnn.models.weights import blank_weights, by_name, check_weights, example_for, fill
from jaxcnn.nn.activations import gives_probabilities
from jaxcnn.nn.layer import Tree
from jaxcnn.nn.linear import Weighted

_VALUES_PER_BATCH = 16 * 224 * 224 * 3


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """A model, its weights, the name of each output (None for regression) and how inputs are prepared."""

    model: nn.Layer
    params: Tree
    state: Tree
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        if not isinstance(self.preprocessing, Preprocessing):
            raise JaxcnnError(
                "preprocessing must be a jaxcnn.data.Preprocessing. For inputs that need none, pass "
                'Preprocessing(shape_of_one_example, dtype="float32", white=None).'
            )
        if isinstance(self.classes, str):
            raise JaxcnnError(f"classes={self.classes!r} must be a list of names, one for each output.")
        if self.classes is not None:
            object.__setattr__(self, "classes", tuple(map(str, self.classes)))

    def __repr__(self) -> str:
        count = sum(map(np.size, jax.tree.leaves(self.params)))
        task = "no" if self.classes is None else len(self.classes)
        return f"Trained({count:,} parameters, {task} classes, inputs of shape {self.preprocessing.shape})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # no programs

    def logits(self, images: Any, batch_size: int | None = None) -> np.ndarray:
        """The raw outputs for a batch, one example, an image, a file or a folder, or a list of those.

        Pass inputs as they were before preprocessing. The result always has a batch axis.
        """
        return np.concatenate(list(self.batches(images, batch_size)))

    def predict(self, images: Any, batch_size: int | None = None) -> np.ndarray:
        """Like `logits`, but the probability of each class, if there are classes."""
        return np.concatenate(list(self.batches(images, batch_size, probabilities=True)))

    def batches(
        self, images: Any, batch_size: int | None = None, *, probabilities: bool = False
    ) -> Iterator[np.ndarray]:
        """`logits` or `predict`, a batch at a time. Only that batch's inputs are read and held."""
        if batch_size is None:
            batch_size = min(256, max(1, _VALUES_PER_BATCH // math.prod(self.preprocessing.shape)))
        check_count("batch_size", batch_size)
        weights, size = jax.device_put((self.params, self.state)), 0
        for batch in prepared(self.preprocessing, images, batch_size):
            # Padding to the last size, or to a power of two, keeps compilations few.
            size = max(size, min(batch_size, 1 << max(len(batch) - 1, 0).bit_length()))
            padded = np.pad(batch, [(0, size - len(batch))] + [(0, 0)] * (batch.ndim - 1))
            logits, predictions = self._compiled(*weights, padded)
            yield np.asarray(predictions if probabilities else logits)[: len(batch)]

    def with_head(
        self, classes: Sequence[str] | int | None, *, key: Array | None = None, outputs: int = 1
    ) -> Self:
        """This model with a fresh last layer, for the named classes or that many. The rest is shared.

        With `classes=None` the head is for regression, and has `outputs` outputs.
        """
        names: Any = range(classes) if isinstance(classes, Integral) else classes
        if not isinstance(self.model, nn.Sequential):
            raise JaxcnnError("only a Sequential has a head to replace. Build the new model by hand.")
        body, (name, old) = self.model[:-1], self.model.layers[-1]
        if not isinstance(old, Weighted):
            if self.classes is not None or "head" in self.model.children:
                raise JaxcnnError(
                    f"the last layer, {name}, must be a Dense or a Conv. Remove what follows it."
                )
            body, name, old = self.model, "head", nn.Dense(1)  # a model of features alone
        head = dataclasses.replace(old, features=outputs if names is None else len(names))
        features, _ = jax.eval_shape(body.apply, self.params, self.state, example_for(self.preprocessing))
        weights, _ = head.init(jax.random.key(0) if key is None else key, features)
        model = nn.Sequential(**body.children, **{name: head})
        return dataclasses.replace(self, model=model, params={**self.params, name: weights}, classes=names)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `load` reads. A model already there is replaced whole or not at all."""
        arrays = by_name(self.params, self.state)
        check_weights(arrays, by_name(*blank_weights(self.model, self.preprocessing)), "params and state")
        description = {
            "preprocessing": self.preprocessing.to_dict(),
            "classes": self.classes,
            "model": layer_to_spec(self.model),
        }
        storage.write(storage.local_path(folder), description, arrays)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a `jax.export` artifact for CPU, CUDA and TPU, which runs without jaxcnn.

        It holds the weights and the normalisation. It takes any number of examples of the preprocessing's
        shape and dtype, and gives their logits.
        """
        path = storage.local_path(path)
        shape = *jax.export.symbolic_shape("batch"), *self.preprocessing.shape
        params, state = jax.device_get((self.params, self.state))  # so that the artifact names no device
        logits = jax.jit(lambda images: self._forward(params, state, images)[0])
        exported = jax.export.export(logits, platforms=("cpu", "cuda", "tpu"))(
            jax.ShapeDtypeStruct(shape, self.preprocessing.dtype)
        )
        storage.replace_file(path, exported.serialize())

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Array, Array]]:
        return jax.jit(self._forward)

    def _forward(self, params: Tree, state: Tree, batch: Array) -> tuple[Array, Array]:
        logits, _ = self.model.apply(
            params, state, self.preprocessing.normalise(batch), train=False, key=None
        )
        if self.classes is None:
            return logits, logits
        if logits.shape[-1] != len(self.classes):
            raise JaxcnnError(
                f"the model has {logits.shape[-1]} outputs but {len(self.classes)} classes. Name each output."
            )
        if gives_probabilities(self.model):
            return logits, logits
        return logits, jax.nn.softmax(logits.astype(jnp.float32))


def load(
    folder: str | os.PathLike[str], *, model: nn.Layer | None = None, layers: Iterable[type] = ()
) -> Trained:
    """Read a folder that `Trained.save` wrote. This runs no code from it, and the weights must fit exactly.

    Args:
        model: the model to use in place of the stored one; needed if that holds a function, as `Lambda` does.
        layers: the classes of your own layers, if the model has any.
    """
    path = storage.local_path(folder)
    description, arrays = storage.read(path)
    with storage.interpreting(path / storage.MANIFEST):
        preprocessing, classes = Preprocessing.from_dict(description["preprocessing"]), description["classes"]
        classes = classes and tuple(classes)
        model = layer_from_spec(description["model"], layers) if model is None else model
    params, state = fill(blank_weights(model, preprocessing), arrays, f"the weights in {path}")
    return Trained(model, params, state, classes, preprocessing)
