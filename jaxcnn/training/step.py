"""The training step. Everything here is pure, and works under jit, vmap and sharding."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcnn import compiler, nn
from jaxcnn.data.losses import Loss, cross_entropy
from jaxcnn.errors import JaxcnnError
from jaxcnn.nn.normalisation import hold_statistics, release_statistics
from jaxcnn.ops.operands import is_float, precise
from jaxcnn.training import losses, paths, updates

Tree = Any  # a pytree of arrays
Batch = tuple[Tree, Tree]  # inputs and targets
Weights = tuple[Tree, Tree]  # a model's params and state


class TrainState(NamedTuple):
    """All that training changes."""

    step: Array
    key: Array  # never advanced: each step folds its number in
    params: Tree
    state: Tree
    optimizer: Any
    average: Weights | None  # to predict with, if these differ: the parameters that train, and the state


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """A model and how it learns. Any number in it may be traced, so build it inside `jax.vmap` to sweep.

    >>> trainer = Trainer(nn.Dense(2), optax.sgd(0.5))
    >>> batch = jnp.eye(2), jnp.arange(2)
    >>> state = trainer.init(jax.random.key(0), batch[0])
    >>> state, first = trainer.step(state, batch)
    >>> state, second = trainer.step(state, batch)
    >>> bool(second < first)
    True

    Args:
        loss: from float32 outputs and targets to an array, whose mean is minimised.
        prepare: from a key, inputs and targets to the inputs and targets to learn from.
        freeze: patterns of the parameter paths that stay as they are. They are not differentiated and the
            optimiser never sees them. A BatchNorm among them keeps its statistics too.
        freeze_statistics: keep the statistics of every BatchNorm.
        average: the decay per step of a moving average of the weights, which `weights` then returns.
        dtype: what the model computes in. Weights, statistics and the loss stay in float32.
    """

    model: nn.Layer
    optimizer: optax.GradientTransformation
    loss: Loss = cross_entropy
    _: dataclasses.KW_ONLY
    prepare: Callable[[Array, Tree, Tree], Batch] | None = None
    freeze: paths.Patterns = ()
    freeze_statistics: bool = False
    average: ArrayLike | None = None
    dtype: DTypeLike | None = None

    def init(self, key: Array, x: Any, weights: Weights | None = None) -> TrainState:
        """The state before the first step: new weights for model inputs like `x`, or a copy of `weights`."""
        weights_key, steps_key = jax.random.split(key)
        params, state = _copy(self.model.init(weights_key, x) if weights is None else weights)
        paths.check_patterns(self.freeze, params)
        trainable = paths.trainable(params, self.freeze)
        if not jax.tree.leaves(trainable):
            raise JaxcnnError("no parameter is left to train. Freeze fewer, or add a layer with weights.")
        optimizer = updates.init(self.optimizer, trainable)
        is_schedule_free = updates.evaluation_params(optimizer, trainable) is not None
        if is_schedule_free and self.average is not None:
            raise JaxcnnError("a schedule-free optimizer averages the weights itself. Leave `average` out.")
        average = _copy((trainable, state)) if is_schedule_free or self.average is not None else None
        return TrainState(jnp.zeros((), jnp.int32), steps_key, params, state, optimizer, average)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        """Learn from one batch. Returns the new state, and the loss before the update."""
        data_key, model_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        x, y = batch if self.prepare is None else self.prepare(data_key, *batch)
        frozen = "*" if self.freeze_statistics else paths.spelt_out(self.freeze, state.params)

        @compiler.when_traced  # with the model, so that a kernel does the rounding
        def apply(model: nn.Layer, params: Tree, held: Tree, x: Tree) -> tuple[Tree, Tree]:
            if self.dtype is not None:  # beside an image, integers may be indices
                x = jax.tree.map(lambda v: v.astype(self.dtype) if is_float(v) or v is x else v, x)
            return model.apply(params, held, x, train=True, key=model_key)

        def objective(trainable: Tree, model_state: Tree = state.state) -> tuple[Array, Tree]:
            params = paths.overlaid(state.params, trainable)
            held = hold_statistics(model_state, lambda path: paths.matches(path, frozen))
            outputs, held = apply(self.model, params, held, x)
            return jnp.mean(losses.aligned(self.loss)(jax.tree.map(precise, outputs), y)), release_statistics(
                held
            )

        trainable = paths.trainable(state.params, self.freeze)
        (loss, model_state), gradients = jax.value_and_grad(objective, has_aux=True)(trainable)
        changes, optimizer = updates.update(
            self.optimizer, gradients, state.optimizer, trainable, loss, lambda params: objective(params)[0]
        )
        trainable = optax.apply_updates(trainable, changes)
        average = self._averaged(state, (trainable, model_state))
        if state.average and (evaluated := updates.evaluation_params(optimizer, trainable)) is not None:
            average = evaluated, objective(evaluated, state.average[1])[1]  # with statistics of their own
        params = paths.overlaid(state.params, trainable)
        return TrainState(state.step + 1, state.key, params, model_state, optimizer, average), loss

    def steps(
        self, state: TrainState, batch_at: Callable[[Array], Batch], count: ArrayLike, limit: int
    ) -> tuple[TrainState, Array]:
        """Learn from `batch_at(0)` to `batch_at(count - 1)` in one loop, which reuses its temporaries.

        `count` may be traced, so one compilation serves any count up to `limit`. Returns the new state
        and `limit` losses, of which the first `count` are filled in.
        """

        def body(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, loss = self.step(carry[0], batch_at(index))
            return state, carry[1].at[index].set(loss.astype(jnp.float32))

        return lax.fori_loop(0, count, body, (state, jnp.zeros(limit, jnp.float32)))

    def end_epoch(self, state: TrainState, loss: ArrayLike) -> TrainState:
        """Tell the optimiser an epoch's validation loss. `reduce_on_plateau` goes by it; others ignore it."""
        trainable = paths.trainable(state.params, self.freeze)
        return state._replace(optimizer=updates.end_epoch(self.optimizer, state.optimizer, trainable, loss))

    def weights(self, state: TrainState) -> Weights:
        """The params and state to predict with: the averaged or schedule-free ones, if there are any."""
        if state.average is None:
            return state.params, state.state
        return paths.overlaid(state.params, state.average[0]), state.average[1]

    def _averaged(self, state: TrainState, weights: Weights) -> Weights | None:
        # Statistics are averaged along with the weights: the latest ones describe other weights.
        if self.average is None:
            return None
        rate = jnp.maximum(1 - self.average, 9 / (9 + state.step))  # forgets the random start quickly

        def blend(old: Array, new: Array) -> Array:
            # optax.incremental_update's form would round frozen statistics; this leaves them exact.
            return (old + rate * (new - old)).astype(old.dtype) if is_float(old) else new

        return jax.tree.map(blend, state.average, weights)


def _copy(weights: Any) -> Weights:
    # Copies, since the state gets donated; with firm dtypes, or the second call would compile again.
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tuple(weights))
