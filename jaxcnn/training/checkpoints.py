"""The store of checkpoints, for runs and sweeps alike: numbered Orbax folders, of which the last is kept."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.data.trees import named_leaves
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import sync
from jaxcnn.models.weights import is_key
from jaxcnn.training import paths

Arrays = dict[str, np.ndarray]  # a tree's leaves by name, on the host


def latest(folder: Path) -> int:
    """The number of the newest checkpoint, or 0. Orbax gives one its name only once it is whole."""
    return max(_numbers(folder), default=0)


def save(folder: Path, arrays: Arrays, progress: Mapping[str, Any]) -> None:
    """Add a checkpoint of arrays and a JSON object. The older ones go once it is on the disk."""
    import orbax.checkpoint as ocp

    folder.mkdir(parents=True, exist_ok=True)
    items: dict[str, Any] = {"progress": ocp.args.JsonSave(progress)}
    if arrays := {name: array for name, array in arrays.items() if array.size}:  # Orbax refuses empty ones
        items["arrays"] = ocp.args.PyTreeSave(arrays)
    try:
        with _manager(folder, writing=True) as manager:
            manager.save(latest(folder) + 1, args=ocp.args.Composite(**items))
    except ValueError as error:  # how TensorStore reports a failed write
        raise OSError(str(error).partition(" [")[0]) from error


def restore(folder: Path) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and the JSON object of the newest checkpoint that can be read."""
    import orbax.checkpoint as ocp

    for number in sorted(_numbers(folder), reverse=True):  # a power cut can leave two, the newer one torn
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), progress=ocp.args.JsonRestore())
        try:
            with _manager(folder, writing=False) as manager:
                stored = manager.restore(number, args=items)
            return stored.arrays, stored.progress
        except Exception as error:  # Orbax raises plain Exceptions too
            cause = error
    raise _damaged(folder, cause) from cause


def progress(folder: Path) -> dict[str, Any]:
    """The JSON object alone, without the wait for Orbax."""
    if len(_numbers(folder)) > 1:
        return restore(folder)[1]
    try:
        return json.loads((folder / str(latest(folder)) / "progress" / "metadata").read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, error) from error


def flatten(tree: Any) -> Arrays:
    """A copy of the leaves by name. It records no devices, and so restores onto any number of them."""
    return {
        path.replace("/", "."): np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in named_leaves(tree).items()
    }


def unflatten(arrays: Mapping[str, Any], like: Any, members: tuple[int, ...] = ()) -> Any:
    """What `flatten` gave, as a tree shaped as `like`, after any members' axis."""

    def restored(path: str, leaf: Any) -> Any:
        name, shape = path.replace("/", "."), (*members, *leaf.shape)
        array: Any = arrays.get(name) if leaf.size else np.zeros(shape, leaf.dtype)
        if array is not None and is_key(leaf):
            array = jax.random.wrap_key_data(array, dtype=leaf.dtype)
        if array is None or array.shape != shape:
            raise JaxcnnError(
                f"the checkpoint belongs to another run: it has no {name} of shape {leaf.shape}. "
                "Use the model and the optimizer that made it, or start in another folder."
            )
        return array

    return paths.map_paths(restored, like)


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names begin with this, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _numbers(folder: Path) -> list[int]:
    return [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]


def _damaged(folder: Path, cause: object) -> JaxcnnError:
    return JaxcnnError(
        f"the checkpoint in {folder} is damaged ({str(cause).partition(' [')[0]}). Put a good copy there, or "
        "delete that folder to train it again from the start."
    )


def _manager(folder: Path, writing: bool) -> Any:
    import orbax.checkpoint as ocp

    class LatestOnceSynced(ocp.checkpoint_managers.LatestN):
        """Orbax asks this between writing a checkpoint and deleting the others, and syncs no folder."""

        def should_preserve(self, checkpoints: Any, **context: Any) -> Any:
            newest = folder / str(checkpoints[-1].step)
            for path in *newest.rglob("*"), newest, folder, folder.parent:
                sync(path)
            return super().should_preserve(checkpoints, **context)

    class Patient(ocp.type_handlers.NumpyHandler):
        """Awaits every read. Any left running after a failed one would report to a closed event loop."""

        async def deserialize(self, infos: Any, args: Any = None) -> Any:
            read = super().deserialize
            results: Any = await asyncio.gather(*(read([info]) for info in infos), return_exceptions=True)
            for error in (result for result in results if isinstance(result, BaseException)):
                raise error
            return [array for (array,) in results]

    host = jax.process_index()  # each host holds the whole state, and so waits for no other
    alone = ocp.options.MultiprocessingOptions(host, {host}, f"host{host}")
    on_device = ocp.type_handlers.ArrayHandler()  # never used, but Orbax warns without it
    types = ocp.type_handlers.create_type_handler_registry((np.ndarray, Patient()), (jax.Array, on_device))
    registry = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=types),
        progress=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    options = ocp.CheckpointManagerOptions(
        preservation_policy=LatestOnceSynced(1),
        cleanup_tmp_directories=writing,  # what a killed process left may be what fills the disk
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=alone,
        save_root_metadata=False,
        lightweight_initialize=True,
    )
    return ocp.CheckpointManager(folder.absolute(), options=options, handler_registry=registry)
