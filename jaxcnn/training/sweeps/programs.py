"""A group's compiled program: `fit`'s own initialisation, steps and scoring, vmapped over members."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxcnn.training import checkpoints, devices
from jaxcnn.training.evaluation import Scorer, default_loss
from jaxcnn.training.feeds import CHUNK_STEPS, padded
from jaxcnn.training.loop import steps_per_call
from jaxcnn.training.step import Batch, TrainState
from jaxcnn.training.sweeps.groups import Group
from jaxcnn.training.sweeps.members import Arrays, Member

CPU_MEMORY = 2**26  # more members at once would only push each other out of the cache


class Program:
    """Trains any members of one group, a chunk at a time. `data` holds the training and validation arrays."""

    def __init__(self, group: Group, mesh: Mesh, data: tuple[Batch, Batch]) -> None:
        self.group, self.mesh, (self.train, self.validation) = group, mesh, data
        self.first = group.built({})
        self.shapes = jax.eval_shape(group.init, {}, np.uint32(0), self.first.start)
        self._init = self._over_members(group.init, 2)
        self._steps = self._over_members(self._member_steps, 3, donate_argnums=1)
        self._score = self._over_members(self._member_score, 2)
        self._steps_per_call = 1

    def chunk_size(self, count: int, memory: int | None) -> int:
        """The size of the fewest equal chunks that fit in `memory` bytes on each device."""
        if memory is None:
            device = self.mesh.devices.flat[0]
            memory = CPU_MEMORY if device.platform == "cpu" else device.memory_stats()["bytes_limit"] // 2
        chunks = math.ceil(count / (self.mesh.size * max(memory // self._member_bytes, 1)))
        return math.ceil(count / chunks / self.mesh.size) * self.mesh.size

    def epochs(
        self, members: Sequence[Member], stored: Sequence[Arrays], size: int, show: Callable[[float], object]
    ) -> Iterator[Callable[[int], Arrays]]:
        """Train on, from the `stored` states or the start, adding a row to each history in each epoch.

        After each it yields a function from a member's index to its state.
        """
        filled = [*members, *[members[-1]] * (size - len(members))]  # every chunk has one shape
        values, seeds = self.group.values(filled), np.array([member.seed for member in filled], np.uint32)
        if stored:
            stacked = {name: padded(np.stack([a[name] for a in stored]), size) for name in stored[0]}
            states = jax.device_put(checkpoints.unflatten(stacked, self.shapes), self._by_member)
        else:
            states = self._init(values, seeds, self.first.start)
        task, batch_size = self.group.task, self.first.batch_size
        splits: Any = task.train, task.validation
        scored = splits[1].evaluation_order(min(batch_size, len(splits[1])))
        while alive := [member for member in members if not member.diverged]:
            started, epoch = time.monotonic(), len(alive[0].history)
            orders = {
                seed: splits[0].order(batch_size, seed=seed, epoch=epoch) for seed in set(seeds.tolist())
            }
            states, losses = self._epoch(values, states, [orders[seed] for seed in seeds.tolist()], show)
            scores = np.asarray(self._score(values, states, self.validation, *scored), np.float64).sum(1)
            seconds = round((time.monotonic() - started) / len(members), 3)
            for member, train_loss, (loss, accuracy) in zip(
                members, losses, scores / len(splits[1]), strict=False
            ):
                member.diverged |= not math.isfinite(train_loss + loss)
                if not member.diverged:
                    row = {"epoch": epoch + 1, "train_loss": float(train_loss), "val_loss": float(loss)}
                    accuracy = float(accuracy) if task.classes else None
                    member.history.append(row | {"val_accuracy": accuracy, "seconds": seconds})
            yield functools.partial(_state_of, states)

    def _epoch(
        self, values: Any, states: TrainState, orders: Sequence[np.ndarray], show: Callable[[float], object]
    ) -> tuple[TrainState, np.ndarray]:
        total, done, steps = np.zeros(len(orders)), 0, len(orders[0])
        while done < steps:
            started, count = time.monotonic(), min(self._steps_per_call, steps - done)
            rows = np.stack([padded(order[done : done + count], CHUNK_STEPS) for order in orders])
            states, losses = self._steps(values, states, rows, self.train, np.int32(count))
            total += np.asarray(losses, np.float64).sum(1)
            self._steps_per_call = steps_per_call((time.monotonic() - started) / count)
            done += count
            show(count / steps)
        return states, total / steps

    def _member_steps(
        self, values: Any, state: TrainState, rows: Array, data: Batch, count: Array
    ) -> tuple[TrainState, Array]:
        trainer = self.group.built(values).trainer
        return trainer.steps(state, lambda i: (data[0][rows[i]], data[1][rows[i]]), count, len(rows))

    def _member_score(self, values: Any, state: TrainState, data: Batch, rows: Array, masks: Array) -> Array:
        """For each batch, the sums of the examples' losses and accuracies."""
        built, task = self.group.built(values), self.group.task
        loss = built.loss or default_loss(task.classes)
        scorer = Scorer(built.trainer.model, task.preprocessing, task.classes, loss, self.mesh)

        def sums(batch: tuple[Array, Array]) -> Array:
            rows, mask = batch
            losses, *classified = scorer.score(built.trainer.weights(state), data[0][rows], data[1][rows])
            right = classified[0] == classified[1] if classified else jnp.zeros_like(losses)
            accuracies = right.reshape(len(rows), -1).mean(1)
            return jnp.where(mask[None], jnp.stack([losses, accuracies]), 0).sum(1)

        return lax.map(sums, (rows, masks))

    @property
    def _by_member(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, PartitionSpec(*self.mesh.axis_names))

    def _over_members(self, function: Callable[..., Any], own: int, **options: Any) -> Callable[..., Any]:
        """Compile a function of one member, whose first `own` arguments are its own, for many at once."""

        def many(*args: Any) -> Any:
            shared, spec = len(args) - own, self._by_member.spec
            mapped = jax.vmap(function, (0,) * own + (None,) * shared)
            if self.mesh.size > 1:  # members never talk to each other
                specs = (spec,) * own + (PartitionSpec(),) * shared
                mapped = jax.shard_map(
                    mapped, mesh=self.mesh, in_specs=specs, out_specs=spec, check_vma=False
                )
            return mapped(*args)

        return jax.jit(many, out_shardings=self._by_member, **options)

    @functools.cached_property
    def _member_bytes(self) -> int:
        """About what a step needs: the state, its update, and what the backward pass keeps."""
        model, state = self.first.trainer.model, self.shapes

        def kept(params: Any, model_state: Any, x: Array, key: Array) -> Any:
            return jax.vjp(lambda p: model.apply(p, model_state, x, train=True, key=key)[0], params)[1]

        x = jax.ShapeDtypeStruct((self.first.batch_size, *self.group.task.preprocessing.shape), jnp.float32)
        activations = jax.eval_shape(kept, state.params, state.state, x, state.key)
        return 2 * sum(4 * leaf.size for leaf in jax.tree.leaves((state, activations)))


def _state_of(states: TrainState, index: int) -> Arrays:
    return {name: array[index] for name, array in checkpoints.flatten(states).items()}


def on_devices(mesh: Mesh, splits: Sequence[Any]) -> Any:
    """Each split's inputs and targets, whole, on every device."""
    return tuple(devices.replicate(mesh, (split.inputs, split.targets)) for split in splits)
