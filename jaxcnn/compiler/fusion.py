"""The rules that fuse our ops. Two ops join only where the value between them has one reader."""

import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxcnn.compiler.graph import Node, Rule, Value, call, is_op, is_reshape, with_results
from jaxcnn.ops.activations import IDENTITY
from jaxcnn.ops.convolution import KERNEL, OUTPUT, Convolution
from jaxcnn.ops.epilogue import AfterBias, Epilogue, Given
from jaxcnn.ops.fused import Pipeline, Stage, can_follow, can_precede
from jaxcnn.ops.moments import Differentiable, Moments
from jaxcnn.ops.normalisation import BatchNorm, LayerNorm
from jaxcnn.ops.pooling import MaxPool, WindowSum
from jaxcnn.ops.resampling import after_upsampling, spread_kernel
from jaxcnn.ops.rounding import Rounding

_BIAS = Epilogue(Given(bias=True))


def _changed(epilogue: Value, *more: Value, **changes: Any) -> Value:
    return call(dataclasses.replace(epilogue.op, **changes), *epilogue.inputs, *more)


def _is_convolution(op: Any) -> bool:
    return isinstance(op, Convolution) and op.solve_for != KERNEL


def _measures_batch(op: Any) -> bool:
    return isinstance(op, Moments) and not op.per_example


def _before_widening(value: Value) -> Value | None:
    is_widened = value.name == "convert_element_type" and value.dtype == jnp.float32
    return value.inputs[0] if is_widened and value.inputs[0].dtype == jnp.bfloat16 else None


def narrow_norm(node: Node) -> Value | list[Value] | None:
    """Norms work in float32 by themselves, so they need no conversion on the way in or out."""
    if isinstance(node.op, Moments | Differentiable) and (x := _before_widening(node.inputs[0])):
        return call(node.op, x, *node.inputs[1:]).siblings
    if node.name != "convert_element_type" or not is_op(norm := node.inputs[0], Epilogue | LayerNorm):
        return None
    x = _before_widening(norm.inputs[0])
    return call(norm.op, x, *norm.inputs[1:]) if x and x.dtype == node.output.dtype else None


def _before_narrowing(value: Value) -> Value | None:
    if value.name == "convert_element_type":
        return (
            value.inputs[0] if (value.inputs[0].dtype, value.dtype) == (jnp.float32, jnp.bfloat16) else None
        )
    is_view = is_reshape(value) or value.name in ("transpose", "flipped", "regrouped")
    if value.node and is_view and (source := _before_narrowing(value.inputs[0])):
        return call(value.node.op, source, **value.params)
    return None


def master_weights(node: Node) -> Value | None:
    """A convolution rounds its weights as it packs them, and sums their gradient in float32."""
    if _is_convolution(node.op) and (kernel := _before_narrowing(node.inputs[1])):
        return call(node.op, node.inputs[0], kernel)
    return None


def rounding(node: Node) -> Value | None:
    """A feature map is rounded by a kernel."""
    if node.name == "convert_element_type" and node.output.is_map and (x := _before_narrowing(node.output)):
        return call(Rounding(), x)
    return None


def moments_after_bias(node: Node) -> list[Value] | None:
    """A bias only moves the mean."""
    if not _measures_batch(node.op) or node.inputs[0].op != _BIAS or node.inputs[0].uses != 2:
        return None
    x, bias = node.inputs[0].inputs
    if bias.shape != node.output.shape:
        return None
    bias = call(lax.convert_element_type, bias, new_dtype=node.output.dtype)
    mean, offset, variance = call(node.op, x).siblings
    return [mean, call(lax.add, offset, call(lax.stop_gradient, bias)), variance]


def batch_norm_after_bias(node: Node) -> Value | None:
    """So before a BatchNorm it is never added."""
    if not isinstance(node.op, Epilogue) or not isinstance(node.op.affine, BatchNorm):
        return None
    x, mean, _, _, *rest = node.inputs
    if mean.inputs[0] is x or not isinstance(mean.op, Moments):
        return None
    return call(node.op, mean.inputs[0], *mean.siblings, *rest)


def convolution_of_upsampled(node: Node) -> Value | None:
    """A convolution of repeated cells is a transposed one of the cells themselves, with a summed kernel."""
    return _of_upsampled(node.op, *node.inputs) if _is_convolution(node.op) else None


def _of_upsampled(op: Convolution, x: Value, kernel: Value) -> Value | None:
    if not (is_op(x, WindowSum) and x.op.is_upsampling and x.op.weight == 1):
        return None
    if (transposed := after_upsampling(op, x.op.window)) is None:
        return None
    return call(transposed, x.inputs[0], call(spread_kernel, kernel, factors=x.op.window.size))


