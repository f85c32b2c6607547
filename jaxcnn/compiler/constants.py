"""Small values that are known while tracing. NumPy works them out, since JAX would compile each step."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcnn.compiler.graph import Value, compact, is_reshape

LARGEST = 2**16
_DEEPEST = 16
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "lt": np.less,
    "gt": np.greater,
    "select_n": lambda which, *cases: np.choose(which, cases),
    **dict.fromkeys(["convert_element_type", "pvary"], np.asarray),
}


def known(value: Value, depth: int = 0) -> np.ndarray | None:
    """The value's cells, if they follow from constants."""
    if value.size > LARGEST or depth > _DEEPEST or not isinstance(value.dtype, np.dtype):
        return None
    if value.node is None:
        return (
            None
            if value.constant is None or isinstance(value.constant, jax.Array)
            else np.asarray(value.constant)
        )
    if value.name == "iota" and value.ndim == 1:
        return np.arange(value.size).astype(value.dtype)
    function = (lambda x: x.reshape(value.shape)) if is_reshape(value) else _FUNCTIONS.get(value.name)
    operands = []
    for operand in value.inputs if function else ():
        if (cells := known(operand, depth + 1)) is None:
            return None
        operands.append(cells)
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands)).astype(value.dtype) if function else None


def number(value: Value) -> float | None:
    """The one number that fills the value, if it is known."""
    small = compact(value)
    cells = known(small) if small.size == 1 else None
    return None if cells is None or cells.dtype.kind == "c" else float(cells.item())
