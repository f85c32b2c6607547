"""What the loop runs on the devices: a trainer's functions, compiled for one model or for many members."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcnn.data.losses import Loss
from jaxcnn.data.trees import take
from jaxcnn.models import Trained
from jaxcnn.training import checkpoints
from jaxcnn.training.checkpoints import Arrays
from jaxcnn.training.devices import Layout
from jaxcnn.training.metrics import Metrics
from jaxcnn.training.problems import Problem
from jaxcnn.training.scoring import Scorer, outputs_of
from jaxcnn.training.step import Batch, TrainState, Weights
from jaxcnn.training.trainers import Plan

Values = Mapping[str, Any]  # the settings in which a program's members differ


class Program:
    """Each of `init`, `steps` and `end_epoch` takes the members' values first, and gives their states.

    Args:
        plan: makes a member from its values, which are traced; or from none, the first member.
        loss: what validation scores by, or None for the task's loss.
    """

    def __init__(
        self,
        plan: Callable[[Values], Plan],
        problem: Problem,
        layout: Layout,
        metrics: Metrics,
        loss: Loss | None,
    ) -> None:
        self.plan, self.problem, self.layout = plan, problem, layout
        self.first = plan({})
        self.init = layout.compile(self._init, 2)
        self.steps = layout.compile(self._steps, 3, donate_argnums=1)
        self.end_epoch = layout.compile(lambda values, *rest: plan(values).trainer.end_epoch(*rest), 3)
        self.score = Scorer(self._forward, loss, metrics, layout)

    @functools.cached_property
    def shapes(self) -> TrainState:
        """Of one member's state."""
        return jax.eval_shape(self._init, {}, np.uint32(0), self.first.start)

    def weights(self, state: TrainState) -> Weights:
        """The part of the members' states to predict with."""
        return self.first.trainer.weights(state)

    def trained(self, weights: Arrays, plan: Plan) -> Trained:
        """The model of a member with this plan, from its weights on the host."""
        params, state = jax.device_put(checkpoints.unflatten(weights, self.weights(self.shapes)))
        task = self.problem.task
        return Trained(plan.trainer.model, params, state, task.classes, self.problem.preprocessing, task)

    def _init(self, values: Values, seed: Array, start: Weights | None) -> TrainState:
        plan = self.plan(values)
        # The starting weights come as an argument, not as constants, unless the values have changed them.
        start = jax.tree.map(
            lambda own, given: own if isinstance(own, jax.core.Tracer) else given, plan.start, start
        )
        return plan.trainer.init(jax.random.key(seed), self.problem.model_inputs, start)

    def _steps(
        self, values: Values, state: TrainState, rows: Array, arrays: Batch, count: Array
    ) -> tuple[TrainState, Array]:
        def batch_at(index: Array) -> Batch:
            return self.layout.split(take(arrays, rows[index]))

        return self.plan(values).trainer.steps(state, batch_at, count, len(rows))

    def _forward(self, member: tuple[Values, Weights], x: Any) -> Any:
        values, weights = member
        return outputs_of(
            self.plan(values).trainer.model, self.problem.preprocessing, self.problem.task, weights, x
        )
