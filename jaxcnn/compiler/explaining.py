"""`explain`: what an accelerated function runs where."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxcnn.compiler import nesting
from jaxcnn.compiler.accelerating import trace
from jaxcnn.compiler.graph import Graph, Node, is_reshape
from jaxcnn.compiler.passes import optimise
from jaxcnn.ops.primitive import Op, kernel_program
from jaxcnn.text import text_table


class Row(NamedTuple):
    """One pass over a feature map."""

    where: str
    does: str
    output: str
    runs_on: str


class Explanation(list[Row]):
    """What `explain` returns: rows that print as a table."""

    def __repr__(self) -> str:
        rows = [[name.replace("_", " ") for name in Row._fields], *self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *cells = (list(map(str.ljust, row, widths, strict=True)) for row in rows)
        on_xla = sum(row.runs_on.startswith("XLA") for row in self)
        note = f"{len(self) - on_xla} on the kernels; {on_xla} on XLA, besides arithmetic on vectors."
        return text_table(header, cells, note)


def explain(function: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Which kernel and method `accelerate(function)` gives each step on the CPU; what stays on XLA, and why.

    Nothing is computed. To see the passes of training, explain the gradient of the accelerated function.
    """
    return Explanation(_rows(trace(lambda: function(*args, **options))[0], ""))


def _rows(graph: Graph, outer: str) -> Iterator[Row]:
    optimise(graph)
    for node in graph.nodes:
        where = f"{outer}/{_scope(node)}".strip("/")
        for body in (bodies := list(nesting.bodies(node))):
            yield from _rows(Graph.of(body), f"{where}/{node.name}".lstrip("/"))
        if isinstance(node.op, Op):
            yield from _passes(node, where)
        elif not bodies and node.outputs and (reason := _reason(node, graph)):
            yield Row(where, node.name, _sides(node.output.shape), f"XLA: {reason}")


def _passes(node: Node, where: str) -> Iterator[Row]:
    """An op's calls of kernels, or those of the ops that it runs as."""
    row = Row(where, ", ".join(node.op.stages), _sides(node.output.shape), "")
    program = kernel_program(node.op, node.inputs, node.outputs)
    if program is None:
        yield row._replace(runs_on="XLA: the kernels are off, or cannot take these arrays")
        return
    calls = []
    for inner in Graph.of(program).nodes:
        if isinstance(inner.op, Op):
            yield from _passes(inner, where)
        elif inner.name == "ffi_call":
            calls.append(": ".join(reversed(_scope(inner).split("/"))))
    if calls:
        yield row._replace(runs_on=", ".join(calls))


def _scope(node: Node) -> str:
    return re.sub(r"\w+\(|\)", "", str(node.scope))  # less the transforms' names


def _reason(node: Node, graph: Graph) -> str:
    if not graph.is_static and node.name in ("conv_general_dilated", "dot_general", *nesting.POOLS):
        return "the program has symbolic shapes or explicit sharding"
    if node.note or is_reshape(node.output) or not any(value.is_map for value in (*node.inputs, node.output)):
        return node.note
    if node.name.startswith("custom_"):
        return "it has a derivative of its own"
    return "it changes the layout" if node.name == "transpose" else "no kernel does this here"


def _sides(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
