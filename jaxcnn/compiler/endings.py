"""Seeing through a model's last softmax or sigmoid, wherever it lies and however it is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxcnn.compiler.accelerating import run, trace
from jaxcnn.compiler.graph import Graph, Value, compact, reshaped, unshaped


class Outputs(NamedTuple):
    """Three pytrees of one structure.

    Attributes:
        endings: "softmax" or "sigmoid" where that is the last step to an output, and else "".
        logits: what goes into that step; without one, the output itself.
    """

    values: Any
    endings: Any
    logits: Any


def with_logits(function: Callable[[], Any]) -> Outputs:
    """What a function of no arguments gives, accelerated, and what it gives before any last squashing."""
    graph, finish = trace(function, inline_all=True)
    found, count = [_ending(value) for value in graph.outputs], len(graph.outputs)
    graph.add_outputs([logits for _, logits in found])
    results = run(graph)
    values, logits = finish(results[:count]), finish(results[count:])
    names = {id(result): name for result, (name, _) in zip(results, found, strict=False)}
    return Outputs(values, jax.tree.map(lambda value: names.get(id(value), ""), values), logits)


def _ending(output: Value) -> tuple[str, Value]:
    value = unshaped(output)
    while value.name == "convert_element_type":
        value = unshaped(value.inputs[0])
    if value.name == "custom_jvp_call":  # as `jax.nn.softmax` is in newer JAX
        body = Graph.of(value.params["call_jaxpr"])
        name, logits = _ending(body.outputs[value.siblings.index(value)])
        if name and unshaped(logits) in body.inputs and value.shape[-1:] == output.shape[-1:]:
            return name, reshaped(value.inputs[body.inputs.index(unshaped(logits))], output.shape)
    if value.name == "logistic":
        return "sigmoid", reshaped(value.inputs[0], output.shape)
    if value.name != "div" or value.inputs[0].name != "exp" or value.shape[-1:] != output.shape[-1:]:
        return "", output
    (exponent,), total = value.inputs[0].inputs, unshaped(compact(value.inputs[1]))
    is_total = total.name == "reduce_sum" and tuple(total.params["axes"]) == (value.ndim - 1,)
    if not is_total or total.inputs[0].name != "exp" or total.inputs[0].inputs[0] is not exponent:
        return "", output
    if exponent.name == "sub" and compact(exponent.inputs[1]).shape[-1:] == (1,):  # the largest of each row
        exponent = exponent.inputs[0]
    return "softmax", reshaped(exponent, output.shape)
