"""A traced program as a graph that rules can rewrite."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from jaxcnn.ops.primitive import Op, op_of
from jaxcnn.window import Shape

_NAMES = """abs acos add add_any and asin asinh atan atan2 cbrt ceil clamp complex conj convert_element_type
copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p
logistic lt max min mul name ne neg not or pow real reduce_precision relu relu6 rem round rsqrt select_n sign
sin sinh sqrt square stop_gradient sub tan tanh xor"""
ELEMENTWISE = frozenset(_NAMES.split())
# The primitives that only call a program once, on their own operands.
CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "remat"


def called(params: dict[str, Any]) -> Any:
    """The program that one of `CALLS` runs."""
    return params.get("jaxpr") or params["call_jaxpr"]


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array: an input, a constant, or a result of `node`.

    Attributes:
        is_map: whether it is a feature map, `(batch, *spatial, channels)`, in or out of a convolution.
        uses: how many nodes and outputs read it.
    """

    shape: Shape
    dtype: Any
    node: Node | None = None
    constant: Any = None
    is_map: bool = False
    uses: int = 0
    replacement: Value | None = None

    @classmethod
    def like(cls, type: Any, **fields: Any) -> Self:
        return cls(getattr(type, "shape", ()), getattr(type, "dtype", None), **fields)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """That of the primitive that makes it, if one does."""
        return self.node.name if self.node else ""

    @property
    def op(self) -> Any:
        """The op of which it is the first result, if any."""
        return self.node.op if self.node and self.node.outputs[0] is self else None

    @property
    def siblings(self) -> list[Value]:
        """All the results of its node."""
        return self.node.outputs if self.node else [self]

    @property
    def inputs(self) -> list[Value]:
        return self.node.inputs if self.node else []

    @property
    def params(self) -> dict[str, Any]:
        return self.node.params if self.node else {}

    def current(self) -> Value:
        return self if self.replacement is None else self.replacement.current()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A call of a primitive, of one of our ops, or of a function that is named and called as a primitive is.

    Attributes:
        equation: where in the user's code it comes from.
        note: why it stays on XLA.
    """

    op: Any
    inputs: list[Value]
    params: dict[str, Any]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    equation: core.JaxprEqn | None = None
    scope: Any = None
    has_effects: bool = False
    note: str = ""

    @property
    def name(self) -> str:
        return getattr(self.op, "name", None) or getattr(self.op, "__name__", "")

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def run(self, *args: Any) -> Sequence[Any]:
        if self.equation is None:
            return run(self.op, self.params, *args)
        scope = source_info_util.current_name_stack() + self.scope
        source = source_info_util.user_context(self.equation.source_info.traceback, name_stack=scope)
        with source, self.equation.ctx.manager:
            return run(self.op, self.params, *args)


def run(op: Any, params: dict[str, Any], *args: Any) -> Sequence[Any]:
    """The results of a node's op."""
    result = (
        op.bind(*args, **op.get_bind_params(params))
        if isinstance(op, core.Primitive)
        else op(*args, **params)
    )
    return result if isinstance(result, list | tuple) else [result]


def call(op: Any, *inputs: Value, **params: Any) -> Value:
    """The first result of a new node."""
    types = _result_types(op, tuple(params.items()), tuple((value.shape, value.dtype) for value in inputs))
    return with_results(Node(op, list(inputs), params), types)


def with_results(node: Node, types: Iterable[Any]) -> Value:
    """Give a new node results of these shapes and dtypes, and return the first."""
    node.outputs = [Value.like(type, node=node) for type in types]
    return node.output


@functools.lru_cache(4096)
def _result_types(op: Any, params: Any, types: Any) -> Sequence[Any]:
    return jax.eval_shape(
        lambda *args: run(op, dict(params), *args), *(jax.ShapeDtypeStruct(*t) for t in types)
    )


def scalar(number: float, dtype: Any) -> Value:
    """A constant."""
    return Value((), jnp.dtype(dtype), constant=jnp.dtype(dtype).type(number))


def is_reshape(value: Value) -> bool:
    """Whether it holds its input's cells, in their order."""
    if value.name == "broadcast_in_dim":
        axes = list(value.params["broadcast_dimensions"])
        return value.size == value.inputs[0].size and axes == sorted(axes)
    return value.name == "squeeze" or (value.name == "reshape" and value.params.get("dimensions") is None)


def unshaped(value: Value) -> Value:
    """The value before any reshapes."""
    return unshaped(value.inputs[0]) if is_reshape(value) else value


def reshaped(value: Value, shape: Iterable[int]) -> Value:
    """The same cells in another shape, by one reshape at most."""
    shape = tuple(shape)
    while value.shape != shape and is_reshape(value):
        value = value.inputs[0]
    if value.shape == shape:
        return value
    return with_results(Node(lax.reshape, [value], {"new_sizes": shape}), [Value(shape, value.dtype)])


def transposed(value: Value, order: Iterable[int]) -> Value:
    """The axes in another order."""
    order = tuple(map(int, order))
    if order == tuple(range(value.ndim)):
        return value
    shape = tuple(value.shape[axis] for axis in order)
    return with_results(Node(lax.transpose, [value], {"permutation": order}), [Value(shape, value.dtype)])


def compact(value: Value) -> Value:
    """The value with size one along the axes that it was broadcast along."""
    axes = list(value.params.get("broadcast_dimensions", ()))
    if value.name != "broadcast_in_dim" or axes != sorted(axes):
        return value
    source = compact(value.inputs[0])
    sizes = dict(zip(axes, source.shape, strict=True))
    return reshaped(source, (sizes.get(axis, 1) for axis in range(value.ndim)))


Rule = Callable[[Node], Value | Sequence[Value] | None]  # what replaces a node's results, if anything does


