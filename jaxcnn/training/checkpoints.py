"""Checkpoints: numbered Orbax folders, of which the highest is the one to resume from."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.errors import JaxcnnError
from jaxcnn.training import paths


def latest(folder: Path) -> int:
    """The number of the newest whole checkpoint, or 0. Orbax gives one its name only once it is whole."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=0)


def save(folder: Path, tree: Any, progress: dict[str, Any]) -> None:
    """Add a checkpoint of a tree of arrays and a JSON object, and only then delete the older ones."""
    import orbax.checkpoint as ocp

    newest = latest(folder)
    folder.mkdir(exist_ok=True)
    _keep_only(folder, newest)  # what a killed process left may be what fills the disk
    items = ocp.args.Composite(
        arrays=ocp.args.StandardSave(flatten(tree)), progress=ocp.args.JsonSave(progress)
    )
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute() / str(newest + 1), items)
    except ValueError as error:  # how TensorStore reports a failed write
        raise OSError(str(error).partition(" [")[0]) from error
    finally:
        _keep_only(folder, latest(folder))


def restore(folder: Path, like: Any) -> tuple[Any, dict[str, Any]]:
    """The newest checkpoint's arrays, in a tree shaped as `like`, and its JSON object."""
    import orbax.checkpoint as ocp

    path, wanted = folder.absolute() / str(latest(folder)), flatten(like)
    items = ocp.args.Composite(arrays=ocp.args.StandardRestore(wanted), progress=ocp.args.JsonRestore())
    try:
        with _checkpointer() as checkpointer:
            stored = checkpointer.restore(path, items)
    except Exception as error:  # Orbax raises plain Exceptions too
        raise JaxcnnError(f"the checkpoint {path} is damaged, or belongs to another run: {error}") from error
    return unflatten(stored.arrays, like), stored.progress


def unflatten(arrays: Mapping[str, Any], like: Any) -> Any:
    """What `flatten` gave, as a tree shaped as `like`."""

    def restored(path: str, leaf: Any) -> Any:
        array = arrays[path.replace("/", ".")]
        return jax.random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array

    return paths.map_paths(restored, like)


def flatten(tree: Any) -> dict[str, np.ndarray]:
    """The leaves by name, on the host."""
    # Host arrays record no devices, so they restore onto any number of them.
    return {
        path.replace("/", "."): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in paths.named(tree).items()
    }


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    host = jax.process_index()  # each host holds the whole state, and so waits for no other
    alone = ocp.options.MultiprocessingOptions(host, {host}, f"host{host}")
    registry = ocp.handlers.create_default_handler_registry(
        arrays=ocp.StandardCheckpointHandler(multiprocessing_options=alone),
        progress=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    options = ocp.CompositeOptions(multiprocessing_options=alone)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _keep_only(folder: Path, number: int) -> None:
    for path in folder.glob("[0-9]*"):
        if path.name != str(number):
            shutil.rmtree(path, ignore_errors=True)
