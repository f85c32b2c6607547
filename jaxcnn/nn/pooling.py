"""Layers that shrink or drop the spatial axes."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.nn.layer import BuiltIn, Tree
from jaxcnn.ops.fusion import Chain
from jaxcnn.ops.pooling import pool_window
from jaxcnn.window import Padding, PerAxis, spatial_shape


@dataclasses.dataclass(frozen=True)
class _Pool(BuiltIn):
    window: PerAxis
    _: dataclasses.KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = "valid"
    dilation: PerAxis = 1
    ceil_mode: bool = False


class MaxPool(_Pool):
    """The largest value in each window; see `ops.max_pool`."""

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        return Chain(x.max_pool(pool_window(x.shape, **dataclasses.asdict(self)))), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class AvgPool(_Pool):
    """The mean of each window; see `ops.avg_pool`."""

    count_include_pad: bool = False

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.avg_pool(x, **dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(BuiltIn):
    """The mean of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""

    def compute(self, params: Tree, x: Array) -> Array:
        return jnp.mean(x, range(1, 1 + len(spatial_shape(x.shape))))


@dataclasses.dataclass(frozen=True)
class Flatten(BuiltIn):
    """One row per example."""

    def compute(self, params: Tree, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
