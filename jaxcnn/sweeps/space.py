"""The settings that a sweep tries."""

import itertools
import math
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError
from jaxcnn.training import Uniform, identity

MOST_MEMBERS = 10_000
Settings = dict[str, Any]


def expand(
    grid: Mapping[str, Any],
    draws: Mapping[str, Any],
    samples: int | None,
    seeds: int | Sequence[int],
    folds: int | None = None,
) -> tuple[list[Settings], list[int]]:
    """Every point of the grid with each of `samples` random draws; and the seeds to train each with."""
    if both := grid.keys() & draws.keys():
        raise JaxcnnError(f"{sorted(both)} cannot be both in the grid and random. Choose one.")
    if bool(draws) != (samples is not None):
        raise JaxcnnError("random search needs both the ranges and the number of samples. Give both.")
    check_count("samples", 1 if samples is None else samples)
    if "seed" in draws or ("seed" in grid and seeds != 1):
        raise JaxcnnError("list the seeds once, as in seeds=3 or seeds=[7, 8].")
    if not isinstance(seeds, Collection):
        check_count("seeds", seeds)
        seeds = range(seeds)
    axes = {"seed": seeds, **grid}
    count = (
        (samples or 1) * (folds or 1) * math.prod(len(_listed(name, values)) for name, values in axes.items())
    )
    if count > MOST_MEMBERS:
        raise JaxcnnError(
            f"this sweep has {count:,} members, and the limit is {MOST_MEMBERS:,}. "
            "List fewer values, seeds or folds, or use random search."
        )
    axes = {name: _distinct([_plain(value) for value in values]) for name, values in axes.items()}
    seeds = axes.pop("seed")
    for seed in seeds:
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise JaxcnnError(f"the seed {seed!r} must be a whole number from 0 to {2**32 - 1}.")
    drawn = [{name: _draw(name, draws[name], index) for name in draws} for index in range(samples or 1)]
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return _distinct([point | sample for point in points for sample in drawn]), list(seeds)


def key(value: Any) -> Any:
    """What tells a value from others. Its `repr` would not: two checkpoints of one model print alike."""
    if isinstance(value, list | tuple | dict):
        return type(value), *map(key, value.items() if isinstance(value, dict) else value)
    try:
        return type(value), hash(value), value
    except TypeError:
        return id(value)


def digest(points: Sequence[Settings]) -> str:
    """A hash of the settings that is the same in another process."""
    names = [
        getattr(value, "__name__", "") for point in points for value in point.values() if callable(value)
    ]
    return identity.digest_of(identity.without_addresses(points), names)


def _draw(name: str, source: Any, index: int) -> Any:
    share = random.Random(f"{name} {index}").random()  # so that adding a setting leaves the others' draws
    if isinstance(source, Uniform):
        return float(f"{source.at(share):.4g}")  # what the table shows is then exactly what was trained
    return _plain(_listed(name, source)[int(share * len(source))])


def _listed(name: str, values: Any) -> Any:
    is_array = isinstance(values, np.ndarray | jax.Array) and values.ndim > 0
    if isinstance(values, str) or not (is_array or isinstance(values, Sequence)) or len(values) == 0:
        raise JaxcnnError(f"{name} needs a list of the values to try, such as [0.1, 0.3], not {values!r}.")
    return values


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray | jax.Array) else value


def _distinct(values: list[Any]) -> list[Any]:
    return list({key(value): value for value in values}.values())
