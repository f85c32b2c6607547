"""From a config with a `[sweep]` table to a call of `sweep`."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from jaxcnn import sweeps, training
from jaxcnn.config import reading, running
from jaxcnn.config.schema import Config
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import replace_file
from jaxcnn.training.options import MEMBER_OPTIONS, SWEEP_SCOPES, names

RANGES = {"uniform": training.Uniform, "log_uniform": training.LogUniform}


def sweep(
    config: Config, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: Any
) -> sweeps.Sweep:
    """Run the sweep that a config describes, and write the winner's config as `best.toml`."""
    if config.sweep is None:
        raise JaxcnnError("a sweep needs a config with a [sweep] table. Start from configs/sweep.toml.")
    shared = config.train.model_dump(include=set(names(*SWEEP_SCOPES)))
    for name, value in config.train.model_dump(exclude={*shared, "seed"}).items():
        if value:
            raise JaxcnnError(f"train.{name} applies to a single run. Take it out of a sweep's config.")
    single = config.model_copy(update={"sweep": None})
    grid, random = (
        {key: _checked(single, key, values) for key, values in sorted(dict(_dotted(table)).items())}
        for table in (config.sweep.grid, config.sweep.random)
    )
    running.check_folder(config, out, "sweep", resume)
    dataset, trained = running.load_inputs(config, out)

    def build(settings: Mapping[str, Any]) -> tuple[Any, ...]:
        model, optimizer, arguments = running.build(_changed(single, settings), dataset, trained)
        return model, optimizer, {name: arguments[name] for name in MEMBER_OPTIONS if name in arguments}

    seeds, first = config.sweep.seeds, config.train.seed
    arguments: dict[str, Any] = dict(config.sweep) | {
        "grid": grid,
        "random": random,
        "config": config.to_toml(),
    }
    arguments |= {"seeds": seeds if isinstance(seeds, list) else range(first, first + seeds)}
    arguments |= {name: shared[name] for name in shared if name not in MEMBER_OPTIONS or name == "batch_size"}
    result = sweeps.sweep(build, dataset, out=out, resume=resume, **arguments | options)
    if not result.models:
        raise JaxcnnError("every setting diverged. Try lower learning rates.")
    if result.out:
        best = _changed(single, {**result.members[0].settings, "train.seed": result.members[0].seed})
        if not (
            config.train.keep_best or config.train.patience
        ):  # here it only ranked; a run would keep the best
            best = _changed(best, {"train.monitor": None})
        replace_file(result.out / "best.toml", best.to_toml().encode())
    return result


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `a.b = 1` as a table within a table."""
    for name, value in table.items():
        if isinstance(value, dict) and value and not value.keys() <= RANGES.keys():
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _checked(config: Config, key: str, values: Any) -> Any:
    """A list or a range, of which each value or end is one that a run's config would take for the key."""
    section, name, *inner = [*key.split("."), ""][: max(key.count(".") + 1, 2)]
    if f"{section}.{name}" not in config.flat() or (inner and name not in ("options", "layers")):
        raise JaxcnnError(f"in [sweep]: {reading.unknown_key(key)}")
    if section == "data" or name == "pretrained" or (section == "train" and name not in MEMBER_OPTIONS):
        hint = " Use sweep.seeds." if key == "train.seed" else " Make a sweep for each value."
        raise JaxcnnError(f"{key} is the same for all members of a sweep.{hint}")

    def check(value: Any) -> Any:
        whole = reading.checked(_changed(config, {key: value}).model_dump(warnings=False))
        return value if inner else whole.flat()[key]

    match list(values.items()) if isinstance(values, dict) else None:
        case [(kind, [low, high])]:
            span = RANGES[kind](check(low), check(high))
            check(span.at(0.618))  # a whole number would not do
            return span
        case None if isinstance(values, list):
            return [check(value) for value in values]
    raise JaxcnnError(
        f"{key} = {values!r} should list the values to try, as in [0.1, 0.3]. "
        "Under [sweep.random] it may also be { uniform = [low, high] } or { log_uniform = [low, high] }."
    )


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """The config with other values under some dotted keys. They may be traced, so they are not checked."""

    def put(holder: Any, names: list[str], value: Any) -> Any:
        if not names:
            return value
        name, *rest = names
        if isinstance(holder, pydantic.BaseModel):
            return holder.model_copy(update={name: put(getattr(holder, name), rest, value)})
        holder = copy.copy(holder)
        if isinstance(holder, dict):
            holder[name] = put(holder.get(name), rest, value)
        elif isinstance(holder, list) and name.isdecimal() and int(name) < len(holder):
            holder[int(name)] = put(holder[int(name)], rest, value)
        else:
            raise JaxcnnError(f"{key} names nothing in this config's model. Layers count from 0.")
        return holder

    for key in settings:
        config = put(config, key.split("."), settings[key])
    return config
