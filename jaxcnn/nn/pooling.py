"""Layers that resize or drop the spatial axes."""

import dataclasses
import math

from jax import Array

from jaxcnn import ops
from jaxcnn.nn.layer import BuiltIn, Tree
from jaxcnn.ops.fusion import Chain
from jaxcnn.ops.pooling import pool_window
from jaxcnn.window import Padding, PerAxis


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
        return ops.global_avg_pool(x)


@dataclasses.dataclass(frozen=True)
class GlobalMaxPool(BuiltIn):
    """The largest value of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.global_max_pool(x)


@dataclasses.dataclass(frozen=True)
class AdaptiveAvgPool(BuiltIn):
    """Average down to a fixed spatial `size`; see `ops.adaptive_avg_pool`."""

    size: PerAxis

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.adaptive_avg_pool(x, self.size)


@dataclasses.dataclass(frozen=True)
class AdaptiveMaxPool(BuiltIn):
    """Take maxima down to a fixed spatial `size`; see `ops.adaptive_max_pool`."""

    size: PerAxis

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.adaptive_max_pool(x, self.size)


@dataclasses.dataclass(frozen=True)
class SpatialPyramidPool(BuiltIn):
    """One row of fixed length per example, whatever its size; see `ops.spatial_pyramid_pool`."""

    levels: tuple[PerAxis, ...] = (1, 2, 4)
    _: dataclasses.KW_ONLY
    mode: str = "max"

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.spatial_pyramid_pool(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class BlurPool(BuiltIn):
    """Blur, then subsample; see `ops.blur_pool`."""

    window: PerAxis = 3
    _: dataclasses.KW_ONLY
    stride: PerAxis = 2
    pad_mode: str = "reflect"

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.blur_pool(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class Upsample(BuiltIn):
    """Enlarge by `factor`, or to `size`; see `ops.upsample`."""

    factor: PerAxis = 2
    _: dataclasses.KW_ONLY
    size: PerAxis | None = None
    method: str = "nearest"
    align_corners: bool = False

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.upsample(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class Flatten(BuiltIn):
    """One row per example."""

    def compute(self, params: Tree, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
