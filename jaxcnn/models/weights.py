"""Weights by name: reading them, and fitting them to a model strictly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxcnn import nn
from jaxcnn.data import Preprocessing
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.layer import Tree
from jaxcnn.text import path_text

_LISTED = 12  # names of each kind in an error


def example_for(preprocessing: Preprocessing) -> Any:
    """The shape and dtype of a normalised batch."""
    return jax.eval_shape(preprocessing.normalise, preprocessing.example(2))


def blank_weights(model: nn.Layer, preprocessing: Preprocessing) -> tuple[Tree, Tree]:
    """The shapes of a model's params and state, found without drawing any."""
    return jax.eval_shape(model.init, jax.random.key(0), example_for(preprocessing))


def by_name(params: Tree, state: Tree) -> dict[str, Any]:
    """Each array of any two pytrees under its path, such as `params/stem/conv/kernel`, as a file holds it."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path({"params": params, "state": state}):
        if (name := path_text(path)) in arrays:
            raise JaxcnnError(f"two of the model's arrays have the path {name}. Rename one.")
        if is_key(leaf):
            is_blank = isinstance(leaf, jax.ShapeDtypeStruct)
            leaf = jax.eval_shape(jax.random.key_data, leaf) if is_blank else jax.random.key_data(leaf)
        arrays[name] = leaf
    return arrays


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file."""
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise JaxcnnError(f"{path} is damaged ({error}). Copy or download it again.") from error


def check_weights(arrays: Mapping[str, Any], wanted: Mapping[str, Any], whose: str) -> None:
    """Refuse arrays that are not exactly the wanted ones, listing each difference."""
    faults = {
        "missing": [name for name in wanted if name not in arrays],
        "extra": [name for name in arrays if name not in wanted],
        "misshapen": [
            f"{name} is {np.shape(arrays[name])}, not {array.shape}"
            for name, array in wanted.items()
            if name in arrays and np.shape(arrays[name]) != array.shape
        ],
    }
    lines = [
        f"\n  {fault} ({len(names)}): {'; '.join(names[:_LISTED])}{'; ...' * (len(names) > _LISTED)}"
        for fault, names in faults.items()
        if names
    ]
    if lines:
        raise JaxcnnError(f"{whose} do not fit the model. Use the model they were made for.{''.join(lines)}")


def fill(blank: tuple[Tree, Tree], arrays: Mapping[str, Any], whose: str) -> tuple[Tree, Tree]:
    """Params and state like the blank ones, holding the named arrays."""
    wanted = by_name(*blank)
    check_weights(arrays, wanted, whose)
    filled = jax.tree.unflatten(jax.tree.structure(blank), jax.device_put([arrays[name] for name in wanted]))
    return jax.tree.map(
        lambda like, bits: jax.random.wrap_key_data(bits, dtype=like.dtype) if is_key(like) else bits,
        blank,
        filled,
    )


def is_key(leaf: Any) -> bool:
    """Whether it is a random key, which a file holds as its bits."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
