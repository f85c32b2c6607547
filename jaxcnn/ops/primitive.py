"""The one JAX primitive behind every operator that has a CPU kernel.

An `Op` pairs a definition in lax with a kernel. The definition runs on GPU and TPU, and it supplies every
derivative for which an op has nothing faster, so each transform works on each op.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive, mapped_aval
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxcnn import kernels
from jaxcnn.errors import unknown
from jaxcnn.ops.sharding import shared_out

Arrays = Sequence[Array]
Sparse = Sequence[Any]  # arrays, with None for each that is zero or unknown

BACKENDS = ("kernels", "xla")
_chosen_backend = jax.make_user_context(None)


def backend(name: str) -> AbstractContextManager[None]:
    """Choose what runs on the CPU inside a `with` block: "kernels" (the default) or "xla".

    `JAXCNN_BACKEND` sets the default. The choice is part of jit's cache key. GPU and TPU always use XLA.
    """
    return _chosen_backend(_checked("backend", name))


def chosen_backend() -> str:
    """The backend that is in force."""
    return _chosen_backend.value or _checked("JAXCNN_BACKEND", os.environ.get("JAXCNN_BACKEND") or "kernels")


def _checked(what: str, name: str) -> str:
    if name.lower() not in BACKENDS:
        raise unknown(what, name, BACKENDS)
    return name.lower()


class Op:
    """A function from arrays to a tuple of arrays. Subclasses are frozen dataclasses of its settings."""

    @property
    def stages(self) -> list[str]:
        """The name of each thing that it does."""
        return [re.sub("(?<=.)(?=[A-Z])", " ", type(self).__name__).lower()]

    def define(self, *args: Array) -> Arrays:
        """The results, in lax."""
        raise NotImplementedError

    def kernel(self, *args: Array) -> Arrays:
        """The results on the CPU, from float32 or bfloat16 arguments."""
        return self.define(*args)

    def define_for_cpu(self, *args: Array) -> Arrays:
        """The results on the CPU where the kernel does not apply."""
        return self.define(*args)

    def differentiable(self, *args: Array) -> Arrays:
        """The results in the form that the default derivatives are taken of."""
        return self.define(*args)

    def result_types(self, *types: Any) -> Sequence[Any]:
        return jax.make_jaxpr(self.define)(*types).out_avals

    def batched(self, *types: Any) -> Sequence[bool] | None:
        """Which arguments start with the batch's axis, if the kernel can take a share of that."""
        return None

    def joined(self, shares: Arrays, axis: Any) -> Arrays:
        """The results that have no such axis, from those of each device's share."""
        return lax.psum(list(shares), axis)

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        moving = [tangent is not None for tangent in tangents]
        function = function_of(moving, self.differentiable, args)
        return jax.jvp(function, selected(moving, args), selected(moving, tangents))

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        """The cotangent of each argument that is an `UndefinedPrimal`, in which the op is linear."""
        linear = [ad.is_undefined_primal(arg) for arg in args]
        types = [arg.aval for arg in selected(linear, args)]
        function = function_of(linear, self.define, args)
        results, pull_back = jax.vjp(function, *map(ad.zeros_like_aval, types))
        return merged(linear, pull_back(dense(cotangents, results)), [None] * len(args))

    def vmap(self, args: Arrays, mapped: tuple[bool, ...]) -> Arrays:
        """The results for many members at once; these lie along the first axis of the mapped arguments."""
        return Mapped(self, mapped)(*args)

    def __call__(self, *args: Array) -> Arrays:
        bind = functools.partial(_primitive.bind, op=self, backend=chosen_backend())
        types = [jax.typeof(arg) for arg in args]
        if any(t.sharding.mesh.explicit_axes for t in types):
            return self._with_inferred_sharding(bind, args, types)
        # Inside shard_map all operands must vary over the same axes. The casts transpose to the sums
        # over devices that a shared kernel's gradient needs.
        varying = [t.manual_axis_type.varying for t in types]
        missing = [tuple(sorted(frozenset().union(*varying) - axes)) for axes in varying]
        pairs = zip(args, missing, strict=True)
        return bind(*(lax.pcast(arg, axes, to="varying") if axes else arg for arg, axes in pairs))

    def _with_inferred_sharding(self, bind: Callable[..., Arrays], args: Arrays, types: list[Any]) -> Arrays:
        """On a mesh with explicit axes, leave the inside to XLA and keep the batch split as it was."""
        mesh = next(t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes)
        batch, rank = types[0].sharding.spec[:1], types[0].ndim
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.eval_shape(self.define, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types))
            specs = [PartitionSpec(*batch if result.ndim == rank else ()) for result in results]
            shardings = [NamedSharding(mesh, spec) for spec in specs]
            return jax.sharding.auto_axes(bind, out_sharding=shardings)(*args)


