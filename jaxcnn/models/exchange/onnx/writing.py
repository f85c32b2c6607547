"""A graph of operators as ONNX's protocol buffers."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxcnn.compiler.graph import Graph, Node, Value, ancestors
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.exchange.onnx.values import ABSENT, is_static

OPSET = 20  # the first with Gelu


def model(
    inputs: Mapping[str, Value], outputs: Mapping[str, Value], metadata: Mapping[str, str]
) -> onnx.ModelProto:
    """The model that computes these outputs. Nodes that they do not need are left out."""
    writer = _Writer(next(iter(inputs)))
    graph = writer.graph(inputs, outputs)
    if (size := sum(cells.nbytes for cells in writer.constants.values())) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise JaxcnnError(
            f"the weights take {size / 2**30:.1f} GB, and an ONNX file holds 2. Export a JAX artifact."
        )
    opsets = [helper.make_opsetid("", OPSET)]
    result = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="jaxcnn")
    result.graph.initializer.extend(
        numpy_helper.from_array(cells, name) for name, cells in writer.constants.items()
    )
    helper.set_model_props(result, dict(metadata))
    return result


@dataclasses.dataclass
class _Writer:
    """Names are unique over a model, and a loop's body reads the constants of the outermost graph."""

    first_input: str
    constants: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def name(self, kind: str) -> str:
        return f"{kind.lower()}_{next(self.numbers)}"

    def graph(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> onnx.GraphProto:
        names = {ABSENT: ""} | {value: name for name, value in inputs.items()}
        names |= {value: name for name, value in outputs.items() if value.node}
        nodes: list[onnx.NodeProto] = []
        transposes: dict[Any, str] = {}

        def read(value: Value) -> str:
            if value not in names:
                self.constants[names.setdefault(value, self.name("constant"))] = value.constant
            return names[value]

        for node in ancestors(outputs.values()):
            operands = list(map(read, node.inputs)) or [self.first_input]  # for the batch size
            if node.name == "Transpose" and node.output not in names:  # two layers may ask for the same one
                if (key := (*operands, node.params["perm"])) in transposes:
                    names[node.output] = transposes[key]
                    continue
                names[node.output] = transposes[key] = self.name(node.name)
            results = [names.get(v) or names.setdefault(v, self.name(node.name)) for v in node.outputs]
            nodes += self.nodes(node, operands, results)
        nodes += [
            _node("Identity", [read(value)], [name]) for name, value in outputs.items() if read(value) != name
        ]
        return helper.make_graph(nodes, self.name("graph"), _declared(inputs), _declared(outputs))

    def nodes(self, node: Node, operands: list[str], results: list[str]) -> list[onnx.NodeProto]:
        if node.name != "Linear":
            settings = {name: self.setting(value) for name, value in node.params.items()}
            return [_node(node.name, operands, results, **settings)]
        if node.output.ndim == 2 or len(operands) == 2:
            return [_node("Gemm" if node.output.ndim == 2 else "MatMul", operands, results)]
        product = self.name("matmul")
        return [_node("MatMul", operands[:2], [product]), _node("Add", [product, operands[2]], results)]

    def setting(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return self.graph(
                *({self.name("step"): v for v in part} for part in (value.inputs, value.outputs))
            )
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value


def _node(kind: str, operands: list[str], results: list[str], **settings: Any) -> onnx.NodeProto:
    return helper.make_node(kind, operands, results, f"to_{results[0]}", **settings)


def _declared(values: Mapping[str, Value]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(value.dtype),
            [int(n) if is_static([n]) else str(n) for n in value.shape],
        )
        for name, value in values.items()
    ]
