"""Which task labels are for, where nobody has said. All guessing of that is here."""

from collections.abc import Sequence

import numpy as np


def kind_of_array(y: np.ndarray, sides: Sequence[tuple[int, ...]], *, has_classes: bool) -> str:
    """The task of labels in an array. `sides` are the spatial shapes that make them per pixel."""
    shape = y.shape[1:]
    if y.dtype.kind != "f" or has_classes:
        if shape in ((), (1,)) or y.dtype.kind == "U":
            return "classification"
        if shape in sides or (shape[-1] == 1 and shape[:-1] in sides):
            return "segmentation"
    if len(shape) == 1 and shape[0] > 1 and shape not in sides and ((y == 0) | (y == 1)).all():
        return "classification" if are_one_hot(y) else "multilabel"
    return "classification" if has_classes else "regression"


def are_one_hot(y: np.ndarray) -> bool:
    """Whether each row along the last axis holds a one among zeros."""
    return y.dtype.kind != "U" and bool(((y != 0).sum(-1) == 1).all() and (y.sum(-1) == 1).all())
