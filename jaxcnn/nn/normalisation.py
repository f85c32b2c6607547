"""Normalisation layers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import ops
from jaxcnn.checks import check_count, check_range
from jaxcnn.errors import ShapeError
from jaxcnn.nn.layer import Example, Layer, Tree, Weightless, require, single
from jaxcnn.ops.normalisation import normalise_by_batch
from jaxcnn.ops.operands import floating, per_channel, spread
from jaxcnn.text import path_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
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

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return _filled(x, scale=self.scale_init, bias=0), _filled(x, mean=0, variance=1)

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        scale, bias = require(params, "scale", "bias")
        mean, variance = require(state, "mean", "variance")
        count = math.prod(single(x).shape[:-1])
        if not train or self.frozen or isinstance(state, _Held) or count == 0:
            return ops.batch_norm(x, scale, bias, mean, variance, eps=self.eps), state
        if count == 1:
            raise ShapeError(
                f"got shape {x.shape}, one value per channel, but needs two or more to train. "
                "Use a larger batch, or BatchNorm(frozen=True)."
            )
        y, batch_mean, batch_variance = normalise_by_batch(x, scale, bias, self.eps)

        def blend(running: Array, batch: Array) -> Array:
            return (self.decay * running + (1 - self.decay) * batch).astype(running.dtype)

        unbiased = batch_variance * (count / (count - 1))
        return y, {"mean": blend(mean, batch_mean), "variance": blend(variance, unbiased)}


class _Held(dict[str, Any]):
    """The state of a BatchNorm that must not update it. As part of the state, the mark reaches any layer."""


jax.tree_util.register_pytree_node(_Held, lambda held: ([dict(held)], None), lambda _, parts: _Held(*parts))


def hold_statistics(state: Tree, is_frozen: Callable[[str], bool]) -> Tree:
    """A state under which each BatchNorm whose path `is_frozen` acts as a frozen one, wherever it lies."""

    def is_statistics(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() == {"mean", "variance"}

    def hold(path: Any, node: Any) -> Any:
        frozen = is_statistics(node) and is_frozen(path_text(path))
        return _Held(node) if frozen else node

    return jax.tree.map_with_path(hold, state, is_leaf=is_statistics)


def release_statistics(state: Tree) -> Tree:
    """The state without the marks of `hold_statistics`."""

    def is_held(node: Any) -> bool:
        return isinstance(node, _Held)

    return jax.tree.map(lambda node: dict(node) if is_held(node) else node, state, is_leaf=is_held)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PerExample(Layer):
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_range("eps", self.eps, 0, math.inf)

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return _filled(x, scale=1, bias=0), {}


@dataclasses.dataclass(frozen=True)
class GroupNorm(_PerExample):
    """Normalise each example's `groups` runs of channels; see `ops.group_norm`."""

    groups: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("groups", self.groups)

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        scale, bias = require(params, "scale", "bias")
        return ops.group_norm(single(x), scale, bias, groups=self.groups, eps=self.eps), state


class LayerNorm(_PerExample):
    """Normalise the channels of each cell; see `ops.layer_norm`."""

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        return ops.layer_norm(single(x), *require(params, "scale", "bias"), eps=self.eps), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlobalResponseNorm(_PerExample):
    """`x + scale * x * n / (mean(n) + eps) + bias`, where `n` is each channel's L2 norm over the image.

    It starts as the identity. Woo et al., "ConvNeXt V2", 2023.
    """

    eps: float = 1e-6

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return _filled(x, scale=0, bias=0), {}

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        (x,) = floating(single(x))
        scale, bias = require(params, "scale", "bias")
        scale, bias = per_channel(x, scale=scale, bias=bias)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        energy = jnp.sum((wide * wide.conj()).real, tuple(range(1, x.ndim - 1)), keepdims=True)
        norms = jnp.sqrt(energy + 1e-30)  # a channel of zeros would otherwise have no gradient
        gain = 1 + spread(scale, x.ndim) * norms / (norms.mean(-1, keepdims=True) + self.eps)
        return x * gain.astype(x.dtype) + spread(bias, x.ndim).astype(x.dtype), state


@dataclasses.dataclass(frozen=True)
class LocalResponseNorm(Weightless):
    """Damp each channel by the energy of its neighbours; see `ops.local_response_norm`."""

    size: int = 5
    _: dataclasses.KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def __call__(self, x: Array) -> Array:
        return ops.local_response_norm(x, **vars(self))


@dataclasses.dataclass(frozen=True)
class LayerScale(Layer):
    """A learnt `scale` for each channel. Starting small, it starts a residual block near the identity."""

    scale_init: float = 1e-6

    def init(self, key: Array, x: Example) -> tuple[Tree, Tree]:
        return _filled(x, scale=self.scale_init), {}

    def apply(
        self, params: Tree, state: Tree, x: Tree, *, train: bool = False, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        (scale,) = per_channel(single(x), scale=require(params, "scale")[0])
        return x * spread(scale, x.ndim).astype(jnp.result_type(x, float)), state


def _filled(x: Example, **values: float) -> Tree:
    return {name: jnp.full(single(x).shape[-1], value, jnp.float32) for name, value in values.items()}
