"""How much predictions change when the input shifts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn import compiler, nn
from jaxcnn.checks import check_count
from jaxcnn.errors import ShapeError, unknown
from jaxcnn.nn.layer import Tree
from jaxcnn.window import spatial_shape

_MODES = ("edge", "wrap", "reflect")


@dataclasses.dataclass(frozen=True)
class ShiftConsistency:
    """Means over examples and shifts.

    Attributes:
        agreement: how often the predicted class is that of the unshifted input.
        change: the share of the probability that moves to other classes, from 0 to 1.
    """

    agreement: float
    change: float


def shift_consistency(
    model: nn.Layer,
    params: Tree,
    state: Tree,
    x: Array,
    *,
    max_shift: int = 2,
    pad_mode: str = "edge",
    batch_size: int = 64,
) -> ShiftConsistency:
    """Compare a classifier's predictions for `x` with those for `x` moved by 1 to `max_shift` cells.

    Shifts go both ways along each spatial axis in turn, and `pad_mode` fills the gap as in `ops.conv`. After
    Zhang, "Making Convolutional Networks Shift-Invariant Again", 2019.
    """
    check_count("max_shift", max_shift)
    check_count("batch_size", batch_size)
    if pad_mode not in _MODES:
        raise unknown("pad_mode", pad_mode, _MODES)
    sizes = spatial_shape(x.shape)
    if not len(x) or max_shift >= max(sizes):
        raise ShapeError(f"got shape {x.shape} but needs an example or more, longer than {max_shift=}.")

    @jax.jit
    def predict(params: Tree, state: Tree, x: Array) -> Array:
        y = compiler.with_logits(lambda: model.apply(params, state, x)[0]).logits.astype(jnp.float32)
        if y.ndim != 2 or y.shape[-1] < 2:
            raise ShapeError(f"the model's output has shape {y.shape}, but this needs (batch, classes).")
        return jax.nn.softmax(y)

    agreements, changes = [], []
    for batch in np.split(np.asarray(x), range(batch_size, len(x), batch_size)):
        still = np.asarray(predict(params, state, batch))
        for axis, size in enumerate(sizes, 1):
            cells = np.pad(np.arange(size), max_shift, pad_mode)  # type: ignore[call-overload]
            for start in (*range(max_shift), *range(max_shift + 1, 2 * max_shift + 1)):
                moved = np.asarray(predict(params, state, batch.take(cells[start : start + size], axis)))
                changes.append(np.abs(moved - still).sum(-1) / 2)
                agreements.append((moved.argmax(-1) == still.argmax(-1)) & ~np.isnan(changes[-1]))
    return ShiftConsistency(float(np.concatenate(agreements).mean()), float(np.concatenate(changes).mean()))
