"""From logits for each pixel to a mask of the whole example, in any rank and in bounded memory."""

import colorsys
import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxcnn.checks import check_count, check_range
from jaxcnn.data import Task
from jaxcnn.data.levels import COLOUR
from jaxcnn.errors import JaxcnnError

Tile = int | Sequence[int]
_VALUES_PER_STRIP = 2**22


def labels_at(logits: np.ndarray, sides: Sequence[int]) -> np.ndarray:
    """The likeliest class of each pixel, once one example's logits are interpolated to these sides."""
    if not np.isfinite(logits).all():
        raise JaxcnnError("the model's output is not finite. Its training may have diverged.")
    mask = np.empty(sides, np.min_scalar_type(logits.shape[-1] - 1))
    rows = max(1, _VALUES_PER_STRIP // (math.prod(sides[1:]) * logits.shape[-1]))
    for start in range(0, sides[0], rows):
        strip = _interpolated(logits, 0, sides[0], slice(start, start + rows))
        for axis, side in enumerate(sides[1:], 1):
            strip = _interpolated(strip, axis, side, slice(None))
        mask[start : start + rows] = strip.argmax(-1)
    return mask


def tile_sides(tile: Tile, overlap: float, rank: int) -> tuple[int, ...]:
    """A side for each spatial axis, unless the settings are unusable."""
    sides = tuple(tile) if isinstance(tile, Sequence) else (tile,)
    sides *= rank if len(sides) == 1 else 1
    if len(sides) != rank:
        raise JaxcnnError(f"tile={tile} must be one side, or {rank} of them.")
    for side in sides:
        check_count("tile", side)
    check_range("overlap", overlap, 0, 0.9)
    return sides


def tiled(
    example: np.ndarray,
    tile: Sequence[int],
    overlap: float,
    logits_of: Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]],
) -> np.ndarray:
    """The mask of an example, each pixel from the tile that it lies deepest in. Ronneberger et al., 2015."""
    sides = example.shape[:-1]
    tile = tuple(map(min, tile, sides, strict=True))
    spans = [_spans(side, length, overlap) for side, length in zip(sides, tile, strict=True)]
    places = [tuple(zip(*place, strict=True)) for place in itertools.product(*spans)]
    mask = None
    for (seen, kept), logits in zip(places, logits_of(example[seen] for seen, _ in places), strict=True):
        labels = labels_at(logits, tile)
        mask = np.empty(sides, labels.dtype) if mask is None else mask
        mask[seen][kept] = labels[kept]
    return np.asarray(mask)


def encoded(mask: np.ndarray, task: Task) -> bytes:
    """A mask as a PNG or, unless it is 2-D, a `.npy` file, with the values that the training masks had."""
    from PIL import Image

    levels, file = np.array(task.levels or range(task.outputs)), io.BytesIO()
    has_colours = levels.max() >= COLOUR
    if suffix_for(task, mask.ndim) == ".npy":
        np.save(
            file,
            mask if has_colours else levels.astype(np.result_type(*map(np.min_scalar_type, levels)))[mask],
        )
        return file.getvalue()
    if has_colours:  # a grey class has a level below COLOUR
        colours = np.where(levels >= COLOUR, levels - COLOUR, levels * 0x010101)
        picture = Image.fromarray((colours[:, None] >> [16, 8, 0] & 255).astype(np.uint8)[mask])
    else:
        picture = Image.fromarray(levels.astype(np.min_scalar_type(levels.max()))[mask])
        if not task.levels and task.outputs <= 256:  # indices alone would look black
            picture.putpalette(palette(task.outputs).tobytes())
    picture.save(file, "PNG")
    return file.getvalue()


def suffix_for(task: Task, rank: int) -> str:
    """The kind of file that `encoded` makes."""
    fits = all(0 <= level < 2**16 or level >= COLOUR for level in task.levels)
    return ".png" if rank == 2 and fits else ".npy"


def palette(count: int) -> np.ndarray:
    """A colour for each class, `(count, 3)` bytes: black, then hues far from their neighbours'."""
    colours = [
        colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.85 - 0.3 * (i // 5 % 2), 1 - 0.3 * (i // 8 % 2))
        for i in range(count - 1)
    ]
    return np.rint(255 * np.array([(0, 0, 0), *colours])).astype(np.uint8)


def _interpolated(values: np.ndarray, axis: int, count: int, part: slice) -> np.ndarray:
    """A part of the values with one axis brought to `count` cells, linearly between the cells' centres."""
    length = values.shape[axis]
    if length == count:
        return values[(slice(None),) * axis + (part,)]
    share, below = np.modf(((np.arange(count)[part] + 0.5) * length / count - 0.5).clip(0, length - 1))
    low, high = (values.take(below.astype(int) + step, axis, mode="clip") for step in (0, 1))
    return low + (high - low) * share.astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))


def _spans(side: int, tile: int, overlap: float) -> list[tuple[slice, slice]]:
    """Along one axis: where each tile lies, and which part of it is kept."""
    starts = [*range(0, side - tile, max(1, tile - round(overlap * tile))), side - tile]
    cuts = [0, *((start + tile + following) // 2 for start, following in itertools.pairwise(starts)), side]
    return [
        (slice(start, start + tile), slice(low - start, high - start))
        for start, (low, high) in zip(starts, itertools.pairwise(cuts), strict=True)
    ]
