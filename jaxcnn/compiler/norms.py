"""Biases, scales, gates and the norms by channel, with no pattern for any library.

Any run of adds and multiplies by vectors of channels is one affine map. Any sum of such a map, or of the
product of two, follows from the moments of its input. What lies between the moments and the map is arithmetic
on short vectors, which stays as it was written, and which JAX differentiates.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.compiler.constants import number
from jaxcnn.compiler.graph import (
    ELEMENTWISE,
    Graph,
    Node,
    Value,
    ancestors,
    call,
    compact,
    is_op,
    reshaped,
    run,
    scalar,
    unshaped,
)
from jaxcnn.ops.convolution import Convolution
from jaxcnn.ops.epilogue import Affine, Epilogue, Given
from jaxcnn.ops.moments import Differentiable, Moments
from jaxcnn.ops.pooling import WindowSum

_ON_VECTORS = ELEMENTWISE - {"name"} | {"broadcast_in_dim", "reduce_sum", "reshape", "squeeze", "transpose"}


class Map(NamedTuple):
    """`(x - centre) * gain + bias`. Each vector is `(1 or batch, 1 or channels)`, or None."""

    x: Value
    centre: Value | None = None
    gain: Value | None = None
    bias: Value | None = None

    @property
    def vectors(self) -> list[Value]:
        return [vector for vector in self[1:] if vector is not None]

    @property
    def per_example(self) -> bool:
        return any(vector.shape[0] > 1 for vector in self.vectors)

    def plus(self, vector: Value) -> Map:
        return self._replace(bias=_plus(self.bias, vector))

    def times(self, vector: Value) -> Map:
        if self.gain is None:  # what was added goes first, as written, so that a large mean costs no digits
            return Map(self.x, self.bias and call(lax.neg, self.bias), vector)
        return self._replace(gain=_times(self.gain, vector), bias=self.bias and _times(self.bias, vector))


def _plus(a: Any, b: Any) -> Value:
    return call(lax.add, a, b) if a and b else a or b


def _times(a: Any, b: Any) -> Value:
    return call(lax.mul, a, b) if a and b else a or b


def _vector(value: Value, x: Value) -> Value | None:
    """An operand beside the feature map `x` as a vector of a `Map`, if it is one."""
    small = compact(value)
    if small.ndim == 0:
        return reshaped(small, (1, 1))
    has_cells = math.prod(x.shape[1:-1]) > 1
    if small.size == small.shape[0] * small.shape[-1] and (
        has_cells or (small.shape[0] == 1 and not small.is_map)
    ):
        return reshaped(small, (small.shape[0], small.shape[-1]))
    return None


def _step(value: Value) -> tuple[Value, Value | None, bool] | None:
    """The feature map and the vector that one operation combines, and whether the map comes first."""
    if not value.is_map or value.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return None
    if value.name == "neg":
        return value.inputs[0], None, True
    for side in {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,)}.get(value.name, ()):
        x, other = value.inputs[side], value.inputs[1 - side]
        if x.is_map and x.shape == value.shape and x.dtype == value.dtype and (vector := _vector(other, x)):
            return x, vector, side == 0
    return None


@dataclasses.dataclass
class Norms:
    """The rules, and what they have found in one graph."""

    graph: Graph
    # Each is by feature map, and by whether it is for each example.
    squared: dict[tuple[Value, bool], Moments] = dataclasses.field(default_factory=dict)
    moments: dict[tuple[Value, bool], Value] = dataclasses.field(default_factory=dict)

    def lift(self) -> None:
        self.graph.rewrite([_sum_of_sums])
        for node in self.graph.nodes:
            if (found := self._summed(node)) and len(found[0]) == 2:
                key, vectors = (found[0][0].x, found[1]), found[0][0].vectors
                is_centred = any(
                    n.name == "reduce_sum" for n in ancestors(vectors, lambda n: not n.output.is_map)
                )
                if is_centred or key not in self.squared:
                    self.squared[key] = Moments(per_example=found[1], about_zero=not is_centred)
        if self.squared:
            self.graph.rewrite([self.sum_from_moments])
        self.graph.rewrite([self.affine], backwards=True)

    def _map(self, value: Value, is_open: Any = lambda value: True) -> Map:
        """The value as a map of the feature map that is furthest back, by way of those that are open."""
        if (step := _step(value)) is None:
            return Map(value)
        (x, vector, is_first), one = step, reshaped(scalar(1, value.dtype), (1, 1))
        found = self._map(x, is_open)
        starts_anew = vector is not None and vector.shape[0] > 1 and not found.per_example
        if starts_anew or not (is_open(x) or (found.x, found.per_example) in self.moments):
            found = Map(x)
        if vector is None or (value.name == "sub" and not is_first):
            found = found.times(call(lax.neg, one))
        if vector is None:
            return found
        if value.name in ("mul", "div"):
            return found.times(vector if value.name == "mul" else call(lax.div, one, vector))
        return found.plus(call(lax.neg, vector) if value.name == "sub" and is_first else vector)

    def _summed(self, node: Node) -> tuple[list[Map], bool] | None:
        """The one or two maps whose product a node sums over the cells, and whether it keeps the batch."""
        if node.name != "reduce_sum" or not (x := node.inputs[0]).is_map or x.dtype != jnp.float32:
            return None
        kept = [axis for axis in range(x.ndim) if axis not in node.params["axes"]]
        if kept not in ([x.ndim - 1], [0, x.ndim - 1]) or len(kept) == x.ndim:
            return None
        factors, per_example = [x], len(kept) == 2 and x.shape[0] > 1
        if x.name == "square" or (x.name == "integer_pow" and x.params["y"] == 2):
            factors = x.inputs * 2
        elif x.name == "mul" and all(factor.is_map and factor.shape == x.shape for factor in x.inputs):
            factors = x.inputs
        maps = [self._map(factor) for factor in factors]
        maps = [m if m.per_example == per_example else Map(f) for m, f in zip(maps, factors, strict=True)]
        return (maps, per_example) if maps[0].x is maps[-1].x else None

    def sum_from_moments(self, node: Node) -> Value | None:
        """A sum over a feature map of which some node takes the squares."""
        if (found := self._summed(node)) is None or (key := (found[0][0].x, found[1])) not in self.squared:
            return None
        maps, x = found[0], key[0]
        if key not in self.moments:
            self.moments[key] = call(Differentiable(), x, *call(self.squared[key], x).siblings)
        mean, offset, variance = (
            reshaped(v, (v.size // x.shape[-1], x.shape[-1])) for v in self.moments[key].siblings
        )
        means = [
            _plus(_times(_plus(call(lax.sub, mean, m.centre) if m.centre else mean, offset), m.gain), m.bias)
            if m.gain
            else _plus(_plus(mean, m.bias), offset)
            for m in maps
        ]
        result = means[0]
        if len(maps) == 2:
            result = _plus(_times(*means), _times(_times(variance, maps[0].gain), maps[1].gain))
        return reshaped(_times(result, scalar(x.size // mean.size, x.dtype)), node.output.shape)

    def affine(self, node: Node) -> Value | None:
        """The longest run of affine steps whose arrays nothing else needs."""
        found = self._map(node.output, lambda value: value.uses == 1)
        x, vectors = found.x, found.vectors
        if not vectors:
            return None
        if is_op(x, WindowSum) and vectors == [found.gain] and (factor := number(vectors[0])) is not None:
            return call(dataclasses.replace(x.op, weight=x.op.weight * factor), x.inputs[0])
        moments = self.moments.get((x, found.per_example))
        if all(vector.size == 1 for vector in vectors) and not (moments or is_op(x, Convolution)):
            return None  # XLA can join this to its neighbours
        if not found.per_example:
            vectors = [reshaped(vector, vector.shape[1:]) for vector in vectors]
        affine: Affine = Given(*(vector is not None for vector in found[1:]))
        if moments:
            affine, vectors = _from_moments(affine, vectors, moments)
        return call(Epilogue(affine, found.per_example), x, *vectors)


def _sum_of_sums(node: Node) -> Value | None:
    """A sum over the batch of each example's sum, or mean, over its cells. vmap leaves those."""
    if (
        not node.name.startswith(("reduce_sum", "psum"))
        or tuple(node.params["axes"]) != (0,)
        or len(node.inputs) > 1
    ):
        return None
    part = node.inputs[0]
    divisor = number(part.inputs[1]) if part.name == "div" else 1
    inner = unshaped(part.inputs[0] if part.name == "div" else part)
    if inner.name != "reduce_sum" or not inner.inputs[0].is_map or not divisor or 0 in inner.params["axes"]:
        return None
    if inner.shape[0] != part.shape[0] or inner.dtype != jnp.float32:
        return None
    total = call(lax.reduce_sum, inner.inputs[0], axes=(0, *inner.params["axes"]))
    return reshaped(call(lax.div, total, scalar(divisor, total.dtype)), node.output.shape)