@dataclasses.dataclass(frozen=True)
class Mapped(Op):
    """An op under vmap. Kernels take the members' axis natively, so a vmapped call is still one call."""

    op: Op
    mapped: tuple[bool, ...]

    @property
    def axes(self) -> list[int | None]:
        return [0 if mapped else None for mapped in self.mapped]

    @property
    def stages(self) -> list[str]:
        return self.op.stages

    def define(self, *args: Array) -> Arrays:
        return jax.vmap(self.op.define, self.axes)(*args)

    def kernel(self, *args: Array) -> Arrays:
        return jax.vmap(self.op.kernel, self.axes)(*args)

    def define_for_cpu(self, *args: Array) -> Arrays:
        return jax.vmap(self.op.define_for_cpu, self.axes)(*args)

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return jax.vmap(self.op.jvp, (self.axes, self.axes))(list(args), list(tangents))

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        linear = [ad.is_undefined_primal(arg) for arg in args]
        unknowns = [
            ad.UndefinedPrimal(mapped_aval(arg.aval.shape[0], 0, arg.aval)) if mapped else arg
            for arg, mapped in zip(selected(linear, args), selected(linear, self.mapped), strict=True)
        ]

        def for_member(cotangents: Sparse, known: Sparse) -> Sparse:
            return self.op.transpose(cotangents, merged(linear, unknowns, known))

        known = merged(linear, [None] * len(unknowns), args)
        results = jax.vmap(for_member, (0, self.axes))(list(cotangents), known)
        pairs = zip(results, self.mapped, strict=True)
        return [result if mapped or result is None else result.sum(0) for result, mapped in pairs]


def selected(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """The values that the mask marks."""
    return [value for value, marked in zip(values, mask, strict=True) if marked]


def merged(mask: Sequence[bool], marked: Iterable[Any], values: Sequence[Any]) -> list[Any]:
    """The values, with those that the mask marks replaced."""
    replacements = iter(marked)
    return [next(replacements) if flag else value for value, flag in zip(values, mask, strict=True)]


def function_of(mask: Sequence[bool], function: Callable[..., Arrays], args: Arrays) -> Callable[..., Any]:
    """The function of the marked arguments alone."""
    return lambda *marked: list(function(*merged(mask, marked, args)))


def dense(cotangents: Sparse, results: Arrays) -> list[Array]:
    """The cotangents with their zeros written out."""
    pairs = zip(cotangents, results, strict=True)
    return [jnp.zeros_like(result) if cotangent is None else cotangent for cotangent, result in pairs]


_primitive = Primitive("jaxcnn")
_primitive.multiple_results = True


def op_of(equation: JaxprEqn) -> Op | None:
    """The op that an equation of a traced program calls, unless it chose another backend than the present."""
    is_ours = equation.primitive is _primitive and equation.params["backend"] == chosen_backend()
    return equation.params["op"] if is_ours else None


def kernel_program(op: Op, types: Sequence[Any], results: Sequence[Any], ahead: bool = False) -> Any:
    """What an op runs on the CPU for arrays of these shapes and dtypes, if that is its kernel.

    If `ahead`, packing weights is a step of its own.
    """
    if chosen_backend() != "kernels" or not kernels.accept([*types, *results]):
        return None
    with kernels.packing_ahead(ahead):
        return jax.make_jaxpr(lambda *args: _run_kernel(op, results, *args))(
            *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
        )


def _run_kernel(op: Op, results: Sequence[Any], *args: Array) -> Arrays:
    arrays = op.kernel(*(arg if arg.dtype == jnp.bfloat16 else arg.astype(jnp.float32) for arg in args))
    return [array.astype(t.dtype) for array, t in zip(arrays, results, strict=True)]


@_primitive.def_impl
def _evaluate(*args: Array, op: Op, backend: str) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(*args, op=op, backend=backend)


@functools.partial(jax.jit, static_argnames=("op", "backend"))
def _compiled(*args: Array, op: Op, backend: str) -> Arrays:
    return _primitive.bind(*args, op=op, backend=backend)


@_primitive.def_abstract_eval
def _result_types(*types: Any, op: Op, backend: str) -> Sequence[Any]:
    return _cached_types(op, types)


@functools.lru_cache(4096)
def _cached_types(op: Op, types: tuple[Any, ...]) -> Sequence[Any]:
    return op.result_types(*types)


def _sparse(values: Sequence[Any]) -> Sparse:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _jvp(args: Arrays, tangents: Sequence[Any], *, op: Op, backend: str) -> tuple[Arrays, Sequence[Any]]:
    with _chosen_backend(backend):
        results, changes = op.jvp(args, _sparse(tangents))
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change is None else change
        for result, change in zip(results, changes, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, op: Op, backend: str) -> Sparse:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    with _chosen_backend(backend):
        return op.transpose(_sparse(cotangents), args)


def _vmap(args: Arrays, axes: Sequence[int | None], *, op: Op, backend: str) -> tuple[Arrays, list[int]]:
    args = [arg if axis is None else jnp.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes, strict=True)]
    with _chosen_backend(backend):
        results = op.vmap(args, tuple(axis is not None for axis in axes))
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Op, backend: str) -> Any:
    with _chosen_backend(backend):
        return mlir.lower_fun(op.define)(ctx, *operands)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, op: Op, backend: str) -> Any:
    result_types: Sequence[Any] = ctx.avals_out
    run_kernel = functools.partial(_run_kernel, op, result_types)
    # An exported program has to run without jaxcnn.
    wanted = backend == "kernels" and not ctx.module_context.lowering_parameters.for_export
    use_kernel = wanted and kernels.accept([*ctx.avals_in, *result_types])
    with _chosen_backend(backend):  # a definition may hold other ops
        function = shared_out(op, run_kernel, ctx.avals_in, result_types) if use_kernel else op.define_for_cpu
        return mlir.lower_fun(function)(ctx, *operands)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _vmap
mlir.register_lowering(_primitive, _lower)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
