"""From the values in a user's masks to classes and void pixels."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxcnn.data import resizing
from jaxcnn.data.levels import COLOUR, level_name, level_of, read_mask
from jaxcnn.data.losses import VOID
from jaxcnn.data.task import Task
from jaxcnn.errors import JaxcnnError
from jaxcnn.text import some

Ignore = int | str | Sequence[int | str] | None
_WHITES = {255, 65535}
_USUAL_VOID = {-1, -100, *_WHITES, COLOUR + 0xE0E0C0}  # the colour is Pascal VOC's
_VOID_NAMES = {"void", "ignore"}
_MOST_UNNAMED = 200  # more levels than this come from smoothing or from JPEG


def settle(
    found: Collection[int], names: Sequence[str] | None, levels: Sequence[int] | None, ignore: Ignore
) -> Task:
    """The classes of masks that hold the values `found`, from any names for them and those names' levels."""
    found = set(found)
    stated = [ignore] if isinstance(ignore, int | str | np.integer) else [] if ignore is None else ignore
    void_names = {str(item) for item in stated if level_of(str(item)) is None}
    void = {level for item in stated if (level := level_of(str(item))) is not None}
    if outside := void_names - set(names or ()):
        raise JaxcnnError(f"ignore has {some(outside)}, which is no value, #rrggbb colour or class's name.")
    if names is not None and levels is None and None not in (own := [level_of(name) for name in names]):
        levels = own  # type: ignore[assignment]
    if levels is not None and found - void - _USUAL_VOID - set(levels) and max(found) < COLOUR <= max(levels):
        levels = None  # the list has the colours to show, and the masks have indices
    if levels is not None and len(levels) == 2 and found - void == {0, 255} and 255 not in levels:
        levels = None
    if ignore is None:
        void = _usual_void(found, names, levels)
        void_names = {name for name in names or () if name.lower() in _VOID_NAMES}
    used = sorted(found - void)
    if levels is None:
        levels = _levels(used, names)
    if names is None:
        names = [level_name(level, as_colour=max(levels, default=0) >= COLOUR) for level in levels]
    void |= {level for level, name in zip(levels, names, strict=True) if name in void_names}
    kept = [(level, name) for level, name in zip(levels, names, strict=True) if level not in void]
    if len(kept) < 2:
        raise JaxcnnError(
            f"the masks hold {some(map(level_name, sorted(found)))}, which is less than two classes besides "
            "void. Add masks with another class, or set ignore=[] if no value is void."
        )
    levels, names = zip(*kept, strict=True)
    return Task(
        "segmentation", names, () if levels == tuple(range(len(kept))) else levels, tuple(sorted(void))
    )


def _usual_void(found: set[int], names: Sequence[str] | None, levels: Sequence[int] | None) -> set[int]:
    """The usual void values, but for a white that is a class."""
    void = found & _USUAL_VOID - set(levels or ())
    rest, white = found - void, void & _WHITES
    if not white or levels is not None:
        return void
    is_binary = rest <= {0} and len(names or "ab") == 2
    are_indices = bool(names) and max(rest, default=0) < len(names or ())
    if is_binary or max(found) >= COLOUR or (not are_indices and len(rest | white) == len(names or ())):
        return void - white
    if names is None and (_are_sparse(rest) or max(rest, default=0) > _MOST_UNNAMED):
        raise JaxcnnError(
            f"the masks hold {len(found)} grey levels ({some(sorted(found))}), and {max(white)} could be "
            f"void or a class. Set ignore={max(white)} or ignore=[]. If their edges were smoothed, or they "
            "were saved as JPEG, save them again as PNG with one value for each class."
        )
    return void


def _are_sparse(levels: Collection[int]) -> bool:
    """Whether these are grey levels or colours that stand for classes, and not the classes' indices."""
    return max(levels, default=0) >= 10 * len(levels) or min(levels, default=0) < 0


def _levels(used: list[int], names: Sequence[str] | None) -> Sequence[int]:
    has_colours = max(used, default=0) >= COLOUR
    if names is None:
        if has_colours and len(used) > _MOST_UNNAMED // 4:
            raise JaxcnnError(
                f"the masks hold {len(used)} colours, as if smoothed or saved as JPEG. Save them as PNG with "
                "one colour for each class, or list the classes and their colours in classes.txt."
            )
        return used if _are_sparse(used) else range(max(used, default=0) + 1)
    if has_colours:
        raise JaxcnnError(
            f"the masks hold colours ({some(map(level_name, used))}), and nothing says which is which. "
            "List them in classes.txt, in lines such as: road 128 64 128"
        )
    # As many values as names are those classes in order, unless they could be indices with one missing.
    are_own = len(used) == len(names) and (used[0] > 0 or used[-1] >= 2 * len(used))
    return used if are_own else range(len(names))


def lookup(task: Task) -> dict[int, int]:
    """The label of each value that a mask may hold."""
    # With two classes, an unforeseen 255 is more likely the foreground than void.
    void = {*task.ignore, *(_USUAL_VOID - _WHITES if task.outputs == 2 else _USUAL_VOID)}
    levels = task.levels or range(task.outputs)
    return dict.fromkeys(void, VOID) | {level: label for label, level in enumerate(levels)}


def check_known(found: Mapping[int, str], labels: Mapping[int, int]) -> None:
    """Refuse a value that has no label, naming where it was found."""
    if outside := sorted(found.keys() - labels.keys()):
        first, count = level_name(outside[0]), len(set(labels.values()) - {VOID})
        setting = first if first.lstrip("-").isdecimal() else repr(first)
        raise JaxcnnError(
            f"label {first} in {found[outside[0]]} is not among the {count} classes. "
            f"If it marks void pixels, set ignore={setting}. Else correct it, or train with that class."
        )


def encode(mask: np.ndarray, labels: Mapping[int, int], where: str) -> np.ndarray:
    """The label of each pixel."""
    levels, targets = np.array(sorted(labels.items())).T
    places = np.searchsorted(levels[:-1], mask)
    if (outside := mask[levels[places] != mask]).size:
        check_known({int(outside[0]): where}, labels)
    return targets.astype(np.int32)[places]


@dataclasses.dataclass(frozen=True, eq=False)
class MaskFiles:
    """Mask files that stand in for an array of labels. Indexing picks files, and `np.asarray` reads them."""

    paths: np.ndarray
    sides: tuple[int, ...]
    labels: Mapping[int, int]
    dtype = np.dtype(np.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.paths.shape, *self.sides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Self:
        return dataclasses.replace(self, paths=np.asarray(self.paths[rows], object))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        masks = np.empty(self.shape, dtype or self.dtype)
        for index, path in np.ndenumerate(self.paths):
            masks[index] = encode(resizing.nearest(read_mask(path)[0], self.sides), self.labels, repr(path))
        return masks
