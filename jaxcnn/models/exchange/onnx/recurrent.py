"""The loop of `ops.lstm` as ONNX's `LSTM`, which runtimes have a kernel for."""

from typing import Any

import jax
import numpy as np

from jaxcnn import ops
from jaxcnn.compiler.graph import Node, Value, with_results
from jaxcnn.models.exchange.onnx.arithmetic import number
from jaxcnn.models.exchange.onnx.values import (
    ABSENT,
    Operator,
    arranged,
    constant,
    is_known,
    is_static,
    order_of,
    reshaped,
    seen,
    stored,
)

_GATES = [0, 3, 1, 2]  # ours are input, forget, cell, output; ONNX's are input, output, forget, cell


def lstm(operands: tuple[Value, ...], body: Any, reverse: bool) -> list[Value] | None:
    """The results of a scan, if it is that loop and its weights are constants."""
    if [operand.ndim for operand in operands] != [2, 2, 2, 3] or not is_known(operands[0]):
        return None
    (recurrent, h, c, gates), (batch, features) = operands, operands[1].shape
    if not is_static([features]) or str(body) != _step(batch, features) or not (found := _projected(gates)):
        return None
    (x, kernel, bias), length = found, gates.shape[0]

    def by_gate(weights: np.ndarray) -> np.ndarray:
        return weights.reshape(4, features, -1)[_GATES].reshape(1, 4 * features, -1)

    biases = np.pad(by_gate(bias)[..., 0], [(0, 0), (0, 4 * features)])  # it has one for each product
    weights = map(constant, [by_gate(kernel), by_gate(recurrent.constant.T), biases])
    state = Value((1, batch, features), x.dtype)
    memory = [ABSENT if number(part) == 0 else arranged(reshaped(part, state.shape)) for part in (h, c)]
    settings = {"hidden_size": features, "direction": "reverse" if reverse else "forward"}
    node = Node(Operator("LSTM"), [x, *weights, ABSENT, *memory], settings)
    steps, *last = with_results(node, [Value((length, 1, batch, features), x.dtype), state, state]).siblings
    return [*(reshaped(part, h.shape) for part in last), reshaped(steps, (length, batch, features))]


def _step(batch: Any, features: int) -> str:
    """The text of that loop's body."""
    shapes = (batch, 1, 1), (1, 4 * features), (features, 4 * features), (4 * features,)
    program = jax.make_jaxpr(ops.lstm)(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return next(str(step.params["jaxpr"]) for step in program.eqns if step.primitive.name == "scan")


def _projected(gates: Value) -> tuple[Value, np.ndarray, np.ndarray] | None:
    """What goes into the product that makes the gates, its kernel as `(out, in)`, and its bias."""
    array, order = stored(gates), order_of(gates)
    if len(array.inputs) != 3 or not is_known(*array.inputs[1:]):
        return None
    x, kernel, bias = array.inputs
    if array.name == "Linear" and order[-1] == 2:
        return arranged(seen(x, order)), kernel.constant.T, bias.constant
    if array.name == "Conv" and order[1] == 2 and not array.params:  # with no settings it is a product
        return arranged(seen(x, order)), kernel.constant, bias.constant
    return None
