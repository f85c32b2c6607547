"""Recognising layer norm, however it is spelt: by its normal form."""

import contextlib
from typing import Any

import jax.numpy as jnp

from jaxcnn.compiler.algebra import Formula, Unknown, formula_of, is_arithmetic
from jaxcnn.compiler.constants import number
from jaxcnn.compiler.graph import Node, Value, ancestors, call, compact, is_reshape, reshaped, unshaped
from jaxcnn.ops.normalisation import LayerNorm

_X = Formula.atom("x")
_LONGEST = 48  # operations in a spelling


def sums_channels(value: Value) -> bool:
    """Whether it is a feature map's sum along its last axis."""
    if value.name != "reduce_sum" or not value.inputs[0].is_map:
        return False
    return tuple(value.params["axes"]) == (value.inputs[0].ndim - 1,)


def layer_norm(node: Node) -> Value | None:
    """`(x - mean) / sqrt(variance + eps)` over the channels, with any scale and bias."""
    root, visited = node.output, []
    if not root.is_map or not is_arithmetic(root) or root.dtype != jnp.float32 or root.shape[-1] == 1:
        return None

    def is_within(inner: Node) -> bool:
        value = inner.output
        visited.append(inner)
        passes = is_arithmetic(value) or is_reshape(value) or value.name == "broadcast_in_dim"
        return len(visited) < _LONGEST and (passes or sums_channels(value))

    for inner in ancestors([root], is_within):
        if sums_channels(inner.output) and inner.inputs[0].shape == root.shape:
            with contextlib.suppress(Unknown):
                return _matched(root, inner.inputs[0])
    return None


def _matched(root: Value, x: Value) -> Value:
    channels = x.shape[-1]
    mean, square = (Formula.atom("sum", power) * Formula.of(1 / channels) for power in (1, 2))
    variance = square - mean**2

    def of_map(value: Value) -> Formula | None:
        if value is x:
            return _X
        if (small := compact(value)).shape == x.shape:
            return None
        if small.shape == (*x.shape[:-1], 1):
            return formula_of(small, of_cells)
        if small.size == small.shape[-1] == channels if small.ndim else False:
            return Formula.atom("vector", unshaped(small))
        raise Unknown

    def of_cells(value: Value) -> Formula | None:
        if value.size != x.size // channels:
            raise Unknown
        if is_reshape(value):
            return formula_of(value.inputs[0], of_cells)
        if sums_channels(value) and value.inputs[0].shape == x.shape:
            return _summed(formula_of(value.inputs[0], of_map), channels)
        if value.name == "max" and 0 in (numbers := [number(operand) for operand in value.inputs]):
            clamped = formula_of(value.inputs[1 - numbers.index(0)], of_cells)
            return variance if clamped.key == variance.key else None  # which is never negative
        return None

    formula = formula_of(root, of_map)
    atoms: set[Any] = {atom for monomial in formula for atom, _ in monomial}
    eps = next((dict(atom[1]).get(frozenset(), 0.0) for atom in atoms if atom[0] == "pow"), 0.0)
    standard = (_X - mean) * (variance + Formula.of(eps)) ** -0.5
    vectors = [atom[1] for atom in atoms if atom[0] == "vector"]
    for scale in None, *vectors:
        for bias in None, *vectors:
            gain = Formula.of(1) if scale is None else Formula.atom("vector", scale)
            if formula.key == (standard * gain + (Formula.atom("vector", bias) if bias else Formula())).key:
                scale, bias = (
                    reshaped(vector, [channels]) if vector else call(_filled, size=channels, number=neutral)
                    for vector, neutral in ((scale, 1), (bias, 0))
                )
                return call(LayerNorm(eps), x, scale, bias)
    raise Unknown


def _filled(size: int, number: int) -> Any:
    return jnp.full(size, number, jnp.float32)


def _summed(formula: Formula, count: int) -> Formula:
    total = Formula()
    for monomial, coefficient in formula.items():
        others: dict[Any, int] = dict(monomial)
        power = others.pop(("x",), 0)
        if any(atom[0] != "sum" for atom in others):
            raise Unknown
        term = Formula({frozenset(others.items()): coefficient})
        total += term * (Formula.atom("sum", power) if power else Formula.of(count))
    return total
