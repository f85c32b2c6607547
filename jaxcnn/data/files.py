"""Finding the files of examples."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcnn.data.images import reading
from jaxcnn.errors import JaxcnnError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k"),
    # These are listed, though unreadable, so that they raise an error and are not passed over.
    *(".heic", ".heif", ".jxl", ".dcm", ".nii", ".nii.gz"),
)
SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
_NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", "license", "readme")
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what editors, archivers and operating systems leave there."""
    with reading(folder), os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str | os.PathLike[str], parents: tuple[str, ...] = ()) -> Iterator[str]:
    """The files under a folder, but for notes. As strings, which take a fifth of the memory of paths."""
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder above
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk(entry.path, (*parents, real))
        elif not (name := entry.name.lower()).endswith(_NOTES):
            if entry.is_symlink() and not name.endswith(SUFFIXES) and not os.path.exists(entry):
                raise JaxcnnError(
                    f"{entry.path!r} is a broken link to {os.readlink(entry)!r}. Mend or remove it."
                )
            yield entry.path


def examples_among(files: Sequence[str]) -> list[str]:
    """The images or, if there are more of those, the `.npy` files."""
    kinds = ([file for file in files if file.lower().endswith(ends)] for ends in (IMAGE_SUFFIXES, ".npy"))
    return max(kinds, key=len)


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under a folder, once each and by name. Hidden files are left out.

    In a folder that holds more `.npy` files than images, those are listed instead.
    """
    return [Path(path) for path in examples_among(list(walk(folder)))]
