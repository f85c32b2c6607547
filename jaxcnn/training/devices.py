"""Spreading a batch over devices and hosts. Weights are replicated; only the batch axis is split."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcnn.errors import JaxcnnError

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


def replicate(mesh: Mesh, tree: Any) -> Any:
    """Arrays that every host has, on every device."""
    sharding = NamedSharding(mesh, PartitionSpec())
    if not mesh.is_multi_process:
        return jax.device_put(tree, sharding)
    return jax.jit(lambda tree: tree, out_shardings=sharding)(tree)


def distribute(mesh: Mesh, tree: Any, axis: int = 0) -> Any:
    """Join each host's share of a batch, which lies along `axis`, into arrays split over the devices."""

    def place(share: np.ndarray) -> jax.Array:
        if share.shape[axis] % len(mesh.local_devices) == 0:
            sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))
            return jax.make_array_from_process_local_data(sharding, share)
        if mesh.is_multi_process:
            raise JaxcnnError(
                f"a host's {share.shape[axis]} examples do not divide among its {len(mesh.local_devices)} "
                f"devices. Make every batch a multiple of {mesh.size}."
            )
        return replicate(mesh, share)  # `split` can divide it unevenly

    return jax.tree.map(place, tree)


def split(mesh: Mesh, tree: Any) -> Any:
    """Inside jit, have each device work on its part of a batch."""
    if mesh.size == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec("batch")))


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
