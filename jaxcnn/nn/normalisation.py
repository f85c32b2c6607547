"""Normalisation layers."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.checks import check_count, check_range
from jaxcnn.errors import ShapeError
from jaxcnn.nn.layer import BuiltIn, Tree, require
from jaxcnn.ops.fusion import Chain


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(BuiltIn):
    """Normalise each channel: by the batch's statistics in training, by running ones otherwise.

    Args:
        decay: how much of the running statistics a step keeps: `running = decay * running + (1 - decay) *
            batch`. This is Flax's `momentum`, and one minus PyTorch's. The running variance is unbiased.
        eps: added to the variance.
        scale_init: where the scale starts. Zero, at the end of a residual body, starts a block as identity.
        frozen: use the running statistics in training too, and leave them as they are.
    """

    decay: float = 0.9
    eps: float = 1e-5
    scale_init: float = 1.0
    frozen: bool = False

    def __post_init__(self) -> None:
        check_range("decay", self.decay, 0, 1)
        check_range("eps", self.eps, 0, math.inf)

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        return _filled(x, scale=self.scale_init, bias=0), _filled(x, mean=0, variance=1)

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        scale, bias = require(params, "scale", "bias")
        mean, variance = require(state, "mean", "variance")
        count = math.prod(x.shape[:-1])
        if not train or self.frozen or count == 0:
            return x.normalise(mean, variance, scale, bias, self.eps), state
        if count == 1:
            raise ShapeError(
                f"got shape {x.shape}, one value per channel, but needs two or more to train. "
                "Use a larger batch, or BatchNorm(frozen=True)."
            )
        y, batch_mean, batch_variance = x.normalise_by_batch(scale, bias, self.eps)

        def blend(running: Array, batch: Array) -> Array:
            return (self.decay * running + (1 - self.decay) * batch).astype(running.dtype)

        unbiased = batch_variance * (count / (count - 1))
        return y, {"mean": blend(mean, batch_mean), "variance": blend(variance, unbiased)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PerExample(BuiltIn):
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_range("eps", self.eps, 0, math.inf)

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        return _filled(x, scale=1, bias=0), {}


@dataclasses.dataclass(frozen=True)
class GroupNorm(_PerExample):
    """Normalise each example's `groups` runs of channels; see `ops.group_norm`."""

    groups: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("groups", self.groups)

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        scale, bias = require(params, "scale", "bias")
        return x.normalise_by_group(scale, bias, self.groups, self.eps), state


class LayerNorm(_PerExample):
    """Normalise the channels of each cell; see `ops.layer_norm`."""

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.layer_norm(x, *require(params, "scale", "bias"), eps=self.eps)


@dataclasses.dataclass(frozen=True)
class LocalResponseNorm(BuiltIn):
    """Damp each channel by the energy of its neighbours; see `ops.local_response_norm`."""

    size: int = 5
    _: dataclasses.KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def compute(self, params: Tree, x: Array) -> Array:
        return ops.local_response_norm(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class LayerScale(BuiltIn):
    """A learnt `scale` for each channel. Starting small, it starts a residual block near the identity."""

    scale_init: float = 1e-6

    def create(self, key: Array, x: jax.ShapeDtypeStruct) -> tuple[Tree, Tree]:
        return _filled(x, scale=self.scale_init), {}

    def extend(
        self, params: Tree, state: Tree, x: Chain, train: bool, key: Array | None
    ) -> tuple[Chain, Tree]:
        return x.scale(*require(params, "scale")), state


def _filled(x: jax.ShapeDtypeStruct, **values: float) -> Tree:
    return {name: jnp.full(x.shape[-1], value, jnp.float32) for name, value in values.items()}
