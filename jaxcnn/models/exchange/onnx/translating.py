"""From a traced program to ONNX's operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxcnn.compiler import activations
from jaxcnn.compiler.graph import CALLS, Graph, Node, Value, called, with_results
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.exchange.onnx import arithmetic, layers, moving, recurrent
from jaxcnn.models.exchange.onnx.values import (
    Lacking,
    Operator,
    arranged,
    broadcast,
    constant,
    is_known,
    is_static,
    placeholder,
)
from jaxcnn.ops.primitive import Op

_IN_NUMPY = "broadcast_in_dim", "reshape", "transpose"  # their rules take constants, and compile nothing


def translated(program: Any, inputs: Sequence[Value]) -> list[Value]:
    """The results of a jaxpr for these inputs."""
    graph = Graph.of(program)
    _recognise_activations(graph)
    found = dict(zip(graph.inputs, inputs, strict=True))

    def read(value: Value) -> Value:
        return found[value] if value in found else constant(value.constant, value.dtype)

    for node in graph.nodes:
        if node.outputs:  # what is left prints or checks
            results = _results(node, list(map(read, node.inputs)))
            for old, new in zip(
                node.outputs, [results] if isinstance(results, Value) else results, strict=True
            ):
                found[old], new.uses = new, max(new.uses, old.uses)
    return list(map(read, graph.outputs))


def _recognise_activations(graph: Graph) -> None:
    for node in graph.nodes:
        for value in node.outputs:
            value.is_map = not is_static(value.shape)
    graph.rewrite([functools.partial(activations.rectifier, seen={})])
    graph.rewrite([activations.activation], backwards=True)


def _results(node: Node, operands: list[Value]) -> Value | Sequence[Value]:
    """By working them out, by the operation's rule, or by its definition: whichever applies first."""
    if all(0 in value.shape for value in node.outputs):
        return [broadcast(constant(0, value.dtype), value.shape) for value in node.outputs]
    name, params = node.name, node.params
    if isinstance(node.op, Op):
        name, params = type(node.op).__name__, {"op": node.op}
    elif _is_constant(node, operands):
        pairs = zip(node.inputs, operands, strict=True)
        arrays = [
            new.constant if new.dtype == old.dtype else new.constant.astype(old.dtype) for old, new in pairs
        ]
        return list(map(constant, node.run(*arrays)))
    try:
        if name in RULES and (results := RULES[name](node.output, *operands, **params)):
            return results
        if name in CALLS:
            return translated(called(params), operands)
        if isinstance(params.get("op"), Op):
            return _defined(params["op"].define_for_cpu, node, operands)
        if name in arithmetic.DEFINITIONS:
            return _defined(functools.partial(arithmetic.DEFINITIONS[name], **params), node, operands)
        raise Lacking
    except Lacking as case:
        place = source_info_util.summarize(node.equation.source_info) if node.equation else ""
        raise JaxcnnError(
            f"the ONNX export lacks the operation {' '.join([repr(name), *case.args])}"
            f"{f', which {place} uses' if place else ''}. Write that step with other operations, or export "
            "a JAX artifact, which has them all."
        ) from None


def _is_constant(node: Node, operands: list[Value]) -> bool:
    if node.name in _IN_NUMPY and isinstance(node.output.dtype, np.dtype):
        return False
    is_fixed = node.name != "dim_as_value" and all(is_static(v.shape) for v in node.outputs)
    return is_fixed and is_known(*operands) and not node.has_effects


def _defined(function: Callable[..., Any], node: Node, operands: list[Value]) -> list[Value]:
    types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in node.inputs]
    return translated(jax.make_jaxpr(function)(*types), operands)


def scan(out: Value, *operands: Value, jaxpr: Any, length: int, reverse: bool, **_: Any) -> list[Value]:
    """ONNX's `Scan`. What the loop reads but does not change is carried too, unless it is a constant."""
    if results := recurrent.lstm(operands, jaxpr, reverse):
        return results
    body = getattr(jaxpr, "jaxpr", jaxpr)
    steps = [placeholder(var.aval) for var in body.invars]
    # An array that is scanned, or stacked, has one more axis outside the loop.
    kept = sum(inner.ndim == outer.ndim for inner, outer in zip(steps, operands, strict=True))
    carried = sum(var.aval.ndim == outer.ndim for var, outer in zip(body.outvars, out.siblings, strict=True))
    fixed = [index for index in range(kept - carried) if not is_known(operands[index])]
    results = translated(
        jaxpr, [v if i < kept - carried and i not in fixed else steps[i] for i, v in enumerate(operands)]
    )
    pairs = [(steps[i], arranged(operands[i])) for i in (*fixed, *range(kept - carried, len(steps)))]
    if kept == len(steps):  # a counter, since ONNX takes the length from what is scanned
        pairs.append((Value((), np.dtype("int64")), constant(np.arange(length), np.int64)))
    inputs, outer = map(list, zip(*pairs, strict=True))
    count = len(inputs) - len(fixed) - carried
    settings = {
        "body": Graph(inputs, [*inputs[: len(fixed)], *map(arranged, results)], []),
        "num_scan_inputs": count,
        "scan_input_directions": [int(reverse)] * count,
        "scan_output_directions": [int(reverse)] * (len(results) - carried) or None,
    }
    types = map(placeholder, [*outer[: len(fixed)], *out.siblings])
    return with_results(Node(Operator("Scan"), outer, settings), types).siblings[len(fixed) :]


RULES = arithmetic.RULES | moving.RULES | layers.RULES | {"scan": scan}
