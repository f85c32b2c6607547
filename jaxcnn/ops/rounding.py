"""Rounding to bfloat16."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcnn import kernels
from jaxcnn.ops.primitive import Arrays, Op


@dataclasses.dataclass(frozen=True)
class Rounding(Op):
    """float32 -> bfloat16."""

    def define(self, *args: Array) -> Arrays:
        return [args[0].astype(jnp.bfloat16)]

    def batched(self, *types: Any) -> Sequence[bool]:
        return [True]

    def kernel(self, *args: Array) -> Arrays:
        return [kernels.narrowed(args[0])]
