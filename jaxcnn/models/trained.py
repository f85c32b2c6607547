"""A model with everything that it needs to predict."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcnn import compiler, nn
from jaxcnn.checks import check_count
from jaxcnn.data import Heads, Preprocessing, SeveralInputs, Task, trees
from jaxcnn.data.task import numbered
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import batching, decoder, heads, masks, precision, storage
from jaxcnn.models.exchange import onnx
from jaxcnn.models.spec import layer_from_spec, layer_to_spec
from jaxcnn.models.weights import blank_weights, by_name, check_weights, example_for, fill
from jaxcnn.nn.layer import Tree

Outputs = Task | Sequence[str] | int | None  # a task, its classes or their number, or None for values
FORMATS = "jax", "onnx", "timm"
_OF_THE_TASK: Any = object()


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Trained:
    """A model, its weights, how inputs are prepared, and the task that says what its outputs mean.

    `classes` is the task itself, or stands for one: names make a classifier (of pixels, if the model has
    outputs for each), and None leaves the outputs as they are.
    """

    model: nn.Layer
    params: Tree
    state: Tree
    preprocessing: Preprocessing
    task: Task

    def __init__(
        self,
        model: nn.Layer,
        params: Tree,
        state: Tree,
        classes: Task | Sequence[str] | None = _OF_THE_TASK,
        preprocessing: Preprocessing | None = None,
        task: Task | None = None,
    ) -> None:
        if not isinstance(preprocessing, Preprocessing):
            raise JaxcnnError(
                "preprocessing must be a jaxcnn.data.Preprocessing. For inputs that need none, pass "
                'Preprocessing(shape_of_one_example, dtype="float32", white=None).'
            )
        if not isinstance(task, Task) and (task is not None or classes is _OF_THE_TASK):
            raise JaxcnnError("give the classes, or a jaxcnn.data.Task such as the data's own, data.task.")
        vars(self).update(model=model, params=params, state=state, preprocessing=preprocessing, task=task)
        if classes is not _OF_THE_TASK:
            named = self._task_for(classes)
            if task is None or isinstance(classes, Task) or named.classes != task.classes:
                vars(self)["task"] = named

    def __repr__(self) -> str:
        count = sum(map(np.size, jax.tree.leaves(self.params)))
        return f"Trained({count:,} parameters; {self.task.describe()}; {self.preprocessing.describe()})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # no programs

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class, or None if the task has none."""
        return self.task.classes

    @property
    def is_per_pixel(self) -> bool:
        """Whether the model's output is a map."""
        return heads.is_per_pixel(self.model, (self.params, self.state), example_for(self.preprocessing))

    def logits(self, images: Any, batch_size: int | None = None, *, dtype: DTypeLike = "float32") -> Any:
        """The outputs for a batch, one example, an image, a file or a folder, or a list of those.

        Pass inputs as they were before preprocessing. The result always has a batch axis. It is `predict`'s
        before any softmax or sigmoid, so values to regress on are in the user's units. The model computes in
        `dtype`, float32 or bfloat16, and the result is float32 either way.
        """
        return batching.joined(self.batches(images, batch_size, dtype=dtype))

    def predict(self, images: Any, batch_size: int | None = None, *, dtype: DTypeLike = "float32") -> Any:
        """Like `logits`, but the probability of each class, if there are classes."""
        return batching.joined(self.batches(images, batch_size, probabilities=True, dtype=dtype))

    def embed(self, images: Any, batch_size: int | None = None, *, dtype: DTypeLike = "float32") -> Any:
        """Like `logits`, but the features that go into the head."""
        return self._kept("_headless", lambda _: self.without_head()).logits(images, batch_size, dtype=dtype)

    def batches(
        self,
        images: Any,
        batch_size: int | None = None,
        *,
        probabilities: bool = False,
        dtype: DTypeLike = "float32",
    ) -> Iterator[Any]:
        """`logits` or `predict`, a batch at a time. Only that batch's inputs are read and held."""
        size = batching.size_for(batch_size, self.preprocessing.example())
        batches = batching.prepared(self.preprocessing, images, size, self._takes)
        return self._run(batches, size, precision.checked(dtype), probabilities)

    def masks(
        self,
        images: Any,
        *,
        tile: masks.Tile | None = None,
        overlap: float = 0.25,
        batch_size: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> list[np.ndarray]:
        """For each image or volume, the index of the class of every pixel, at that example's own size.

        The model sees all of it, resized as for `predict`. With `tile`, a side or one for each axis, it sees
        unscaled pieces of that size, `batch_size` at a time, which share `overlap` of it with the next.
        """
        if self.task.kind != "segmentation" or isinstance(self.preprocessing, SeveralInputs):
            raise JaxcnnError(
                f"masks come from a segmentation model with one input, and this is {self}. Use predict, "
                "or train the model that with_decoder makes."
            )
        steps, name = self.preprocessing.uncropped(), precision.checked(dtype)
        sides = None if tile is None else masks.tile_sides(tile, overlap, len(steps.shape) - 1)

        def logits_of(tiles: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            size = batching.size_for(batch_size, first := next(tiles))
            batches = map(np.stack, itertools.batched(itertools.chain([first], tiles), size, strict=False))
            return itertools.chain.from_iterable(self._run(batches, size, name))

        def mask_of(item: Any) -> np.ndarray:
            whole = steps.whole(item)
            if sides is not None:
                return masks.tiled(whole, sides, overlap, logits_of)
            batch = whole[None] if whole.shape == steps.shape else batching.prepare(steps, item, self._takes)
            return masks.labels_at(next(self._run([batch], 1, name))[0], whole.shape[:-1])

        return list(map(mask_of, batching.examples_of(images, steps)))

    def with_head(self, classes: Outputs, *, key: Array | None = None, outputs: int = 1) -> Self:
        """This model with a fresh last layer, for a task, the named classes or that many. The rest is shared.

        With `classes=None` the head is for regression, and has `outputs` outputs.
        """
        task = self._new_task(classes, outputs)
        if task.kind == "segmentation" and not self.is_per_pixel:
            raise JaxcnnError("this model has no outputs for each pixel. For masks, use with_decoder.")
        model, params = heads.with_head(
            self.model,
            (self.params, self.state),
            example_for(self.preprocessing),
            task.outputs,
            key,
            has_head=self.classes is not None,
        )
        return dataclasses.replace(self, model=model, params=params, task=task)

    def without_head(self) -> Self:
        """The model of features alone that `embed` runs. It can be saved, exported and given a new head."""
        if self.classes is None and not self.task.names and not heads.has_head(self.model):
            return self
        model, *weights = heads.without_head(self.model, (self.params, self.state), self.is_per_pixel)
        return type(self)(model, weights[0], weights[1], None, self.preprocessing)

    def with_decoder(
        self, classes: Outputs, *, key: Array | None = None, outputs: int = 1, width: int = decoder.WIDTH
    ) -> Self:
        """A U-Net with outputs for every pixel, whose backbone is this model less its pooling and head.

        The arguments are those of `with_head`. The decoder has `width` channels for each unit of stride.
        """
        task, steps = self._new_task(classes, outputs), self.preprocessing.uncropped()
        if task.classes and not isinstance(classes, Task):
            task = Task("segmentation", task.names)
        weights, x = (self.params, self.state), example_for(steps)
        model = decoder.around(self.model, weights, x, task.outputs, width)
        return type(self)(model, *heads.on_backbone(model, weights, x, key), task, steps)

    def with_preprocessing(self, **changes: Any) -> Self:
        """This model with other settings for its inputs, such as `shape` or `normalised_floats`."""
        known = [field.name for field in dataclasses.fields(self.preprocessing)]
        for name in changes.keys() - known:
            raise unknown("preprocessing setting", name, known)
        return dataclasses.replace(self, preprocessing=dataclasses.replace(self.preprocessing, **changes))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `load` reads. A model already there is replaced whole or not at all."""
        weights = self.params, self.state
        arrays = by_name(*(weights if self.task.names else heads.less_unused_head(self.model, weights)))
        check_weights(arrays, by_name(*blank_weights(self.model, self.preprocessing)), "params and state")
        description = {
            "preprocessing": self.preprocessing.to_dict(),
            "task": self.task.to_dict(),
            "model": layer_to_spec(self.model),
        }
        storage.write(storage.local_path(folder), description, arrays)

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the model for use without jaxcnn: by default as ONNX if the name ends in `.onnx`.

        "jax" is a `jax.export` artifact for CPU, CUDA and TPU. It and "onnx" hold the weights and the
        normalisation, take any number of examples of the preprocessing's shape and dtype, and give what
        `logits` does. "timm" is a folder that timm loads, for a model of one of its architectures.
        """
        path = storage.local_path(path)
        format = (format or ("onnx" if path.suffix.lower() == ".onnx" else "jax")).lower()
        if format not in FORMATS:
            raise unknown("format", format, FORMATS)
        if format == "timm":
            from jaxcnn.models.exchange import to_timm  # which imports this file

            to_timm.write(self, path)
            return
        params, state = jax.device_get((self.params, self.state))  # so that the artifact names no device
        logits = jax.jit(lambda images: self._forward(params, state, images)[0])
        batch = self.preprocessing.example(*jax.export.symbolic_shape("batch"))
        content: bytes | bytearray
        if format == "jax":
            content = jax.export.export(logits, platforms=("cpu", "cuda", "tpu"))(batch).serialize()
        else:
            facts = {
                "task": self.task.to_dict(),
                "classes": self.classes,
                "preprocessing": self.preprocessing.to_dict(),
            }
            content = onnx.serialised(logits, batch, {name: json.dumps(fact) for name, fact in facts.items()})
        storage.replace_file(path, content)

    def _task_for(self, classes: Outputs) -> Task:
        """The task that these classes stand for. A model keeps its kind of task where it can."""
        if classes is None or isinstance(classes, Task):
            return classes or Task("regression")
        names: Any = numbered(int(classes)) if isinstance(classes, Integral) else classes
        if self.task is not None and self.task.classes:
            return Task(self.task.kind, names)
        return Task("segmentation" if self.is_per_pixel else "classification", names)

    def _new_task(self, classes: Outputs, outputs: int) -> Task:
        """The task of a fresh head. Its values are named, so that `fit` will standardise them."""
        if isinstance(task := self._task_for(classes), Heads):
            raise JaxcnnError("this task has several heads. Build them yourself, with nn.Composite.")
        check_count("outputs", outputs)
        return task if task.names else Task("regression", tuple(f"output{i}" for i in range(outputs)))

    def _takes(self, preprocessing: Preprocessing) -> bool:
        try:
            jax.eval_shape(functools.partial(self._compiled(), dtype="float32"), preprocessing.example())
        except JaxcnnError, TypeError:  # JAX's own error for shapes that do not match
            return False
        return True

    def _run(
        self, batches: Iterable[Any], most: int, dtype: str, probabilities: bool = False
    ) -> Iterator[Any]:
        """The outputs for prepared batches of at most that many examples."""
        size, forward = 0, self._compiled()
        for batch in batches:
            count = trees.count(batch)
            # Padding to the last size, or to a power of two, keeps compilations few.
            size = max(size, min(most, 1 << max(count - 1, 0).bit_length()))
            outputs = forward(trees.padded(batch, size), dtype=dtype)[probabilities]
            yield trees.take(jax.tree.map(np.asarray, outputs), slice(count))

    def _compiled(self) -> Any:
        """`_forward` for the weights. On the CPU it closes over them, so that they are packed once."""

        def make(weights: tuple[Tree, Tree]) -> Any:
            weights, jit = jax.device_put(weights), functools.partial(jax.jit, static_argnames="dtype")
            if jax.default_backend() == "cpu":
                return jit(functools.partial(self._forward, *weights))
            return functools.partial(jit(self._forward), *weights)  # an older JAX would compile them in

        return self._kept("_program", make)

    def _kept(self, name: str, make: Callable[[tuple[Tree, Tree]], Any]) -> Any:
        """What `make` gives for the weights. It is made again if one of them has changed."""
        leaves, (old, made) = (
            jax.tree.leaves(weights := (self.params, self.state)),
            vars(self).get(name, ([], None)),
        )
        if made is None or len(old) != len(leaves) or not all(map(_is_unchanged, old, leaves, strict=True)):
            copies = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
            vars(self)[name] = copies, (made := make(weights))
        return made

    def _forward(self, params: Tree, state: Tree, batch: Any, dtype: str = "float32") -> tuple[Any, Any]:
        """What `logits` and `predict` give."""
        model, x = precision.computing_in(dtype, self.model), self.preprocessing.normalise(batch)
        outputs = compiler.with_logits(lambda: model.apply(params, state, x, train=False, key=None)[0])
        decoded = self.task.decode(self.task.logits(outputs))
        parts = [
            raw if task.classes else value for _, task, raw, value in self.task.parts(outputs.values, decoded)
        ]
        return trees.rebuilt(getattr(self.task, "heads", self.task), parts), decoded


def _is_unchanged(old: Any, new: Any) -> bool:
    """A JAX array cannot be written to. A NumPy array can, so it is compared with a copy."""
    return old is new or (isinstance(new, np.ndarray) and np.array_equal(old, new, equal_nan=True))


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
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        if description["version"] == 1:  # it has the classes alone, and the model shows if they are of pixels
            task: Any = tuple(description["classes"] or ()) or None
        else:
            task = Task.from_dict(description["task"])
        model = layer_from_spec(description["model"], layers) if model is None else model
    params, state = fill(blank_weights(model, preprocessing), arrays, f"the weights in {path}")
    return Trained(model, params, state, task, preprocessing)
