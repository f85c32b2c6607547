"""The folder of a saved model: `model.json`, and the weights file that it names.

The weights are named by their content and written first. Renaming the new `model.json` into place is then
the one step that switches from the old model to the new, so no crash can leave half of each.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from jaxcnn.errors import JaxcnnError
from jaxcnn.models.weights import read_weights

MANIFEST = "model.json"
FORMAT = "jaxcnn-model"
VERSION = 2
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]")  # pathlib folds the two slashes; one letter is a drive


def local_path(path: str | os.PathLike[str]) -> Path:
    """A user's path, with `~` expanded. A URL is refused: it would name a local folder such as `gs:`."""
    if _URL.match(text := os.fspath(path)):
        url = re.sub(r":[/\\]+", "://", text, count=1)
        raise JaxcnnError(
            f"{url} is a URL, and jaxcnn reads and writes only local paths. Use a local folder and copy it "
            "there or back, or mount the bucket (with gcsfuse or s3fs, say) and give the mounted path."
        )
    return Path(path).expanduser()


def write(folder: Path, description: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Store a model's description and arrays, in place of any model in the folder."""
    from filelock import FileLock

    # safetensors writes an array's memory as it lies, whatever its strides.
    weights = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    name = _named_by(hashlib.sha256(weights))
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "weights": name, **description}, indent=1)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # or one writer could clear away the other's weights
            _clear_unused(folder)
            try:
                replace_file(folder / name, weights)
                replace_file(folder / MANIFEST, manifest.encode())
            finally:
                _clear_unused(folder)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A model's description and arrays."""
    if not (folder / MANIFEST).is_file():
        hint = f"Did you mean {folder / 'model'}?" if (folder / "model" / MANIFEST).exists() else ""
        hint = hint or "Give a folder that `save` wrote; for timm's or transformers', use jaxcnn.pretrained."
        raise JaxcnnError(f"{folder} is not a saved model: it has no {MANIFEST}. {hint}")
    while True:
        manifest = _read_manifest(folder)
        try:
            return manifest, _read_intact(folder / manifest["weights"])
        except FileNotFoundError:
            if _read_manifest(folder) == manifest:  # otherwise a new model was saved meanwhile
                raise JaxcnnError(f"{folder} lacks {manifest['weights']}. Copy the whole folder.") from None


def replace_file(path: Path, content: bytes | bytearray) -> None:
    """Write a file so that a crash or a full disk leaves either the old content or the new."""
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file, which takes the place of `path` only if the block ends well."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every system syncs a folder
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    with interpreting(path):
        return {**json.loads(path.read_bytes())}


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Blame a file for the missing keys and wrong types met while making sense of it."""
    try:
        yield
    except JaxcnnError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise JaxcnnError(
            f"{path} is damaged or describes no model ({type(error).__name__}: {error}). Get a good copy."
        ) from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxcnnError(
            f"cannot write {path}: {error.strerror}. Nothing was replaced. Fix that, or use another path."
        ) from error


def _named_by(digest: Any) -> str:
    return f"weights-{digest.hexdigest()[:16]}.safetensors"


def _read_intact(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        if _named_by(hashlib.file_digest(file, "sha256")) != path.name:
            raise JaxcnnError(f"{path} is damaged: its content does not match its hash. Copy it again.")
    return read_weights(path)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format") != FORMAT:
        raise JaxcnnError(f"{path} is not a jaxcnn model's. Choose another folder.")
    with interpreting(path):
        if manifest["version"] > VERSION:
            raise JaxcnnError(
                f"{folder} has format version {manifest['version']}, and this jaxcnn reads up to {VERSION}. "
                "Upgrade jaxcnn."
            )
        if not _WEIGHTS.fullmatch(manifest["weights"]):
            raise ValueError(f"{manifest['weights']!r} is not the name of a weights file")
    return manifest


def _clear_unused(folder: Path) -> None:
    """Remove the weights of replaced models and of interrupted saves. Refuse another program's folder."""
    try:
        used = _read_manifest(folder)["weights"] if (folder / MANIFEST).exists() else None
    except JaxcnnError as error:
        raise JaxcnnError(f"will not save over {folder / MANIFEST}; remove it first. {error}") from error
    ours = re.compile(rf"{_WEIGHTS.pattern}|\.({_WEIGHTS.pattern}|model\.json)\.\d+\.partial")
    for path in folder.iterdir():
        if path.name != used and ours.fullmatch(path.name):
            path.unlink()
