"""Layers that resize or drop the spatial axes."""

import dataclasses
import math

from jax import Array

from jaxcnn import ops
from jaxcnn.nn.layer import Weightless
from jaxcnn.window import Padding, PerAxis


@dataclasses.dataclass(frozen=True)
class _Pool(Weightless):
    window: PerAxis
    _: dataclasses.KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = "valid"
    dilation: PerAxis = 1
    ceil_mode: bool = False


class MaxPool(_Pool):
    """The largest value in each window; see `ops.max_pool`."""

    def __call__(self, x: Array) -> Array:
        return ops.max_pool(x, **dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AvgPool(_Pool):
    """The mean of each window; see `ops.avg_pool`."""

    count_include_pad: bool = False

    def __call__(self, x: Array) -> Array:
        return ops.avg_pool(x, **dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(Weightless):
    """The mean of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""

    def __call__(self, x: Array) -> Array:
        return ops.global_avg_pool(x)


@dataclasses.dataclass(frozen=True)
class GlobalMaxPool(Weightless):
    """The largest value of each channel: `(batch, *spatial, channels)` to `(batch, channels)`."""

    def __call__(self, x: Array) -> Array:
        return ops.global_max_pool(x)


@dataclasses.dataclass(frozen=True)
class AdaptiveAvgPool(Weightless):
    """Average down to a fixed spatial `size`; see `ops.adaptive_avg_pool`."""

    size: PerAxis

    def __call__(self, x: Array) -> Array:
        return ops.adaptive_avg_pool(x, self.size)


@dataclasses.dataclass(frozen=True)
class AdaptiveMaxPool(Weightless):
    """Take maxima down to a fixed spatial `size`; see `ops.adaptive_max_pool`."""

    size: PerAxis

    def __call__(self, x: Array) -> Array:
        return ops.adaptive_max_pool(x, self.size)


@dataclasses.dataclass(frozen=True)
class SpatialPyramidPool(Weightless):
    """One row of fixed length per example, whatever its size; see `ops.spatial_pyramid_pool`."""

    levels: tuple[PerAxis, ...] = (1, 2, 4)
    _: dataclasses.KW_ONLY
    mode: str = "max"

    def __call__(self, x: Array) -> Array:
        return ops.spatial_pyramid_pool(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class BlurPool(Weightless):
    """Blur, then subsample; see `ops.blur_pool`."""

    window: PerAxis = 3
    _: dataclasses.KW_ONLY
    stride: PerAxis = 2
    pad_mode: str = "reflect"

    def __call__(self, x: Array) -> Array:
        return ops.blur_pool(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class Upsample(Weightless):
    """Enlarge by `factor`, or to `size`; see `ops.upsample`."""

    factor: PerAxis = 2
    _: dataclasses.KW_ONLY
    size: PerAxis | None = None
    method: str = "nearest"
    align_corners: bool = False

    def __call__(self, x: Array) -> Array:
        return ops.upsample(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class Flatten(Weightless):
    """One row per example."""

    def __call__(self, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
