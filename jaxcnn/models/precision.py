"""The dtype that a model computes in when it predicts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcnn import nn
from jaxcnn.errors import unknown
from jaxcnn.nn.layer import Tree
from jaxcnn.ops.operands import is_float, precise

DTYPES = "float32", "bfloat16"  # training in float16 would need loss scaling


def checked(dtype: DTypeLike) -> str:
    """The name of a dtype, if it is one of `DTYPES`."""
    name = str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)).strip().lower()
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return name


def computing_in(dtype: DTypeLike, model: nn.Layer) -> nn.Layer:
    """The model with its normalised inputs cast to this dtype, and its outputs cast back to float32."""
    return model if (name := checked(dtype)) == "float32" else _Narrowed(model, name)


@dataclasses.dataclass(frozen=True)
class _Narrowed(nn.Layer):
    model: nn.Layer
    dtype: str

    def apply(self, params: Tree, state: Tree, x: Tree, **options: Any) -> tuple[Tree, Tree]:
        def widened(y: Array) -> Array:
            return precise(y) if is_float(y) else y

        narrow = jax.tree.map(lambda part: jnp.asarray(part, self.dtype), x)
        outputs, state = self.model.apply(params, state, narrow, **options)
        return jax.tree.map(widened, outputs), state
