"""The usual optimisers and schedules for CNNs, assembled from optax."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from jaxcnn.checks import check_count, check_range
from jaxcnn.errors import unknown
from jaxcnn.training import paths


def make_optimizer(
    name: str,
    learning_rate: ArrayLike,
    *,
    steps: int,
    schedule: str = "cosine",
    warmup: float = 0.1,
    weight_decay: ArrayLike = 0.0,
    momentum: ArrayLike = 0.9,
    clip: ArrayLike | None = None,
    accumulate: int = 1,
    backbone_learning_rate: ArrayLike | None = None,
) -> optax.GradientTransformation:
    """An optimiser for a run of `steps` batches. The rates, decay, momentum and clip may be traced.

    Args:
        name: "sgd" (Nesterov), "adamw", or "muon" (on hidden kernels, with AdamW on the rest; its
            updates are scaled to AdamW's size, so one learning rate suits both).
        learning_rate: the schedule's peak.
        schedule: what follows the warm-up: "cosine" or "linear" decay to zero, or "constant".
        warmup: the share of the run over which the rate rises to its peak.
        weight_decay: on kernels alone. SGD adds it to the gradient; the others decouple it.
        momentum: SGD's and Muon's momentum, and Adam's `b1`.
        clip: the largest global norm of a gradient.
        accumulate: how many batches' gradients are averaged into one update.
        backbone_learning_rate: the peak for every layer but `head`.
    """
    check_count("accumulate", accumulate)
    rate = make_schedule(schedule, learning_rate, steps=max(steps // accumulate, 1), warmup=warmup)
    parts = [] if clip is None else [optax.clip_by_global_norm(clip)]
    if name == "sgd":
        parts += [optax.add_decayed_weights(weight_decay, kernels), optax.sgd(rate, momentum, nesterov=True)]
    elif name == "adamw":
        parts += [optax.adamw(rate, b1=momentum, weight_decay=weight_decay, mask=kernels)]
    elif name == "muon":
        muon = optax.contrib.muon(
            1.0, beta=momentum, muon_weight_dimension_numbers=_matrices, consistent_rms=0.2
        )
        # Muon's own decay would miss the head, or reach the biases. Its updates are already negated.
        parts += [muon, optax.add_decayed_weights(-1 * weight_decay, kernels), optax.scale_by_schedule(rate)]
    else:
        raise unknown("optimizer", name, ["sgd", "adamw", "muon"])
    if backbone_learning_rate is not None:
        parts += [scale_by_path({"backbone": backbone_learning_rate / learning_rate})]
    optimizer = optax.chain(*parts)
    return optimizer if accumulate == 1 else optax.MultiSteps(optimizer, accumulate).gradient_transformation()


def make_schedule(name: str, peak: ArrayLike, *, steps: int, warmup: float = 0.1) -> optax.Schedule:
    """A linear warm-up over the share `warmup` of `steps` updates, then "cosine", "linear" or "constant".

    >>> [round(float(make_schedule("linear", 1.0, steps=6, warmup=0.34)(step)), 2) for step in range(6)]
    [0.33, 0.67, 1.0, 0.75, 0.5, 0.25]
    """
    check_range("warmup", warmup, 0, 1)
    rising = min(int(warmup * steps), steps - 1)
    decays = {
        "cosine": optax.cosine_decay_schedule(1.0, steps - rising),
        "linear": optax.linear_schedule(1.0, 0.0, steps - rising),
        "constant": optax.constant_schedule(1.0),
    }
    if name not in decays:
        raise unknown("schedule", name, decays)
    shape = optax.join_schedules([lambda step: (step + 1) / (rising + 1), decays[name]], [rising])
    return lambda step: peak * shape(step)  # optax's own warm-up schedules cannot take a traced peak


def scale_by_path(factors: Mapping[str, ArrayLike]) -> optax.GradientTransformation:
    """Chained after an optimiser, multiply the learning rate by the factor of the first matching pattern."""

    def init(params: Any) -> optax.EmptyState:
        paths.check_patterns(factors, params)
        return optax.EmptyState()

    def scale(updates: Any, params: Any) -> Any:
        rules = [(paths.spelt_out(pattern, updates), factor) for pattern, factor in factors.items()]

        def scaled(path: str, update: jax.Array) -> jax.Array:
            return update * next((factor for patterns, factor in rules if paths.matches(path, patterns)), 1)

        return paths.map_paths(scaled, updates)

    return optax.GradientTransformation(init, optax.stateless(scale).update)


def kernels(params: Any) -> Any:
    """The mask for weight decay: true for kernels, false for biases and the scales of norms."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _matrices(params: Any) -> Any:
    """Muon sees a hidden kernel as a matrix with one column per output channel."""

    def axes(path: str, leaf: jax.Array) -> Any:
        if leaf.ndim < 2 or paths.matches(path, "head"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return paths.map_paths(axes, params)
