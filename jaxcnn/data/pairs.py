"""Folders of images and masks, joined by name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcnn.data.bands import read_array
from jaxcnn.data.class_lists import read_class_list
from jaxcnn.data.files import SUFFIXES
from jaxcnn.data.formats import SPLIT_NAMES
from jaxcnn.data.images import decode
from jaxcnn.data.levels import COLOUR, read_mask
from jaxcnn.data.source import Example, Source, collect
from jaxcnn.data.splits import in_parallel
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import folded, some

_MASK = r"masks?|labels?|annotations?|annot|ann|segmentations?|segs?|ground.?truths?|gt|trimaps?"
_IMAGE = r"images?|imgs?|photos?|inputs?|volumes?|scans?|frames?"
_SPLIT = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
_ROLE = re.compile(rf"(?P<mask>{_MASK})|(?P<split>{_SPLIT})|{_IMAGE}|dir|[-_ .]")
_AFFIX = re.compile(rf"^(?:({_MASK})|{_IMAGE})(?![a-z])[-_ .]?|[-_ .](?:({_MASK})|{_IMAGE}|l)$")


class _Place(NamedTuple):
    is_mask: bool
    split: str
    name: str  # the path, without what tells an image from its mask


def _place(relative: str) -> _Place:
    *folders, stem = folded(relative).rpartition(".")[0].strip("/").split("/")
    roles: list[re.Match[str]] = []
    rest = []
    for folder in folders:
        left = _ROLE.sub("", folder)
        tells_role = not left.strip("0123456789")  # as train2017 or val_masks does
        roles += _ROLE.finditer(folder) if tells_role else ()
        rest.append(left if tells_role else folder)
    is_mask = any(role["mask"] for role in roles) or any(map(any, _AFFIX.findall(stem)))
    split = next((SPLIT_NAMES[role["split"]] for role in roles if role["split"]), "train")
    return _Place(is_mask, split, "/".join([*filter(None, rest), _AFFIX.sub("", stem)]))


def find_pairs(root: Path, files: Sequence[str]) -> tuple[list[Example], list[str]]:
    """Each image that has a mask, and the masks that have no image. Nothing unless most masks have one."""
    readable = [file for file in files if file.lower().endswith(SUFFIXES)]
    if not any(re.search(_MASK, file[len(str(root)) :].lower()) for file in readable):
        return [], []
    places: dict[_Place, list[str]] = {}
    for file in readable:
        places.setdefault(_place(file[len(str(root)) :]), []).append(file)
    joined = [
        (masks, places.get(p._replace(is_mask=False), []), p) for p, masks in places.items() if p.is_mask
    ]
    if 2 * sum(bool(images) for _, images, _ in joined) <= len(joined):
        return [], []
    is_beside = all(Path(masks[0]).parent == Path(images[0]).parent for masks, images, _ in joined if images)
    if is_beside and 5 * len(joined) < len(places):  # a few photos that happen to be called 12_label.jpg
        return [], []
    for masks, images, _ in joined:
        if len(masks) > 1 or len(images) > 1:
            raise JaxcnnError(
                f"{some(images + masks)} share a name. Keep one image and one mask of each name."
            )
    pairs = [Example(images[0], place.split, masks[0]) for masks, images, place in joined if images]
    return sorted(pairs), [masks[0] for masks, images, _ in joined if not images]


def read_pairs(root: Path, pairs: Sequence[Example], problems: list[str], skip_bad: bool) -> Source:
    """The pairs as a source, with every value that the masks hold. Skipped pairs are added to `problems`."""

    def scan(pair: Example) -> Any:
        try:
            return _scan(pair)
        except JaxcnnError as error:
            if skip_bad:
                return error
            raise

    found: dict[int, str] = {}
    palette: dict[int, tuple[list[int], str]] = {}
    kept = []
    for pair, scanned in zip(pairs, in_parallel(scan, pairs), strict=True):
        if isinstance(scanned, JaxcnnError):
            problems.append(str(scanned))
            continue
        kept.append(pair)
        for level, colour in scanned.items():
            found.setdefault(level, repr(pair.label))
            if colour and palette.setdefault(level, (colour, pair.label))[0] != colour:
                raise _two_palettes(palette[level][1], pair.label)
    if palette and max(found) >= COLOUR:
        raise _two_palettes(next(iter(palette.values()))[1], found[max(found)].strip("'"))
    names, levels = read_class_list(root, has_colours=max(found, default=0) >= COLOUR)
    parts = collect(kept, np.array([pair.label for pair in kept], object))
    return Source(parts, names, kind="segmentation", levels=levels, found=found)


def _scan(pair: Example) -> dict[int, list[int] | None]:
    """The levels in a mask, each with its colour in any palette, once the mask is seen to fit its image."""
    mask, palette = read_mask(pair.label)
    stored = read_array(pair.file, deep=False)
    sides = decode(pair.file, 128).size[::-1] if stored is None else stored.values.shape
    scales = (np.divide(own, mask.shape) for own in (sides, sides[:-1], sides[1:]) if len(own) == mask.ndim)
    if not any(scale.max() < 1.02 * scale.min() for scale in scales):
        raise JaxcnnError(
            f"the mask {pair.label!r}, of shape {mask.shape}, lacks the proportions of {pair.file!r}. "
            "Was one of them cropped or turned? Save them alike."
        )
    levels = np.flatnonzero(np.bincount(mask.ravel())) if mask.dtype == np.uint8 else np.unique(mask)
    return {level: palette and palette[3 * level : 3 * level + 3] for level in levels.tolist()}


def _two_palettes(first: str, second: str) -> JaxcnnError:
    return JaxcnnError(
        f"the masks {first!r} and {second!r} do not share a palette, so an index may be two classes. "
        "Save all with one palette, or all as RGB."
    )
