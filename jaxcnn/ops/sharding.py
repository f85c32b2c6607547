"""A kernel on several CPU devices. XLA cannot partition one, so each device is given its share of a batch."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

_axis: contextvars.ContextVar[Any] = contextvars.ContextVar("the mesh axis of the batch", default=None)


def over_devices(share: Any) -> Any:
    """Inside a kernel, the sum over the whole batch from that over this device's share."""
    return share if _axis.get() is None else lax.psum(share, _axis.get())


def shared_out(
    op: Any, run: Callable[..., Sequence[Array]], types: Sequence[Any], wholes: Sequence[Any]
) -> Callable[..., Any]:
    """An op's kernel, with the batch split if the arrays lie on a mesh of one axis that divides it."""
    mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), None)
    if mesh is None or mesh.size == 1 or len(mesh.axis_names) > 1 or not mesh.auto_axes:
        return run
    batched = op.batched(*types)
    if batched is None or types[0].ndim < 2 or types[0].shape[0] % mesh.size:
        return run
    (axis,) = mesh.axis_names
    shares = [
        jax.ShapeDtypeStruct((t.shape[0] // mesh.size, *t.shape[1:]) if is_split else t.shape, t.dtype)
        for t, is_split in zip(types, batched, strict=True)
    ]
    splits = [a.shape != b.shape for a, b in zip(wholes, op.result_types(*shares), strict=True)]

    def on_device(*args: Array) -> list[Array]:
        token = _axis.set(axis)
        try:
            results = run(*args)
        finally:
            _axis.reset(token)
        partial = [result for result, is_split in zip(results, splits, strict=True) if not is_split]
        joined = iter(op.joined(partial, axis) if partial else ())
        return [
            result if is_split else next(joined) for result, is_split in zip(results, splits, strict=True)
        ]

    inputs, outputs = ([PartitionSpec(*[axis] * flag) for flag in flags] for flags in (batched, splits))
    return jax.shard_map(on_device, mesh=mesh, in_specs=tuple(inputs), out_specs=outputs, check_vma=False)