@dataclasses.dataclass(eq=False)
class Graph:
    """Nodes, each after those that it reads from."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    is_static: bool = True  # shapes are numbers, and no array has a sharding as part of its type

    @classmethod
    def of(cls, program: Any, keep_lone_jit: bool = False) -> Self:
        """A jaxpr's graph, with the bodies of plain jits in their place."""
        jaxpr = getattr(program, "jaxpr", program)
        graph = cls([Value.like(var.aval) for var in jaxpr.invars], [], [])
        inline = not (keep_lone_jit and len(jaxpr.eqns) == 1)
        graph.outputs = graph.read(program, graph.inputs, inline)
        graph.tidy()
        return graph

    def read(self, program: Any, args: Sequence[Value], inline: bool = True) -> list[Value]:
        """Add a jaxpr's nodes, and return its results for these arguments."""
        return self._read(program, args, source_info_util.new_name_stack(), {}, inline)

    def _read(
        self, program: Any, args: Sequence[Value], outer: Any, seen: dict[Any, Node], inline: bool = True
    ) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        values: dict[Any, Value] = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[var] = Value.like(var.aval, constant=constant)

        def read(var: Any) -> Value:
            return Value.like(var.aval, constant=var.val) if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            inputs, scope = [read(var) for var in equation.invars], outer + equation.source_info.name_stack
            op, params = op_of(equation), equation.params
            if inline and _is_plain_jit(equation):
                results = self._read(params["jaxpr"], inputs, scope, seen)
            else:
                node = Node(op or equation.primitive, inputs, {} if op else params, [], equation, scope)
                node.has_effects, types = bool(equation.effects), [var.aval for var in equation.outvars]
                node.outputs = [Value.like(type, node=node) for type in types]
                if op or node.name == "convert_element_type":  # a norm may measure, or widen, its input twice
                    node = seen.setdefault((op, *inputs, *types), node)
                self.is_static &= all(_is_static(var.aval) for var in (*equation.invars, *equation.outvars))
                self.nodes.append(node)
                results = node.outputs
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def rewrite(self, rules: Iterable[Rule], backwards: bool = False) -> None:
        """Give each node to the first rule that takes it. Going `backwards` finds the longest patterns."""
        needed = {value.node for value in self.outputs}
        for node in reversed(self.nodes) if backwards else self.nodes:
            if backwards and not (node in needed or node.has_effects):
                continue
            node.inputs = [value.current() for value in node.inputs]
            usable = rules if node.outputs and not node.has_effects else ()
            found = next((found for rule in usable if (found := rule(node))), node.outputs)
            results = [found] if isinstance(found, Value) else found
            for old, new in zip(node.outputs, results, strict=True):
                if new is not old:
                    old.replacement, new.uses = new, new.uses + old.uses
                    new.is_map |= old.is_map
            for made in ancestors(results, lambda made: made.equation is None):
                made.equation, made.scope = node.equation, node.scope
                needed.update(value.node for value in made.inputs)
            needed.update(value.node for value in (node.inputs if results is node.outputs else results))
        self.tidy()

    def add_outputs(self, values: Iterable[Value]) -> None:
        """Return these too."""
        self.outputs += values
        self.tidy()

    def tidy(self) -> None:
        """Drop what nothing needs, and count the uses of the rest."""
        self.outputs = [value.current() for value in self.outputs]
        effects = [node for node in self.nodes if node.has_effects]
        self.nodes = _post_order([*effects, *(value.node for value in self.outputs)])
        read = [*self.outputs, *(value for node in self.nodes for value in node.inputs)]
        for value in *read, *(value for node in self.nodes for value in node.outputs):
            value.uses = 0
        for value in read:
            value.uses += 1

    def evaluate(self, *args: Any) -> list[Any]:
        """Run the nodes, and let go of each array after its last use."""
        arrays = dict(zip(self.inputs, args, strict=True))
        left: dict[Value, int] = {}

        def read(value: Value) -> Any:
            if value not in arrays:
                return value.constant
            left[value] = left.get(value, value.uses) - 1
            return arrays[value] if left[value] else arrays.pop(value)

        for node in self.nodes:
            arrays.update(zip(node.outputs, node.run(*map(read, node.inputs)), strict=True))
        return [read(value) for value in self.outputs]


def ancestors(values: Iterable[Value], within: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The nodes that the values come from, in order, by way of nodes that are `within`."""
    return _post_order([value.node for value in values], within)


def _post_order(
    roots: Sequence[Node | None], within: Callable[[Node], bool] = lambda node: True
) -> list[Node]:
    order: list[Node] = []
    seen, stack = set(), [(root, False) for root in reversed(roots)]
    while stack:  # a network is deeper than Python's stack
        node, is_done = stack.pop()
        if node and is_done:
            order.append(node)
        elif node and node not in seen and within(node):
            seen.add(node)
            node.inputs = [value.current() for value in node.inputs]
            stack += [(node, True), *((value.node, False) for value in reversed(node.inputs))]
    return order


def _is_plain_jit(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    placed = any(
        isinstance(s, jax.sharding.Sharding) for s in params["in_shardings"] + params["out_shardings"]
    )
    return not (placed or any(params["in_layouts"] + params["out_layouts"]) or params["compiler_options_kvs"])


def _is_static(type: Any) -> bool:
    mesh = getattr(getattr(type, "sharding", None), "mesh", None)
    is_explicit = mesh is not None and mesh.explicit_axes
    return not is_explicit and all(isinstance(size, int) for size in getattr(type, "shape", ()))


def is_op(value: Value, kind: Any = Op) -> bool:
    """Whether it is the result of such an op, and only one node reads it, so that the two may become one."""
    return isinstance(value.op, kind) and value.uses == 1
