"""Doing once what depends on constant weights alone: folding norms and packing panels.

An op's kernel is traced and cut in two. One part runs now, and its results join the program's constants.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxcnn.compiler.graph import ELEMENTWISE, Graph, Node, Value, ancestors, with_results
from jaxcnn.ops.primitive import Arrays, Op, Sparse, chosen_backend, kernel_program, selected

_VIEWS = {
    "broadcast_in_dim",
    "concatenate",
    "pad",
    "reduce_sum",
    "reshape",
    "rev",
    "slice",
    "squeeze",
    "transpose",
}
_is_off = contextvars.ContextVar("nothing is precomputed", default=False)
_by_content: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Precomputed(Op):
    """An op whose arguments are followed by what its kernel works out from those that are `fixed`.

    Only the kernel reads these. Every transform, and every other platform, gets the op itself.
    """

    op: Op
    fixed: tuple[bool, ...]
    rest: Graph = dataclasses.field(repr=False)

    @property
    def stages(self) -> list[str]:
        return self.op.stages

    def _own(self, values: Sequence[Any]) -> Sequence[Any]:
        return values[: len(self.fixed)]

    def define(self, *args: Array) -> Arrays:
        return self.op.define(*self._own(args))

    def define_for_cpu(self, *args: Array) -> Arrays:
        return self.op.define_for_cpu(*self._own(args))

    def kernel(self, *args: Array) -> Arrays:
        return self.rest.evaluate(*args)

    def result_types(self, *types: Any) -> Sequence[Any]:
        return self.op.result_types(*self._own(types))

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return self.op.jvp(self._own(args), self._own(tangents))

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        return [*self.op.transpose(cotangents, self._own(args)), *[None] * (len(args) - len(self.fixed))]

    def vmap(self, args: Arrays, mapped: tuple[bool, ...]) -> Arrays:
        return self.op.vmap(self._own(args), mapped[: len(self.fixed)])


@contextlib.contextmanager
def without_precomputing() -> Iterator[None]:
    """For a program that is traced to be read, and not to be run."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def precompute(graph: Graph) -> None:
    """Rewrite a graph in place, if it is being compiled and not just run."""
    known, wanted = set[Value](), list[Value]()

    def rule(node: Node) -> None:
        fixed = tuple(value in known or _is_constant(value) for value in node.inputs)
        if not isinstance(node.op, Op):
            is_plain = not isinstance(node.op, core.Primitive) or node.name in ELEMENTWISE | _VIEWS
            known.update(node.outputs if is_plain and all(fixed) else ())
            return
        are_weights = tuple(i > 0 and (fixed[i] or not value.is_map) for i, value in enumerate(node.inputs))
        if not any(fixed) or fixed != are_weights:
            return
        types = [
            tuple(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in part)
            for part in (node.inputs, node.outputs)
        ]
        if _is_off.get() or not _is_compiling() or (parts := _split(node.op, fixed, *types)) is None:
            return
        first, rest = parts
        early = Node(first.evaluate, selected(fixed, node.inputs), {})
        with_results(early, first.outputs)
        wanted.extend(early.outputs)
        node.op, node.inputs = Precomputed(node.op, fixed, rest), [*node.inputs, *early.outputs]

    if graph.is_static and chosen_backend() == "kernels" and jax.sharding.get_abstract_mesh().empty:
        graph.rewrite([rule])
    if wanted:
        _fold(wanted)
        graph.tidy()


def _is_constant(value: Value) -> bool:
    if isinstance(value.constant, jax.Array):
        is_concrete = not isinstance(value.constant, jax.core.Tracer)
        return is_concrete and [device.platform for device in value.constant.devices()] == ["cpu"]
    return value.constant is not None


def _is_compiling() -> bool:
    """Only there is an operation without operands traced."""
    return isinstance(lax.iota(np.int32, 1), jax.core.Tracer)


@functools.lru_cache(1024)
def _split(op: Op, fixed: tuple[bool, ...], types: Any, results: Any) -> tuple[Graph, Graph] | None:
    """The part of an op's kernel that needs only the fixed arguments; and the rest, with its results last."""
    if (program := kernel_program(op, types, results, ahead=True)) is None:
        return None
    whole = Graph.of(program)
    whole.rewrite([_kernel_of])
    sources = selected(fixed, whole.inputs)
    varying, early = set(whole.inputs) - set(sources), set(sources)
    for node in whole.nodes:
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
        elif early.intersection(node.inputs):
            early.update(node.outputs)
    late = ancestors(whole.outputs, lambda node: node.output not in early)
    read = dict.fromkeys([*(value for node in late for value in node.inputs), *whole.outputs])
    handed = [value for value in read if value in early]
    if not any(value.node for value in handed):
        return None
    inputs = [Value.like(value) if value in early else value for value in whole.inputs]
    return Graph(sources, handed, ancestors(handed)), Graph([*inputs, *handed], whole.outputs, late)


def _kernel_of(node: Node) -> list[Value] | None:
    """An op inside a kernel, such as a pipeline's pass, spelled out."""
    program = isinstance(node.op, Op) and kernel_program(node.op, node.inputs, node.outputs, ahead=True)
    return Graph([], [], []).read(program, node.inputs) if program else None


def _fold(values: list[Value]) -> None:
    """Turn values that follow from constants into constants."""
    nodes = ancestors(values)
    sources = list(dict.fromkeys(value for node in nodes for value in node.inputs if value.node is None))
    constants = [value.constant for value in sources]
    arrays = jax.jit(Graph(sources, values, nodes).evaluate).lower(*constants).compile()(*constants)
    for value, array in zip(values, arrays, strict=True):
        # Programs for other shapes mostly pack the same panels, and then share them.
        key = array.shape, array.dtype, array.sharding, hashlib.sha256(np.asarray(array).tobytes()).digest()
        value.node, value.constant = None, _by_content.setdefault(key, array)
