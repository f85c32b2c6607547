"""`accelerate`: trace a function, optimise its graph, and evaluate that in its place."""

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcnn.compiler import nesting
from jaxcnn.compiler.graph import Graph
from jaxcnn.compiler.passes import optimise
from jaxcnn.compiler.precomputing import precompute
from jaxcnn.ops.primitive import merged, selected

_EVERY_TRACE = object()
_enclosing: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "the trace that is left as written", default=None
)


def accelerate[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same function, with its convolutions, pools, products and their neighbours on the CPU kernels.

    It may be written with `ops`, with lax or with any library, and must be pure, as for jit. Put it around a
    model's apply, inside `jax.grad` and `jax.jit`; it also works around a whole step. Where JAX's default
    device is a GPU or a TPU, it changes nothing.

    >>> from jax import lax
    >>> @accelerate
    ... def block(x, kernel):
    ...     return jax.nn.relu(lax.conv(x, kernel, (1, 1), "SAME") + 1)
    >>> block(jnp.ones((1, 2, 3, 3)), jnp.ones((1, 2, 3, 3)))[0, 0, 1].tolist()
    [13.0, 19.0, 13.0]
    """

    @functools.wraps(function, updated=())
    def accelerated(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        if _is_enclosed() or not _runs_on_cpu():
            return function(*args, **options)
        graph, finish = trace(lambda: function(*args, **options))
        return finish(run(graph))

    return accelerated


def run(graph: Graph) -> list[Any]:
    """The outputs of a graph that has no inputs, by way of the kernels if JAX runs on the CPU."""
    if _runs_on_cpu() and not _is_enclosed():
        optimise(graph)
        precompute(graph)
        for node in graph.nodes:
            nesting.accelerate_inside(node, accelerate)
    return graph.evaluate()


def trace[Result](
    function: Callable[[], Result], inline_all: bool = False
) -> tuple[Graph, Callable[[list[Any]], Result]]:
    """The graph of a function's arrays, and a function from those to its whole result.

    The arguments stay in its closure, so those that are no arrays need no care.
    """
    outlines = []

    def arrays() -> list[Any]:
        leaves, structure = jax.tree.flatten(function())
        is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
        outlines.append((structure, is_traced, merged(is_traced, itertools.repeat(None), leaves)))
        return selected(is_traced, leaves)

    def finish(results: list[Any]) -> Result:
        ((structure, is_traced, others),) = outlines
        return jax.tree.unflatten(structure, merged(is_traced, map(_as_array, results), others))

    # A function that is one jit stays one, or an eager call would run it an operation at a time.
    return Graph.of(jax.make_jaxpr(as_written(arrays))(), keep_lone_jit=not inline_all), finish


def _as_array(result: Any) -> Any:
    return result if isinstance(result, jax.Array) else jnp.asarray(result)  # a constant of the program


def as_written[**Arguments, Result](
    function: Callable[Arguments, Result], inside_too: bool = False
) -> Callable[Arguments, Result]:
    """A function in which `accelerate` does nothing; if `inside_too`, not even under a further transform."""

    def unchanged(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        token = _enclosing.set(_EVERY_TRACE if inside_too else core.get_opaque_trace_state())
        try:
            return function(*args, **options)
        finally:
            _enclosing.reset(token)

    return unchanged


def when_traced(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's `apply`, accelerated if it is the outermost and a transform is tracing it."""

    @functools.wraps(apply)
    def wrapped(layer: Any, *args: Any, **options: Any) -> Any:
        if _is_enclosed() or not any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, options))
        ):
            return apply(layer, *args, **options)
        try:
            return accelerate(apply)(layer, *args, **options)
        except jax.errors.ConcretizationTypeError:
            pass  # a Python branch on a value, which works under an eager grad
        return as_written(apply)(layer, *args, **options)

    return wrapped


def _is_enclosed() -> bool:
    return _enclosing.get() in (_EVERY_TRACE, core.get_opaque_trace_state())


def _runs_on_cpu() -> bool:
    device = jax.config.values["jax_default_device"]
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"
