"""A trained model for inputs with another number of channels."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxcnn.data import Preprocessing
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.trained import Trained
from jaxcnn.models.weights import blank_weights
from jaxcnn.text import path_text


def for_channels(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Per-channel statistics, or their mean if they are of other channels."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),)


def with_channels(steps: Preprocessing, channels: int) -> Preprocessing:
    """The same preprocessing for that many channels."""
    mean, std = (for_channels(values, channels) for values in (steps.mean, steps.std))
    offset = steps.offset if channels == steps.shape[-1] else ()
    return dataclasses.replace(steps, shape=(*steps.shape[:-1], channels), mean=mean, std=std, offset=offset)


def adapted(trained: Trained, steps: Preprocessing) -> Trained:
    """The model with this preprocessing, and with the kernels that read its input fitted to its channels.

    As in timm, one channel gets the sum of the old kernels. More get them in turn, scaled to keep the sum.
    """
    old, new = trained.preprocessing.shape[-1], steps.shape[-1]

    def fitted(path: jax.tree_util.KeyPath, array: Array, blank: jax.ShapeDtypeStruct) -> Array:
        if array.shape == blank.shape:
            return array
        if (
            array.ndim < 3
            or blank.shape != (*array.shape[:-2], new, array.shape[-1])
            or array.shape[-2] != old
        ):
            name = path_text(path[1:])
            raise JaxcnnError(
                f"the model takes {trained.preprocessing.describe()} but the data is {steps.describe()}, and "
                f"{name} cannot be adapted to that. Load the data with preprocessing=trained.preprocessing."
            )
        return array.sum(-2, keepdims=True) if new == 1 else array[..., np.arange(new) % old, :] * (old / new)

    blank = blank_weights(trained.model, steps)
    with jax.ensure_compile_time_eval():  # a sweep plans its members under a trace
        params, state = jax.tree.map_with_path(fitted, (trained.params, trained.state), blank)
    return dataclasses.replace(trained, params=params, state=state, preprocessing=steps)
