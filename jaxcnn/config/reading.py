"""From a TOML file and `--set` values to a checked config."""

import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pydantic

from jaxcnn.config.schema import Config, Sweep, listed
from jaxcnn.data.named import NAMES
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.storage import local_path

MAX_BYTES = 2**20
_KEYS = list(Config(sweep=Sweep()).flat())
_PATHS = "data.path", "model.pretrained"
_TEXTS = *_PATHS, "data.label_column", "data.channels"  # a folder may be named 2024, or none
_TABLES = "model.options.", "train.class_weights.", "sweep.grid.", "sweep.random."
_MODEL_SOURCES = "name", "layers", "pretrained"
_SYNONYMS = {"lr": "learning_rate", "wd": "weight_decay", "ema": "average", "dataset": "path"}


def read(path: str | os.PathLike[str] | None = None, overrides: Iterable[str] = ()) -> Config:
    """The config in a file, or the default one, with overrides such as "train.epochs=3".

    A relative path in a file is looked for beside the file, and then in the working folder.

    >>> read(overrides=["optimizer.learning_rate=1e-2"]).optimizer.learning_rate
    0.01
    """
    tables = {} if path is None else _parse(local_path(path))
    for override in overrides:
        _apply(override, tables)
    return checked(tables)


def checked(tables: dict[str, Any]) -> Config:
    """The config that these tables spell."""
    try:
        return Config.model_validate(tables)
    except pydantic.ValidationError as error:
        found = {problem["loc"][:2]: _explain(problem) for problem in reversed(error.errors())}
        raise JaxcnnError("\n".join(reversed(found.values()))) from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise JaxcnnError(
                f"{path} is over 1 MB, so it is no config. For data, use --set data.path={path}."
            )
        tables = tomllib.loads(text)
    except OSError as error:
        raise JaxcnnError(f"cannot read the config {path}: {error.strerror}. Name a TOML file.") from None
    except UnicodeDecodeError:
        raise JaxcnnError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise JaxcnnError(
            f"{path} is not valid TOML: {error}. Write key = value under a [section], with text in straight "
            "quotes (single ones for a path with backslashes), and true and false in lower case."
        ) from None
    if not tables:
        raise JaxcnnError(f"{path} sets nothing. Fill it in, or leave it out to make the default run.")
    for section, key in (name.split(".") for name in _PATHS):
        if isinstance(table := tables.get(section), dict) and isinstance(table.get(key), str):
            table[key] = _located(table[key], path.parent, Path())
    return tables


def _located(name: str, *folders: Path) -> str:
    """A path made absolute, so that a run's config works from anywhere. Other names stay as they are."""
    candidates = [folder / local_path(name) for folder in folders if name and name not in NAMES]
    return next((str(path.resolve()) for path in candidates if os.path.exists(path)), name)


def _apply(override: str, tables: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise JaxcnnError(f"--set {override} has no value. Write key=value, as in --set train.epochs=3.")
    if key not in _KEYS and not key.startswith(_TABLES):
        raise JaxcnnError(unknown_key(key))
    *parents, name = key.split(".")
    table = tables
    for parent in parents:
        if not isinstance(table := table.setdefault(parent, {}), dict):
            raise JaxcnnError(f"{parent} should be a table. Write [{parent}] above its keys.")
    value = _value(key, text)
    if parents == ["model"] and name in _MODEL_SOURCES and table.get(name) != value:
        stale = ["options"] if table.keys() & _MODEL_SOURCES else []  # they were another model's
        for other in *_MODEL_SOURCES, *stale:
            table.pop(other, None)
    if value is None:
        table.pop(name, None)
    else:
        table[name] = value


def _value(key: str, text: str) -> Any:
    """A TOML value if the text is one, and else the text: a shell has already taken the quotes off."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = {"none": None, "": None, "true": True, "false": False}.get(text.lower(), text)
    if key == "data.label_column" and text.startswith("[") and text.endswith("]"):
        return [str(name) for name in listed(value)]
    if key == "data.ignore" and isinstance(value, str):
        return listed(value)
    if key in _TEXTS and not isinstance(value, str):
        value = text
    return _located(value, Path()) if key in _PATHS else value


def _explain(problem: Any) -> str:
    key, value = ".".join(map(str, problem["loc"][:2])), problem["input"]
    if problem["type"] == "extra_forbidden":
        inner = isinstance(value, dict) and value and "." not in key  # a misspelt section
        return unknown_key(f"{key}.{next(iter(value))}" if inner else key)
    if problem["type"] == "model_type":
        return f"{key} should be a table. Write [{key}] above its keys, such as {_nearest(key + '.name')}."
    if isinstance(error := problem.get("ctx", {}).get("error"), JaxcnnError):
        return f"{key}: {error}"
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key} {reason}." if isinstance(value, dict) else f"{key} = {value!r} {reason}."


def unknown_key(key: str) -> str:
    """The message for a key that no table has."""
    section, _, name = key.partition(".")
    option = f" An option of the model goes in model.options.{name}." if section == "model" and name else ""
    return f"unknown key {key!r}. Did you mean {_nearest(key)!r}?{option}"


def _nearest(key: str) -> str:
    """The known key that is most alike, above all in its last part: it may be in the wrong section."""
    section, _, name = key.lower().rpartition(".")

    def likeness(known: str) -> float:
        pairs = zip((section, _SYNONYMS.get(name, name)), known.split("."), strict=True)
        of_section, of_name = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return of_section + 3 * of_name

    return max(_KEYS, key=likeness)
