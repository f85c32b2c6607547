"""Every key of a config. The defaults are the run that `jaxcnn train` makes with no argument."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field


def _numeric(value: Any) -> Any:
    if isinstance(value, bool) or value != value:  # pydantic would take true for 1
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    items = value[1:-1] if value.startswith("[") else value  # a list whose quotes the shell took off
    return [item.strip() for item in items.split(",")]


Whole = Annotated[int, BeforeValidator(_numeric), Field(ge=0, lt=2**32)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_numeric), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(le=1)]
BelowOne = Annotated[Number, Field(lt=1)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Section(pydantic.BaseModel):
    """A table of a config."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Data(Section):
    """The arguments of `data.load`."""

    path: str = "fashion_mnist_sample"
    validation: BelowOne = 0.1
    seed: Whole = 0
    size: Count | tuple[Count, Count] | None = None
    label_column: str | None = None
    regression: bool | None = None
    skip_bad: bool = False

    @pydantic.field_validator("path")
    @classmethod
    def _given(cls, path: str) -> str:
        if not path.strip():
            raise ValueError("should name your data. Add --set data.path=FOLDER")
        return path


class Model(Section):
    """One of a name with its options, a list of layers, or trained weights."""

    name: str | None = None
    options: dict[str, Any] = {}
    layers: list[dict[str, Any]] | None = None
    pretrained: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_name(cls, table: Any) -> Any:
        unnamed = isinstance(table, dict) and not table.keys() & {"name", "layers", "pretrained"}
        return {"name": "convnet", **table} if unnamed else table

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.name, self.layers, self.pretrained))) != 1 or (self.options and not self.name):
            raise ValueError("should have just one of name (with any options), layers and pretrained")
        return self


class Optimizer(Section):
    """The arguments of `training.make_optimizer`."""

    name: Annotated[Literal["sgd", "adamw", "muon"], AnyCase] = "adamw"
    learning_rate: Positive = 3e-3
    backbone_learning_rate: Number | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = "cosine"
    warmup: Share = 0.1
    weight_decay: Number = 0.0
    momentum: BelowOne = 0.9
    clip: Positive | None = None
    accumulate: Count = 1


class Augment(Section):
    """The arguments of `data.Augmentation`."""

    crop: Share = 0.0
    pad: Whole = 0
    pad_mode: Annotated[Literal["reflect", "zeros"], AnyCase] = "reflect"
    flip: Share = 0.0
    vertical_flip: Share = 0.0
    jitter: Share = 0.0
    cutout: Share = 0.0
    mixup: Number = 0.0
    cutmix: Number = 0.0


class Train(Section):
    """The arguments of `fit`."""

    epochs: Count = 8
    batch_size: Count = 64
    seed: Whole = 0
    label_smoothing: Share = 0.0
    freeze: Annotated[list[str], BeforeValidator(_listed)] = []
    freeze_statistics: bool = False
    average: BelowOne | None = None
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    keep_best: bool = False
    patience: Count | None = None
    monitor: Annotated[Literal["val_accuracy", "val_loss"] | None, AnyCase] = None
    devices: Count | None = None
    checkpoint_minutes: Number = 5.0
    tensorboard: bool = False


class Sweep(Section):
    """The arguments of `sweep`. `grid` and `random` hold keys of the other tables."""

    seeds: Count | list[Whole] = 1
    samples: Count | None = None
    halving: Annotated[Count, Field(ge=2)] | None = None
    keep: Count = 5
    grid: dict[str, Any] = {}
    random: dict[str, Any] = {}


class Config(Section):
    """A whole run, or a sweep of runs."""

    data: Data = Data()
    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    augment: Augment = Augment()
    train: Train = Train()
    sweep: Sweep | None = None

    def flat(self) -> dict[str, Any]:
        """Each value under its dotted key, such as `train.epochs`."""
        tables = self.model_dump().items()
        return {f"{name}.{key}": value for name, table in tables for key, value in (table or {}).items()}

    def to_toml(self) -> str:
        """The config with every default written out."""
        import tomli_w

        return tomli_w.dumps(self.model_dump(exclude_none=True))
