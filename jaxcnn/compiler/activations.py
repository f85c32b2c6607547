"""Recognising activations, however they are spelt."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.compiler.algebra import Formula, Unknown, formula_of, is_arithmetic
from jaxcnn.compiler.constants import number
from jaxcnn.compiler.graph import Graph, Node, Value, ancestors, call, run
from jaxcnn.ops.activations import FUNCTIONS, Activation
from jaxcnn.ops.epilogue import Epilogue

Spellings = list[tuple[Callable[[Any], Any], Activation]]

# Each stands for all that have its normal form. The derivative at a kink is part of the meaning.
SPELLINGS: Spellings = [
    *((function, Activation(name)) for name, function in FUNCTIONS.items() if name != "identity"),
    (lambda x: jnp.maximum(x, 0), Activation("relu", at_zero=0.5)),
    (lambda x: jnp.clip(x, 0, 6), Activation("relu6", at_zero=0.5, at_six=0.5)),
    (lambda x: jnp.minimum(jax.nn.relu(x), 6), Activation("relu6", at_six=0.5)),
    (lambda x: 1 / (1 + jnp.exp(-x)), Activation("sigmoid")),
    (lambda x: x / (1 + jnp.exp(-x)), Activation("silu")),
]


def _leaky(slope: float) -> Spellings:
    return [
        (lambda x: jnp.where(x > 0, x, slope * x), Activation("leaky_relu", slope)),
        (lambda x: jnp.where(x >= 0, x, slope * x), Activation("leaky_relu", slope, at_zero=1)),
        (lambda x: jnp.where(x < 0, slope * x, x), Activation("leaky_relu", slope, at_zero=1)),
        (lambda x: jnp.maximum(x, slope * x), Activation("leaky_relu", slope, at_zero=(1 + slope) / 2)),
    ]


_CURVED = {"erf", "erfc", "exp", "logistic", "max", "relu", "relu6", "select_n", "tanh"}
_LONGEST = 14  # operations in a spelling
_VECTOR = jax.ShapeDtypeStruct((2,), jnp.float32)


def rectifier(node: Node, seen: dict[Any, Any]) -> Value | None:
    """JAX's own ReLU and ReLU6, known by their custom derivatives too: a user's may differ in that alone."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    if node.equation not in seen:  # the calls of one jitted function share it
        seen[node.equation] = None
        with contextlib.suppress(Unknown):
            known = _rectifiers().get(_normal_form(Graph.of(node.params["call_jaxpr"])))
            if known and _derivative(node) == known[1]:
                seen[node.equation] = known[0]
    return seen[node.equation] and call(seen[node.equation], node.inputs[0])


def activation(node: Node) -> Value | None:
    """The longest run of arithmetic on one feature map that is an activation."""
    root = node.output
    if not root.is_map or not is_arithmetic(root) or not jnp.issubdtype(root.dtype, jnp.floating):
        return None
    visited: list[Node] = []

    def is_within(inner: Node) -> bool:
        fits = len(visited) < _LONGEST and is_arithmetic(inner.output) and inner.output.shape == root.shape
        if fits := fits and all(v.shape == root.shape or number(v) is not None for v in inner.inputs):
            visited.append(inner)
        return fits

    region = ancestors([root], is_within)
    if not (names := {inner.name for inner in region}) & _CURVED:
        return None
    operands = {value: number(value) for inner in region for value in inner.inputs}
    slopes = {c for c in operands.values() if c and 0 < c < 1} if names & {"select_n", "max"} else set()
    for x in (value for value, c in operands.items() if c is None and value.dtype == root.dtype):
        with contextlib.suppress(Unknown):
            key = formula_of(root, {x: Formula.atom("x", 0)}.get).key
            for slope in None, *slopes:
                if found := _table(slope, root.dtype if root.dtype.itemsize == 2 else _VECTOR.dtype).get(key):
                    return call(Epilogue(activation=found), x)
    return None


def _normal_form(graph: Graph) -> Hashable:
    atoms = {value: Formula.atom("x", index) for index, value in enumerate(graph.inputs)}
    return formula_of(graph.outputs[0], atoms.get).key


def _graph(function: Callable[..., Any], *types: Any) -> Graph:
    return Graph.of(jax.make_jaxpr(function)(*types))


@functools.cache
def _table(slope: float | None, dtype: Any) -> dict[Hashable, Activation]:
    """The spellings' constants are rounded to the dtype, as a program's are."""
    table = {}
    for function, meaning in SPELLINGS if slope is None else _leaky(slope):
        graph = _graph(function, _VECTOR.update(dtype=dtype))
        graph.rewrite([functools.partial(rectifier, seen={})])
        table[_normal_form(graph)] = meaning
    return table


@functools.cache
def _rectifiers() -> dict[Hashable, tuple[Any, Hashable]]:
    nodes = {function: _graph(function, _VECTOR).nodes[0] for function in (jax.nn.relu, jax.nn.relu6)}
    return {_normal_form(Graph.of(n.params["call_jaxpr"])): (f, _derivative(n)) for f, n in nodes.items()}


def _derivative(node: Node) -> Hashable:
    def tangent(x: Any, change: Any) -> Any:
        return jax.jvp(lambda x: run(node.op, node.params, x)[0], (x,), (change,))[1]

    return _normal_form(_graph(tangent, *node.params["call_jaxpr"].in_avals * 2))