@dataclasses.dataclass(frozen=True)
class Traced(Affine):
    """A norm whose coefficients come from the user's own arithmetic on the moments and on other vectors.

    Each step is an op, its settings, and the places of its operands among the vectors and earlier results.
    """

    given: Given
    dtypes: tuple[Any, ...]  # of the vectors, which the kernels carry as floats
    steps: tuple[tuple[Any, tuple[Any, ...], tuple[int, ...]], ...]
    results: tuple[int, ...]
    name, measures, takes_any_batch = "norm", True, False

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        values = [vector.astype(dtype) for vector, dtype in zip(vectors, self.dtypes, strict=True)]
        for op, params, places in self.steps:
            values += run(op, dict(params), *(values[place] for place in places))
        return self.given.coefficients(*(values[place] for place in self.results))


def _from_moments(given: Any, vectors: list[Value], moments: Value) -> tuple[Affine, list[Value]]:
    """Move the arithmetic into the op, whose gradient can then take in that of the moments on the way."""

    def is_small(node: Node) -> bool:
        return node.name in _ON_VECTORS and not any(value.is_map for value in (node.output, *node.inputs))

    following, nodes = set(moments.siblings), []
    for node in ancestors(vectors, is_small):
        if following.intersection(node.inputs):
            following.add(node.output)
            nodes.append(node)
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *vectors])
    others = [value for value in read if value not in following]
    if not nodes or any(value.dtype not in (jnp.float32, bool) for value in others):
        return given, vectors
    places = {
        value: i for i, value in enumerate([*moments.siblings, *others, *(node.output for node in nodes)])
    }
    traced = Traced(
        given,
        tuple(value.dtype for value in (*moments.siblings, *others)),
        tuple((node.op, tuple(node.params.items()), tuple(places[v] for v in node.inputs)) for node in nodes),
        tuple(places[vector] for vector in vectors),
    )
    floats = [
        v if v.dtype != bool else call(lax.convert_element_type, v, new_dtype=jnp.float32) for v in others
    ]
    return traced, [*moments.inputs[1:], *floats]
