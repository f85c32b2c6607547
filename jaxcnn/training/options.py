"""The options of `fit`, each declared once. Sweeps, configs and a run's identity all read them here."""
# ruff: noqa: RUF009 (`_option` makes a field)

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, Self

from jaxcnn.checks import check_count, check_range, is_off
from jaxcnn.data.losses import Loss
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models import precision
from jaxcnn.training import paths
from jaxcnn.training.devices import Devices

Check = Callable[[str, Any], Any]  # from a name and a value to the value in its plain form


def _option(
    default: Any,
    check: Check | None = None,
    *,
    scope: Literal["member", "shared", "run"] = "shared",
    free: bool = False,
    config: bool = True,
    by_value: bool = True,
) -> Any:
    """A field of `Options`.

    Args:
        scope: whether it may differ among a sweep's members, is shared by them, or is for a single run.
        free: it may change when a run is resumed.
        config: a config's `[train]` table has it.
        by_value: a resumed run compares it as text, and not through the data or the program that it shapes.
    """
    metadata = {"check": check, "scope": scope, "free": free, "config": config, "by_value": by_value}
    return dataclasses.field(default=default, metadata=metadata)


def _count(name: str, value: Any) -> int:
    check_count(name, value)
    return int(value)


def _within(low: float, high: float) -> Check:
    def check(name: str, value: Any) -> Any:
        check_range(name, value, low, high)
        return float(value) if isinstance(value, Real) and isinstance(high, float) else value

    return check


def _among(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if (text := value.strip().lower() if isinstance(value, str) else value) not in choices:
            raise unknown(name, value, choices)
        return text

    return check


def _decay(name: str, value: Any) -> Any:
    return None if is_off(value := _within(0, 1.0)(name, value)) else value


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise JaxcnnError(f"{name}={value!r} must be a function. See docs/training.md for what it is given.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """How to train. See `Trainer` for `freeze` to `dtype`.

    Attributes:
        validation: for arrays, the fraction to hold out (0.1) or a pair `(x, y)`; for batches, a pair or
            other batches.
        task: for arrays or batches that leave a doubt, what is to be learnt. A `Dataset` has its own.
        loss: any `loss(outputs, targets)`, in place of the task's.
        class_weights: "balanced", a list, or a dict by class.
        dice: how much of the Dice loss is added to the cross-entropy of masks.
        augment: a function `(key, x, y) -> (x, y)` for training batches, before they are normalised.
        metrics: names and functions `(predictions, targets)` to score by, beside the task's own.
        keep_best: return the weights of the epoch with the best `monitor`, not those of the last.
        patience: stop after this many epochs without a better `monitor`, and keep the best.
        monitor: the metric that says what is best, such as "val_iou". In `fit` it implies `keep_best`.
        monitor_mode: for a metric of your own, whether the best is the "max" or the "min".
        callback: called with the run so far after each epoch. Returning True ends the run.
        devices: the devices to use, or their number. By default all.
        out: the folder for checkpoints, metrics, curves and the model. Without it nothing is written.
        resume: continue what is in `out`, or start if there is nothing.
        checkpoint_minutes: the time between checkpoints within an epoch.
        config: text to keep as the folder's `config.toml`.
    """

    epochs: int = _option(1, _count)
    batch_size: int = _option(128, _count, scope="member")
    seed: int = _option(0, _within(0, 2**32 - 1), scope="run")
    validation: Any = _option(None, config=False, by_value=False)
    task: Any = _option(None, config=False, by_value=False)
    loss: Loss | None = _option(None, _function, scope="member", config=False, by_value=False)
    label_smoothing: float = _option(0.0, _within(0, 1.0), scope="member")
    class_weights: str | list[float] | dict[str, Any] | None = _option(None, scope="member", by_value=False)
    dice: float = _option(0.0, _within(0, math.inf), scope="member")
    augment: Any = _option(None, _function, scope="member", config=False, by_value=False)
    freeze: paths.Patterns = _option((), lambda name, value: paths.as_tuple(value), scope="member")
    freeze_statistics: bool = _option(False, scope="member")
    average: float | None = _option(None, _decay, scope="member")
    dtype: str = _option("float32", lambda name, value: precision.checked(value), scope="member")
    metrics: Sequence[Any] | Mapping[str, Any] = _option((), free=True)
    keep_best: bool = _option(False)
    patience: int | None = _option(None, _count)
    monitor: str | None = _option(None)
    monitor_mode: str | None = _option(None, _among("max", "min"), config=False)
    callback: Callable[[Any], object] | None = _option(None, _function, scope="run", free=True, config=False)
    devices: Devices = _option(None, free=True)
    out: str | os.PathLike[str] | None = _option(None, free=True, config=False)
    resume: bool = _option(False, free=True, config=False)
    checkpoint_minutes: float = _option(5.0, _within(0, math.inf), free=True)
    tensorboard: bool = _option(False, scope="run", free=True)
    config: str | None = _option(None, free=True, config=False)
    verbose: bool = _option(True, free=True, config=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, check = getattr(self, field.name), field.metadata["check"]
            if check and (value is not None or field.default is not None):
                object.__setattr__(self, field.name, check(field.name, value))

    @classmethod
    def given(cls, values: Mapping[str, Any], *scopes: str) -> Self:
        """The options that a call was given, all of which must have one of these scopes."""
        known = names(*scopes)
        for name in (name for name in values if name not in known):
            raise unknown("option" if "run" in scopes else "option for a sweep", name, known)
        options = cls(**values)
        if options.out is None and (options.resume or options.tensorboard):
            raise JaxcnnError("resume and tensorboard need a folder. Pass out=.")
        return options

    def binding(self, *scopes: str) -> dict[str, Any]:
        """The values that a resumed run must repeat."""
        fields = (f for f in _fields(scopes) if f.metadata["by_value"] and not f.metadata["free"])
        return {field.name: getattr(self, field.name) for field in fields}


def names(*scopes: str) -> tuple[str, ...]:
    """The options with one of these scopes."""
    return tuple(field.name for field in _fields(scopes))


def takes_options[Function: Callable[..., Any]](*scopes: str) -> Callable[[Function], Function]:
    """Spell out a function's `**options` in its signature, for `help` and for completion."""

    def decorate(function: Any) -> Any:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        options = [inspect.Parameter(f.name, keyword, default=f.default) for f in _fields(scopes)]
        own = list(signature.parameters.values())[:-1]
        function.__signature__ = signature.replace(parameters=own + options)
        return function

    return decorate


def _fields(scopes: Sequence[str]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(Options) if field.metadata["scope"] in scopes]


RUN_SCOPES, SWEEP_SCOPES = ("member", "shared", "run"), ("member", "shared")
MEMBER_OPTIONS = names("member")
