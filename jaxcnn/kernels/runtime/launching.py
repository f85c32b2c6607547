"""Calling a kernel from a JAX program.

A kernel is a `function(task, memo, scratch, plan, *operands, *results)` that does one task of a call. Tasks
run in any order on any thread, and write separate parts of the results. `scratch` is the thread's own.
`memo[0]` starts at -1, and lets a task tell the thread's next what it left in `scratch`.

The annotations give each buffer's dtype: `Floats`, `Halves`, `Ints`, or `Maps`, which are all of the
first or all of the second.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.runtime import compiling, workers
from jaxcnn.kernels.simd.memory import Floats, Halves, Ints, Maps, layout, signature
from jaxcnn.window import Shape


def are_narrow(*maps: Any) -> bool:
    """Whether a kernel that is given these `Maps` works in bfloat16. None stands for an absent one."""
    return {array.dtype for array in maps if array is not None} == {jnp.dtype(jnp.bfloat16)}


def launch(
    function: Callable[..., None],
    plan: Any,
    operands: Sequence[Any],
    results: Sequence[Shape],
    *,
    tasks: int,
    scratch: int = 0,
    in_place: bool = False,
) -> Sequence[Array]:
    """Trace a call that runs `tasks` tasks, with `scratch` floats for each thread.

    An operand may be None if the plan tells the kernel not to read it. If `in_place`, the first result takes
    the first operand's memory.
    """
    kinds = signature(function).args[4:]
    if not len(operands) + len(results) == len(kinds) < workers.MOST_BUFFERS:
        raise TypeError(f"{function.__name__} has the wrong number of buffers")
    narrow = are_narrow(*(array for array, kind in zip(operands, kinds, strict=False) if kind is Maps))
    dtypes: dict[Any, Any] = {
        Floats: np.float32,
        Halves: jnp.bfloat16,
        Ints: np.int32,
        Maps: jnp.bfloat16 if narrow else np.float32,
    }
    arrays = [
        (np.zeros(1) if array is None else array).astype(dtypes[kind])
        for array, kind in zip(operands, kinds, strict=False)
    ]
    types = [jax.ShapeDtypeStruct(s, dtypes[k]) for s, k in zip(results, kinds[len(arrays) :], strict=True)]
    record = np.array(
        ((tasks, scratch), plan), [("header", workers.HEADER), ("plan", layout(plan.__class__))]
    )
    method, aliases = ("broadcast_all", {1: 0}) if in_place else ("expand_dims", {})
    name = compiling.target(function, narrow)
    call = jax.ffi.ffi_call(name, types, vmap_method=method, input_output_aliases=aliases)
    with jax.named_scope(function.__name__):  # for profiles and `explain`
        return call(np.frombuffer(record.tobytes(), np.int32), *arrays)