def convolution_of_joined(node: Node) -> Value | None:
    """A convolution of joined maps is a sum over the maps, each with its part of the kernel."""
    if not _is_convolution(node.op) or (node.op.solve_for, node.op.groups) != (OUTPUT, 1):
        return None
    x, kernel = node.inputs
    if x.name != "concatenate" or x.params["dimension"] != x.ndim - 1 or x.uses > 1:
        return None
    if (len(x.inputs) - 1) * node.output.size > x.size:  # the partial sums would outweigh the copy
        return None
    total, ends = None, itertools.accumulate(part.shape[-1] for part in x.inputs)
    for part, end in zip(x.inputs, ends, strict=True):
        share = call(
            lax.slice_in_dim, kernel, start_index=end - part.shape[-1], limit_index=end, axis=x.ndim - 2
        )
        result = _of_upsampled(node.op, part, share) or call(node.op, part, share)
        total = result if total is None else call(Epilogue(residual=True), result, total)
    return total


def affine_after_bias(node: Node) -> Value | None:
    """A bias before a stored norm moves its mean."""
    if (
        not isinstance(node.op, Epilogue)
        or node.op.affine.measures
        or not node.op.affine.name
        or node.op.per_example
    ):
        return None
    x, *vectors = node.inputs
    if x.op != _BIAS or x.uses > 1:
        return None
    return call(dataclasses.replace(node.op, affine=AfterBias(node.op.affine)), *x.inputs, *vectors)


def bias_after_residual(node: Node) -> Value | None:
    """Sums may go in any order."""
    if node.op != _BIAS or not is_op(x := node.inputs[0]) or x.op != Epilogue(residual=True):
        return None
    return call(dataclasses.replace(_BIAS, residual=True), x.inputs[0], node.inputs[1], x.inputs[1])


def residual(node: Node) -> Value | None:
    """A sum of feature maps joins the epilogue, or the convolution, that makes either."""
    if node.name not in ("add", "add_any") or any(value.shape != node.output.shape for value in node.inputs):
        return None
    for x, other in itertools.permutations(node.inputs):
        if is_op(x, Epilogue) and not (x.op.residual or x.op.pool) and x.op.activation == IDENTITY:
            return _changed(x, other, residual=True)
        if is_op(x) and _is_convolution(x.op):
            return call(Epilogue(residual=True), x, other)
    return None


def activation(node: Node) -> Value | None:
    """An activation joins the epilogue, or the sum, before it."""
    if not isinstance(node.op, Epilogue) or node.op != Epilogue(activation=node.op.activation):
        return None
    (x,) = node.inputs
    if is_op(x, Epilogue) and x.op.activation == IDENTITY and not x.op.pool:
        return _changed(x, activation=node.op.activation)
    if x.name == "add" and x.uses == 1 and all(value.is_map and value.shape == x.shape for value in x.inputs):
        return call(dataclasses.replace(node.op, residual=True), *x.inputs)
    return None


def max_pool(node: Node) -> list[Value] | None:
    """A max pool joins an epilogue that keeps the order of the cells, or reverses it."""
    if not isinstance(node.op, MaxPool) or not is_op(x := node.inputs[0], Epilogue) or node.outputs[1].uses:
        return None
    window, op = node.op.window, x.op
    axes = zip(window.padding, window.size, window.dilation, strict=True)
    never_empty = all(max(pair) < size and dilation == 1 for pair, size, dilation in axes)
    if op.residual or op.pool or op.per_example or not (op.activation.commutes_with_max and never_empty):
        return None
    return [_changed(x, pool=window), node.outputs[1]]


def _stages(node: Any) -> tuple[Stage, ...]:
    if isinstance(node.op, Pipeline):
        return node.op.parts
    if _is_convolution(node.op):
        kernel = node.inputs[1].shape
        return (Stage(node.op, 1, depthwise=kernel[-2] == 1 < node.op.groups == kernel[-1]),)
    return (Stage(node.op, len(node.inputs) - 1),)


def pipeline(node: Node) -> Value | None:
    """Convolutions take on the epilogues before and after them."""
    if not (_is_convolution(node.op) or can_follow(node.op)) or not is_op(x := node.inputs[0]):
        return None
    last = _stages(x)[-1].op
    if not (can_precede(last, node.op) or (_is_convolution(last) and can_follow(node.op))):
        return None
    return with_results(
        Node(Pipeline(_stages(x) + _stages(node)), [*x.inputs, *node.inputs[1:]], {}), [node.output]
    )


def measured_on_the_way(node: Node) -> list[Value] | None:
    """A convolution measures the moments of what it writes."""
    if not _measures_batch(node.op) or (x := node.inputs[0]).op is None or x.node is None:
        return None
    *_, before, last = None, *(stage.op for stage in _stages(x))
    if not (_is_convolution(last) or (_is_convolution(before) and can_follow(last) and last.only_adds)):
        return None
    x.node.op = Pipeline(_stages(x) + _stages(node))  # in place, since other nodes read from it already
    x.node.outputs += [Value.like(moment, node=x.node) for moment in node.outputs]
    return x.node.outputs[1:]


def simplest(node: Node) -> None:
    """A pipeline of one pass is that pass."""
    if isinstance(node.op, Pipeline):
        node.op = node.op.simplest()


RULES: list[list[Rule]] = [
    [narrow_norm, master_weights],
    [moments_after_bias, batch_norm_after_bias, convolution_of_upsampled, convolution_of_joined],
    [affine_after_bias, bias_after_residual, residual, activation, max_pool],
    [pipeline, measured_on_the_way],
    [simplest, rounding],
]
