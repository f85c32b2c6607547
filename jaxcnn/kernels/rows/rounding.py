"""From float32 to bfloat16, which XLA does one value at a time."""

from jax import Array

from jaxcnn.kernels.rows.epilogue import copy_rows
from jaxcnn.kernels.rows.reduce import Rows
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.kernels.simd.memory import Floats, Halves, Ints
from jaxcnn.kernels.sizes import CACHE


def round_values(task: int, memo: Ints, scratch: Floats, plan: Rows, x: Floats, y: Halves) -> None:
    first = task * plan.share
    copy_rows(x + first, 1, y + first, 1, min(plan.share, plan.length - first), 1, False)


def narrowed(x: Array) -> Array:
    """The nearest bfloat16 values."""
    plan = Rows(x.size, 1, CACHE)
    return launch(round_values, plan, [x], [x.shape], tasks=plan.tasks)[0]
