"""A user's own loss, with its targets made to fit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.data import VOID, Task
from jaxcnn.data.losses import Loss
from jaxcnn.data.trees import rebuilt
from jaxcnn.ops.operands import is_float
from jaxcnn.training import jaxprs


def for_task(task: Task, own: Loss) -> Loss:
    """A user's loss, in the user's units and without void pixels."""

    def loss(outputs: Any, targets: Any) -> Array:
        values = aligned(own)(task.decode(outputs) if task.mean else outputs, targets)
        if task.kind != "segmentation" or is_float(targets) or jnp.shape(values) != targets.shape:
            return values
        counted = targets != VOID
        return jnp.where(counted, values, 0) / jnp.maximum(counted.mean(), 1 / counted.size)

    return loss


def aligned(loss: Loss) -> Loss:
    """The loss, safe from broadcasting targets of shape `(N,)` against outputs of `(N, 1)`, or the reverse.

    Some losses see to that themselves, and others pair up examples on purpose. So both forms are traced, and
    the targets are reshaped only if that spares the loss an error, or arrays larger than its outputs.

    >>> aligned(jnp.subtract)(jnp.ones((3, 1)), jnp.ones(3)).shape
    (3, 1)
    >>> aligned(lambda outputs, targets: outputs[:, 0] - targets)(jnp.ones((3, 1)), jnp.ones(3)).shape
    (3,)
    """

    def safe(outputs: Any, targets: Any) -> Array:
        leaves, said = jax.tree.leaves(targets), jax.tree.leaves(outputs)
        for index, leaf in enumerate(leaves):
            for output in said[index : index + 1] if len(said) == len(leaves) else said:
                if output.shape == (*leaf.shape, 1) or leaf.shape == (*output.shape, 1):
                    other = [*leaves[:index], leaf.reshape(output.shape), *leaves[index + 1 :]]
                    leaves = min(leaves, other, key=lambda y: _excess(loss, outputs, rebuilt(targets, y)))
                    break
        return loss(outputs, rebuilt(targets, leaves))

    return safe


def _excess(loss: Loss, outputs: Any, targets: Any) -> float:
    """The size of all that a loss computes that is larger than any output. Infinite if it fails."""
    try:
        with jax.numpy_rank_promotion("allow"):
            program = jaxprs.traced(loss, outputs, targets)
    except Exception:  # raised again if the other form fails too
        return math.inf
    limit = max(output.size for output in jax.tree.leaves(outputs))
    results = (var.aval for each in jaxprs.nested(program) for step in each.eqns for var in step.outvars)
    return sum(size for result in results if (size := getattr(result, "size", 0)) > limit)
