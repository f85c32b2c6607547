"""A table of a model's layers."""

import dataclasses
import math
from collections.abc import Iterator
from numbers import Integral, Number
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr

from jaxcnn import compiler, nn
from jaxcnn.analysis.fields import Field, Stride, receptive_fields
from jaxcnn.analysis.programs import MARK, multiply_adds
from jaxcnn.analysis.taps import Apply, tapped
from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.models import Trained
from jaxcnn.nn.layer import Example, Tree, type_of
from jaxcnn.text import html_table, text_table
from jaxcnn.window import Shape

_HEADER = ("layer", "type", "output", "parameters", "multiply-adds", "memory", "receptive field", "stride")


@dataclasses.dataclass(frozen=True)
class LayerSummary:
    """One layer, with those inside it. Figures are for the whole batch, in evaluation mode.

    Attributes:
        memory: the bytes of its output.
        multiply_adds: of convolutions and matrix products; None if their number depends on the data.
        receptive_field: along each spatial axis, the most input cells from the first to the last that one
            output cell depends on; or "whole input", or "unknown".
        stride: the input cells from one output cell to the next; None if there is no such grid.
    """

    path: str
    type: str
    output_shape: Shape
    parameters: int
    memory: int
    multiply_adds: int | None = None
    receptive_field: Field = "unknown"
    stride: Stride = None


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns: a table when printed or shown in Jupyter. `result[path]` is a layer's row.

    Attributes:
        layers: each layer, before those inside it.
        memory: the bytes of the outputs of the layers that hold no other.
        depth: the most names in a path that the table shows.
    """

    layers: tuple[LayerSummary, ...]
    parameters: int
    multiply_adds: int | None
    memory: int
    depth: int | None = None

    def __iter__(self) -> Iterator[LayerSummary]:
        return iter(self.layers)

    def __getitem__(self, path: str) -> LayerSummary:
        by_path = {layer.path: layer for layer in self.layers}
        if path not in by_path:
            raise unknown("layer", path, by_path)
        return by_path[path]

    def __repr__(self) -> str:
        return text_table(_HEADER, self._cells())

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._cells())

    def _cells(self) -> list[tuple[str, ...]]:
        rows = [
            (
                "  " * layer.path.count("/") + layer.path,
                layer.type,
                _sides(layer.output_shape),
                *_figures(layer),
                _sides(layer.receptive_field),
                _sides(layer.stride or "-"),
            )
            for layer in self.layers
            if layer.path.count("/") < (self.depth or math.inf)
        ]
        return [*rows, ("total", "", "", *_figures(self), "", "")]


def summary(model: nn.Layer | Trained, input_shape: Example = None, *, depth: int | None = None) -> Summary:
    """Each layer's output shape, parameters, multiply-adds, memory, receptive field and total stride.

    They are read off the traced program, so they hold for your own layers too, and no weight is allocated.

    Args:
        input_shape: of a batch, as for `init`. For a `Trained` it defaults to one example's.
        depth: print only the layers with at most this many names in their path.

    >>> table = summary(nn.Sequential(nn.Conv(8, 3, stride=2), nn.Conv(8, 3)), (1, 32, 32, 3))
    >>> table.parameters, table["conv1"].receptive_field, table["conv1"].stride
    (808, (7, 7), (2.0, 2.0))
    """
    if depth is not None:
        check_count("depth", depth)
    if isinstance(model, Trained):
        input_shape = (1, *model.preprocessing.shape) if input_shape is None else input_shape
        model = model.model
    x = _batch_type(input_shape)
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    program, rows = _trace(model, weights, x)
    costs, fields = multiply_adds(program), {}
    image = max(inputs := jax.tree.leaves(x), key=lambda leaf: (leaf.ndim, leaf.size))
    if image.ndim > 2:  # a larger batch has the same fields, and would only cost memory
        one = jax.tree.map(lambda leaf: leaf.update(shape=(1, *leaf.shape[1:])) if leaf.ndim else leaf, x)
        single = program if image.shape[0] == 1 else _trace(model, weights, one)[0]
        fields = receptive_fields(single, len(inputs), (1, *image.shape[1:]))
    whole, *layers = (
        dataclasses.replace(row, multiply_adds=costs[number], receptive_field=field, stride=stride)
        for number, row in sorted(rows.items())
        if number in costs
        for field, stride in [fields.get(number, ("unknown" if fields else "whole input", None))]
    )
    layers = layers or [whole]
    parents = {layer.path.rpartition("/")[0] for layer in layers if "/" in layer.path}
    memory = sum(layer.memory for layer in layers if layer.path not in parents)
    return Summary(tuple(layers), whole.parameters, whole.multiply_adds, memory, depth)


def _batch_type(example: Example) -> Any:
    parts = list(example.values()) if isinstance(example, dict) else example
    if isinstance(parts, tuple | list) and parts and not any(isinstance(part, Number) for part in parts):
        return type_of(example)  # several inputs
    shape: Any = getattr(example, "shape", example)
    is_shape = isinstance(shape, tuple | list) and all(isinstance(n, Integral) and int(n) > 0 for n in shape)
    if not is_shape or len(shape) < 2:
        raise JaxcnnError(f"input_shape={shape!r} must be the shape of a batch, such as (1, 28, 28, 1).")
    if len(shape) == 3 and min(shape[:2]) >= 16 and shape[0] == shape[1] and shape[2] in (1, 3):
        raise ShapeError(
            f"input_shape={shape} looks like one image, but needs a batch axis: pass {(1, *shape)}. "
            f"For sequences, pass {(1, *shape[1:])}."
        )
    return type_of(example)


def _trace(model: nn.Layer, weights: Any, x: Any) -> tuple[ClosedJaxpr, dict[int, LayerSummary]]:
    """The program, with a mark at the start and the end of each layer, and each layer's shapes by number."""
    rows: dict[int, Any] = {}

    def mark(path: str, layer: nn.Layer, params: Tree, apply: Apply, x: Array) -> tuple[Array, Tree]:
        rows[number := len(rows)] = None
        checkpoint_name(jax.tree.leaves(x)[0], f"{MARK}+{number}")
        y, state = apply(x)
        outputs = jax.tree.leaves(y)
        checkpoint_name(outputs[0], f"{MARK}-{number}")
        parameters = sum(array.size for array in jax.tree.leaves(params))
        memory = sum(array.size * array.dtype.itemsize for array in outputs)
        rows[number] = LayerSummary(path, type(layer).__name__, outputs[0].shape, parameters, memory)
        return y, state

    marked = tapped(model, mark)
    apply = compiler.as_written(lambda x, params, state: marked.apply(params, state, x)[0], inside_too=True)
    return jax.make_jaxpr(apply)(x, *weights), rows


def _figures(part: LayerSummary | Summary) -> tuple[str, str, str]:
    power = min(int(math.log10(max(part.memory, 1))) // 3, 3)
    memory = f"{part.memory / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"
    return (
        f"{part.parameters:,}",
        "unknown" if part.multiply_adds is None else f"{part.multiply_adds:,}",
        memory,
    )


def _sides(sizes: tuple[float, ...] | str) -> str:
    return sizes if isinstance(sizes, str) else "×".join(f"{round(size, 3):.10g}" for size in sizes)
