"""Every key of a config. The defaults are the run that `jaxcnn train` makes with no argument."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from jaxcnn.data import Augmentation
from jaxcnn.data.task import KINDS
from jaxcnn.training.options import Options


def _numeric(value: Any) -> Any:
    if isinstance(value, bool) or value != value:  # pydantic would take true for 1
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    """Names separated by commas, as a list."""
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
Names = Annotated[list[str], BeforeValidator(listed)]
_AS_TYPED: dict[Any, Any] = {
    int: Whole,
    float: Number,
    str: Annotated[str, AnyCase],
    int | None: Count | None,
    float | None: Number | None,
    str | None: Annotated[str | None, AnyCase],
}


class Section(pydantic.BaseModel):
    """A table of a config."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Data(Section):
    """The arguments of `data.load`."""

    path: str = "fashion_mnist_sample"
    validation: BelowOne = 0.1
    seed: Whole = 0
    task: Annotated[Literal[KINDS] | None, AnyCase] = None  # type: ignore[valid-type]
    ignore: Annotated[int | str | list[int | str] | None, BeforeValidator(_numeric)] = None
    size: Count | Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    channels: Annotated[Literal["first", "last", "none"] | None, AnyCase] = None
    label_column: str | list[str] | None = None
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


def _section_for(name: str, source: Any, fields: Iterable[dataclasses.Field[Any]], **special: Any) -> Any:
    """A table with a key for each of these fields of a dataclass, which checks the values itself.

    `special` holds `(type, default)` for the keys that a config spells or starts differently.
    """

    def key_for(field: dataclasses.Field[Any]) -> tuple[Any, Any]:
        def check(value: Any) -> Any:
            source(**{field.name: value})
            return value

        kind, default = special.get(field.name) or (_AS_TYPED.get(field.type, field.type), field.default)
        return Annotated[kind, AfterValidator(check)], default

    return pydantic.create_model(name, __base__=Section, **{field.name: key_for(field) for field in fields})  # type: ignore[call-overload]


Augment: Any = _section_for("Augment", Augmentation, dataclasses.fields(Augmentation))
Train: Any = _section_for(
    "Train",
    Options,
    [field for field in dataclasses.fields(Options) if field.metadata["config"]],
    epochs=(Count, 8),
    batch_size=(Count, 64),
    class_weights=(Annotated[Literal["balanced"], AnyCase] | list[Number] | dict[str, Number] | None, None),
    freeze=(Names, []),
    metrics=(Names, []),
    devices=(Count | None, None),
)


class Sweep(Section):
    """The arguments of `sweep`. `grid` and `random` hold keys of the other tables."""

    seeds: Count | list[Whole] = 1
    samples: Count | None = None
    folds: Annotated[Count, Field(ge=2)] | None = None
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
