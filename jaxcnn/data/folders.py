"""Image files and their labels: a folder per class, or tables of labels."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcnn.data import cells, pairs, rows, tables
from jaxcnn.data.bands import read_array
from jaxcnn.data.files import SUFFIXES, examples_among, visible_entries, walk
from jaxcnn.data.formats import SPLIT_NAMES, split_in
from jaxcnn.data.images import decode
from jaxcnn.data.source import Example, Source, collect
from jaxcnn.data.splits import in_parallel
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import some


def read_files(path: Path, label_column: tables.Columns, kind: str | None, skip_bad: bool) -> Source:
    """The labelled examples of a folder, or of the folder that a table of labels lies in."""
    root = path if path.is_dir() else path.parent
    if path != root and path.suffix.lower() not in tables.SUFFIXES:
        raise JaxcnnError(f"{str(path)!r} is no folder, .csv, .npz or CIFAR archive. Pass the data's folder.")
    everything = list(walk(root))
    paired, lone = pairs.find_pairs(root, everything)
    masks = {*lone, *(pair.label for pair in paired)}
    files = examples_among([file for file in everything if file not in masks])
    if not files:
        note = f", only {some(map(os.path.basename, everything))}" if everything else ""
        raise JaxcnnError(f"{str(root)!r} holds no images, .npy files, IDX or CIFAR binary files{note}.")
    if kind == "segmentation" or (paired and kind is None and path == root and not label_column):
        if not paired:
            raise _no_pairs(root)
        examples, problems = paired, _checked([f"{mask} has no image" for mask in lone], "mask", skip_bad)
        source = pairs.read_pairs(root, paired, problems, skip_bad)
    else:
        found = _labelled(path, root, files, label_column, kind)
        # In the order of the files, so that the order of a table's rows changes nothing.
        examples = [found.examples[file] for file in files if file in found.examples]
        problems = _checked(found.problems, "row", skip_bad)
        usable = _readable(examples, problems) if skip_bad else examples
        source = Source(collect(usable, np.array([e.label for e in usable])), found.names, kind=found.kind)
    labelled, expected = {example.file for example in examples} | masks, set(files)
    for file in everything:
        if file not in labelled and (file in expected or os.path.dirname(file) != str(root)):
            problems.append(f"{file} {'has no label' if file in expected else 'is of another type'}")
    if not source.parts:
        raise JaxcnnError(f"nothing under {str(root)!r} is usable: {some(problems)}.")
    if problems:
        logging.getLogger("jaxcnn").warning("Left out %d: %s", len(problems), some(problems))
    return source._replace(skipped=tuple(problems))


def _labelled(
    path: Path, root: Path, files: Sequence[str], label_column: tables.Columns, kind: str | None
) -> rows.Labelled:
    """The examples, labelled by tables or by the folders that they lie in."""
    found = _read_tables(path, root, files)
    examples, unplaced = _by_folder(root, files)
    has_classes = len({example.label for example in examples}) > 1 and len(unplaced) < len(examples)
    if has_classes and path == root and not label_column:
        # The folders could be classes, or mere storage for a table's images.
        if other := [table.path for table in found if not table.repeats_folders()]:
            raise JaxcnnError(
                f"both {str(other[0])!r} and the folders beside it could be the labels. "
                "Pass that file's path to use it, or move it away to use the folders."
            )
        found = []
    if found:
        return rows.join(found, label_column, kind)
    _check_layout(root, examples, unplaced)
    if kind == "regression":
        values = cells.values([example.label for example in examples])
        examples = [e._replace(label=v) for e, v in zip(examples, values, strict=True) if v is not None]
    return rows.Labelled({example.file: example for example in examples}, [])


def _checked(problems: list[str], what: str, skip_bad: bool) -> list[str]:
    if problems and not skip_bad:
        raise JaxcnnError(f"{len(problems)} bad {what}(s): {some(problems)}. Correct them, or set skip_bad.")
    return problems


def _readable(examples: Sequence[Example], problems: list[str]) -> list[Example]:
    faults = list(in_parallel(_fault, [example.file for example in examples]))
    problems += filter(None, faults)
    return [example for example, fault in zip(examples, faults, strict=True) if not fault]


def _no_pairs(root: Path) -> JaxcnnError:
    return JaxcnnError(
        f"the images and masks under {str(root)!r} do not share names. "
        "Give each mask its image's name, as in images/0012.jpg and masks/0012.png."
    )


def find_tables(folder: Path) -> list[Path]:
    """The files in a folder that may be tables of labels. A competition's sample submission is none."""
    names = (entry.name for entry in visible_entries(folder) if entry.is_file())
    return [
        folder / n for n in names if n.lower().endswith(tables.SUFFIXES) and "submission" not in n.lower()
    ]


