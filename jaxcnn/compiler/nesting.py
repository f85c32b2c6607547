"""Programs inside programs: loops, branches, checkpoints, `shard_map` and custom derivatives."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jaxcnn.compiler.graph import Node, run
from jaxcnn.compiler.lifting import POOLS
from jaxcnn.ops.primitive import chosen_backend, function_of, merged, op_of, selected

Accelerate = Callable[[Callable[..., Any]], Callable[..., Any]]

_WITH_BODIES = "cond", "jit", "remat2", "checkpoint", "scan", "while"
_CUSTOM = "custom_jvp_call", "custom_vjp_call"
_compiled: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def bodies(node: Node) -> Iterator[Any]:
    """The programs that a node runs, if they can be accelerated and are worth it."""
    if node.name in (*_WITH_BODIES, *_CUSTOM, "shard_map"):
        for value in node.params.values():
            yield from filter(_has_windows, value if isinstance(value, tuple) else [value])


def _has_windows(program: Any) -> bool:
    return isinstance(program, core.Jaxpr | core.ClosedJaxpr) and any(
        op_of(equation)
        or equation.primitive.name in ("conv_general_dilated", *POOLS)
        or any(map(_has_windows, core.jaxprs_in_params(equation.params)))
        for equation in getattr(program, "jaxpr", program).eqns
    )


def accelerate_inside(node: Node, accelerate: Accelerate) -> None:
    """Have a node run accelerated programs in place of its own."""
    if any(bodies(node)):
        rebind = {"shard_map": _shard_map, **dict.fromkeys(_CUSTOM, _custom)}.get(node.name, _with_new_bodies)
        node.op, node.params = functools.partial(rebind, accelerate, node.op, node.params), {}


def _as_function(program: Any) -> Callable[..., Any]:
    return core.jaxpr_as_fun(program if hasattr(program, "consts") else core.ClosedJaxpr(program, ()))


def _with_new_bodies(accelerate: Accelerate, primitive: Any, params: dict[str, Any], *args: Any) -> Any:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(_has_windows, value)):
            return tuple(map(changed, value))
        if not _has_windows(value):
            return value
        # The same program each time, so that an eager call finds it compiled.
        if (backend := chosen_backend()) not in (by_backend := _compiled.setdefault(value, {})):
            function, types = (
                accelerate(_as_function(value)),
                [v.aval for v in getattr(value, "jaxpr", value).invars],
            )
            program = jax.make_jaxpr(function)(*types)
            if program.consts:  # a checkpoint's body may hold none, but a jit in it may
                program = jax.make_jaxpr(jax.jit(_as_function(program)))(*types)
            by_backend[backend] = program if hasattr(value, "consts") else program.jaxpr
        return by_backend[backend]

    return run(primitive, {name: changed(value) for name, value in params.items()}, *args)


def _shard_map(accelerate: Accelerate, primitive: Any, params: dict[str, Any], *args: Any) -> Any:
    body = accelerate(_as_function(params["jaxpr"]))
    settings = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = next(value for name, value in params.items() if name.endswith("manual_axes"))
    return jax.shard_map(lambda *args: tuple(body(*args)), axis_names=axes, **settings)(*args)


def _custom(accelerate: Accelerate, primitive: Any, params: dict[str, Any], *args: Any) -> Any:
    """The same function with the same derivative, each accelerated on its own."""

    def original(*args: Any) -> Sequence[Any]:
        return run(primitive, params, *args)

    def body(*args: Any) -> Any:
        return accelerate(_as_function(params["call_jaxpr"]))(*args)

    def push_forward(args: Any, tangents: Any) -> Any:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        function = function_of(moving, original, args)
        return accelerate(lambda: jax.jvp(function, selected(moving, args), selected(moving, tangents)))()

    def forward(*marked: Any) -> Any:
        moving, args = [arg.perturbed for arg in marked], [arg.value for arg in marked]
        function = function_of(moving, original, args)
        results, pull_back = accelerate(lambda: jax.vjp(function, *selected(moving, args)))()
        return results, (pull_back, [() if flag else None for flag in moving])

    def backward(saved: Any, cotangents: Any) -> Any:
        pull_back, moving = saved[0], [mark is not None for mark in saved[1]]
        given = [ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents]
        return tuple(merged(moving, accelerate(lambda: pull_back(given))(), [None] * len(moving)))

    if primitive.name == "custom_jvp_call":
        (by_jvp := jax.custom_jvp(body)).defjvp(push_forward, symbolic_zeros=True)
        return by_jvp(*args)
    (by_vjp := jax.custom_vjp(body)).defvjp(forward, backward, symbolic_zeros=True)
    return by_vjp(*args)
