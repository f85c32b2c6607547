"""Devices and hosts, and what is split over them: one model's batch, or a sweep's members."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcnn.errors import JaxcnnError
from jaxcnn.training.checkpoints import Arrays, flatten, unflatten

Devices = int | Sequence[Any] | None


def make_mesh(devices: Devices = None) -> Mesh:
    """A mesh with the one axis "batch" over the given devices, that many of them, or all."""
    available = jax.devices()
    if isinstance(devices, int):
        if not 1 <= devices <= len(available):
            raise JaxcnnError(f"devices={devices} must be from 1 to {len(available)}, the number JAX sees.")
        devices = available[:devices]
    mesh = Mesh(np.array(available if devices is None else devices), "batch", axis_types=(AxisType.Auto,))
    if not mesh.local_devices:
        raise JaxcnnError(f"none of the devices belongs to host {jax.process_index()}. Leave `devices` out.")
    return mesh


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a program lies on a mesh. Each member has values of its own, such as its state, and shares others.

    Without a members' axis there is one member, on every device, and each batch is split. With it, own values
    are stacked and split along that axis, and every device sees whole batches. The host always sees the axis.
    """

    mesh: Mesh
    has_members: bool = False

    @property
    def shard(self) -> tuple[int, int]:
        """Which share of each batch this host reads, and of how many."""
        is_split = self.mesh.is_multi_process and not self.has_members
        return (jax.process_index(), jax.process_count()) if is_split else (0, 1)

    def compile(self, function: Callable[..., Any], own: int, **options: Any) -> Callable[..., Any]:
        """`jax.jit` for a function of one member, whose result and first `own` arguments are its own."""

        def many(*args: Any) -> Any:
            shared, spec = len(args) - own, self._own.spec
            mapped = jax.vmap(function, (0,) * own + (None,) * shared)
            if self.mesh.size > 1:  # members never talk to each other
                specs = (spec,) * own + (PartitionSpec(),) * shared
                mapped = jax.shard_map(
                    mapped, mesh=self.mesh, in_specs=specs, out_specs=spec, check_vma=False
                )
            return mapped(*args)

        options.setdefault("out_shardings", self._own)
        return jax.jit(many if self.has_members else function, **options)

    def stack(self, trees: Sequence[Any]) -> Any:
        """An own argument, from each member's arrays on the host."""
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees) if self.has_members else trees[0]

    def restore(self, members: Sequence[Arrays], like: Any) -> Any:
        """The inverse of `fetch`, for a tree that is shaped as `like` in each member."""
        tree = unflatten(self.stack(members), like, (len(members),) * self.has_members)
        return self._put(tree, self._own)

    def fetch(self, tree: Any) -> list[Arrays]:
        """A copy on every host of each member's part of a result. All hosts must call this together."""
        if not self.has_members:
            return [flatten(tree)]
        arrays = flatten(self.share(tree) if self.mesh.is_multi_process else tree)
        return [dict(zip(arrays, own, strict=True)) for own in zip(*arrays.values(), strict=True)]

    def share(self, tree: Any) -> Any:
        """Arrays that every host has, on every device."""
        return self._put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def distribute(self, batch: Any, axis: int = 0) -> Any:
        """Join each host's share of a batch, which lies along `axis`, into arrays on the devices."""
        mesh, size = self.mesh, jax.tree.leaves(batch)[0].shape[axis]
        if not self.has_members and size % len(mesh.local_devices) == 0:
            sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))
            return jax.tree.map(lambda part: jax.make_array_from_process_local_data(sharding, part), batch)
        if self.shard[1] > 1:
            raise JaxcnnError(
                f"a host's {size} examples do not divide among its {len(mesh.local_devices)} "
                f"devices. Make every batch a multiple of {mesh.size}."
            )
        return self.share(batch)  # `split` can divide it unevenly

    def split(self, batch: Any) -> Any:
        """Inside `compile`, have each device work on its part of a batch."""
        if self.has_members or self.mesh.size == 1:
            return batch
        return jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, PartitionSpec("batch")))

    @property
    def _own(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("batch") if self.has_members else PartitionSpec())

    def _put(self, tree: Any, sharding: NamedSharding) -> Any:
        if not self.mesh.is_multi_process:
            return jax.device_put(tree, sharding)
        return jax.jit(_unchanged, out_shardings=sharding)(tree)


def _unchanged(tree: Any) -> Any:
    return tree


def gather(value: Any) -> np.ndarray:
    """Every host's value, stacked. All hosts must call this together."""
    local = np.asarray(value)
    if jax.process_count() == 1:
        return local[None]
    as_bytes = np.frombuffer(local.tobytes(), np.uint8)  # JAX would narrow 64-bit numbers
    return multihost_utils.process_allgather(as_bytes).view(local.dtype).reshape(-1, *local.shape)


def on_first_host(action: Callable[[], object]) -> None:
    """Do something on one host while the others wait. If it fails there, they all stop."""
    failed = False
    try:
        if jax.process_index() == 0:
            action()
    except Exception:
        failed = True
        raise
    finally:
        if gather(failed)[0] and not failed:
            raise JaxcnnError("host 0 has failed; its output gives the cause.")
