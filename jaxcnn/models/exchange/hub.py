"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import local_path


def fetch(source: str | os.PathLike[str], name: str, revision: str | None = None) -> Path:
    """The path of one of a checkpoint's files. A hub's is downloaded once, to the hub's own cache."""
    folder = local_path(source)
    if folder.is_dir():
        if revision is not None:
            raise JaxcnnError(f"{folder} is a folder, which has no revisions. Leave revision out.")
        if not (folder / name).is_file():
            raise JaxcnnError(_lacks(folder, name))
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source) or folder.exists():
        raise JaxcnnError(
            f"{os.fspath(source)!r} is neither a folder nor a hub id. Give a model's folder, or an id with "
            "its owner, such as timm/resnet18.a1_in1k."
        )
    repository, _, written = source.partition("@")
    if written and revision not in (None, written):
        raise JaxcnnError(f"{source} names a revision, and revision={revision!r} another. Give one.")
    return _download(repository, name, written or revision)


def _download(source: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        raise JaxcnnError(
            f"{source} is not a folder, its {name} is not in the cache, and the hub cannot be reached. "
            "Connect once to download it, or give a folder that holds it."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JaxcnnError(
            f"{source} has no revision {revision!r}. Give one of its branches, tags or commits."
        ) from error
    except errors.EntryNotFoundError as error:
        raise JaxcnnError(_lacks(source, name)) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise JaxcnnError(
            f"{source} is not a folder, and the hub does not give a model of that name. Check the spelling; "
            f"for a private one, run `hf auth login`. The hub said: {str(error).strip().splitlines()[0]}"
        ) from error


def _lacks(source: object, name: str) -> str:
    return (
        f"{source} has no {name}. Give a checkpoint that timm or transformers saved as safetensors; "
        "pickled weights (.bin, .pth) are never read, since they can run code."
    )
