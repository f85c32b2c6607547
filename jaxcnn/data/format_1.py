"""The fingerprint of the data as runs and sweeps of format 1 stored it, so that they can resume."""

import hashlib
import os

import numpy as np

from jaxcnn.data.dataset import Dataset
from jaxcnn.data.images import reading
from jaxcnn.data.splits import ArraySplit, FileSplit, Split


def fingerprint(data: Dataset) -> dict[str, str]:
    """`Dataset.fingerprint` as it was: of the decoded pixels, for files that fit in memory."""
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    texts = data.fingerprint | {name: _of_split(split) for name, split in splits.items() if split}
    if data.task.kind == "multilabel":  # which was regression
        del texts["classes"]
    if data.task.kind == "segmentation":  # whose crop_mode was another, and never used
        del texts["preprocessing"]
    del texts["task"]
    if data.skipped:  # format 1 kept copies of training files in these
        del texts["validation"], texts["test"]
    return texts


def _of_split(split: Split) -> str:
    digest = hashlib.sha256(np.asarray(split.targets).tobytes())
    if isinstance(split, ArraySplit):
        digest.update(np.ascontiguousarray(split.inputs).data)
    for path in split.paths if isinstance(split, FileSplit) else ():
        with reading(path), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size // 2 - 2048))
            digest.update(b"%d %b" % (size, file.read(4096)))
    return f"{len(split)} examples, {digest.hexdigest()[:16]}"