def holds_images(folder: Path) -> bool:
    """Whether an image lies in the folder itself."""
    return any(entry.name.lower().endswith(SUFFIXES) for entry in visible_entries(folder))


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]


def _split_folders(root: Path) -> dict[Path, str]:
    """The folders in `root` that are splits, and not classes such as "train", the vehicle, or "test tube"."""
    folders = _subfolders(root)
    splits = {folder: split for folder in folders if (split := split_in(folder.name))}
    plain = {folder: split for folder, split in splits.items() if folder.name.lower() in SPLIT_NAMES}
    if len(plain) > 1 or len(plain) == len(folders) or not all(map(holds_images, plain)):
        return splits if len(set(splits.values())) == len(splits) else plain
    one_each = len(set(splits.values())) == len(splits) > 1  # such as seg_train and seg_test
    return splits if one_each and (len(splits) == len(folders) or not any(map(holds_images, splits))) else {}


def _read_tables(path: Path, root: Path, files: Sequence[str]) -> list[tables.Table]:
    splits = _split_folders(root)
    paths = [path] if path != root else [table for folder in (root, *splits) for table in find_tables(folder)]
    if not paths:
        return []
    for folder in () if splits else _subfolders(root):  # such as images/train and images/test
        splits |= _split_folders(folder)
    index = tables.FileIndex(root, files, splits)
    found = [table for file in paths if (table := tables.read_table(file, index))]
    if path != root and not found:
        raise JaxcnnError(
            f"no row of {str(path)!r} has a label and the name of an image under {str(root)!r}."
        )
    return found


def _by_folder(root: Path, files: Sequence[str]) -> tuple[list[Example], list[str]]:
    """Each file with its class folder, and the files that lie in none but should."""
    splits = {folder.name: split for folder, split in _split_folders(root).items()}
    labelled, unplaced = [], []
    for file in files:
        folders = file[len(str(root)) :].strip(os.sep).split(os.sep)[:-1]
        split: str | None = "train"
        if splits:
            top = folders[0] if folders else ""
            split = splits.get(top)
            folders = (
                folders[2:] if folders[1:2] == [top] and len(folders) > 2 else folders[1:]
            )  # train/train
        if split and folders:
            labelled.append(Example(file, split, unicodedata.normalize("NFC", folders[0])))
        elif split != "test":  # competitions publish their test images without labels
            unplaced.append(file)
    return labelled, unplaced


def _check_layout(root: Path, labelled: Sequence[Example], unplaced: Sequence[str]) -> None:
    classes = {example.label.lower() for example in labelled}
    if not labelled or classes == {"images"}:
        tried = some(table.name for table in find_tables(root))
        note = f" (no row of {tried} has an image's name and a label)" if tried else ""
        raise JaxcnnError(
            f"the images under {str(root)!r} have no labels{note}. Sort them into a folder per class, "
            "or add a CSV with a column of their file names and a column of labels."
        )
    if "images" in classes and classes & {"masks", "labels", "annotations"}:
        raise _no_pairs(root)
    if len(unplaced) > len(labelled):
        raise JaxcnnError(
            f"most images lie in no class folder: {some(unplaced)}. Sort them, or move them away."
        )


def _fault(path: str) -> str:
    try:
        read_array(path, deep=False) or decode(path, 1)
    except JaxcnnError as error:
        return str(error)
    return ""
