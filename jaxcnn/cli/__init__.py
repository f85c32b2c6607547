"""The `jaxcnn` command. Each subcommand imports what it needs, which keeps `--help` quick."""

import contextlib
import io
import itertools
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxcnn.errors import JaxcnnError
from jaxcnn.text import printable

RUNS = Path("runs")
_LESS_MEMORY = "Use a smaller batch (--batch-size, train.batch_size) or smaller images (data.size)."

app = typer.Typer(
    help="Train, evaluate and use convolutional networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Model = Annotated[str, Argument(help="A run's folder, a saved model, or a Hugging Face id.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default a new one under runs/.")]
Resume = Annotated[bool, Option("--resume", help="Continue in --out, or in the config's last folder.")]
Images = Annotated[list[Path], Argument(help="Image files, or folders of them.")]
Dtype = Annotated[str, Option(help="What the model computes in: float32 or bfloat16.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key, as in train.epochs=3.")
]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake gives a message and status 1, with no traceback."""
    try:
        app(arguments, prog_name="jaxcnn")
    except (JaxcnnError, OSError) as error:
        _complain(error)
        sys.exit(1)
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA has no class for this, and raises either of the last two.
        if not isinstance(error, MemoryError) and not re.search(
            "RESOURCE_EXHAUSTED|Out of memory", str(error)
        ):
            raise
        cause = str(error).partition("\n")[0] or "no more could be allocated"
        _complain(f"out of memory ({cause}). {_LESS_MEMORY}")
        sys.exit(1)


@app.command()
def train(
    config: Annotated[Path | None, Argument(help="A TOML file. Without one, a short offline demo.")] = None,
    out: Out = None,
    resume: Resume = False,
    overrides: Overrides = None,
) -> None:
    """Train a model, and write its run's folder."""
    _run("train", config, out, resume, overrides or ())


@app.command()
def sweep(
    config: Annotated[Path | None, Argument(help="A TOML file with a table named sweep.")] = None,
    out: Out = None,
    resume: Resume = False,
    overrides: Overrides = None,
) -> None:
    """Train a model for each of many settings, rank them, and write the winner and its config."""
    _run("sweep", config, out, resume, overrides or ())


@app.command()
def summary(
    model: Annotated[str, Argument(help="A model's name, a config, a run, a saved model or a hub id.")],
    shape: Annotated[str | None, Option(help="Of one example, as in 224,224,3 or 28x28x1.")] = None,
    depth: Annotated[int | None, Option(min=1, help="Show only layers this near the top.")] = None,
) -> None:
    """Print each layer's output shape, parameters, multiply-adds, memory, receptive field and stride."""
    from jaxcnn import analysis, config, models

    sizes = None if shape is None else _sizes("--shape", shape, "224,224,3")
    network: Any
    if model.lower().endswith(".toml"):
        dataset, trained = config.running.load_inputs(settings := config.read(model))
        network = config.running.build(settings, dataset, trained)[0]
        sizes = sizes or dataset.preprocessing.shape
    elif "/" in model or Path(model).exists():
        network = models.open_model(model)
    else:
        network = models.create(model)
        if not sizes:
            raise JaxcnnError(f"{model} takes inputs of any size. Give one, as in --shape 224,224,3.")
    print(analysis.summary(network, (1, *sizes) if sizes else None, depth=depth))


@app.command()
def evaluate(
    model: Model,
    data: Annotated[str | None, Argument(help="A data set's name or path. By default the run's own.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples per call.")] = 64,
    metrics: Annotated[
        list[str] | None, Option("--metric", help="One more to score by, such as auc.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    dtype: Dtype = "float32",
) -> None:
    """Score a model on the test split, or else the validation split, or else all of DATA."""
    from jaxcnn import models, training
    from jaxcnn.cli import scores
    from jaxcnn.config.scoring import examples_for

    trained = models.open_model(model)
    split = examples_for(model, trained, data)
    result = training.evaluate(trained, split, batch_size=batch_size, metrics=metrics or (), dtype=dtype)
    print(scores.as_json(result) if as_json else scores.as_text(result))


@app.command()
def predict(
    model: Model,
    images: Images,
    top: Annotated[int | None, Option(min=1, help="How many classes to give. By default 5.")] = None,
    format: Annotated[str, Option(help="text, json or csv.")] = "text",
    batch_size: Annotated[int | None, Option(min=1, help="Images or tiles per call.")] = None,
    out: Annotated[Path | None, Option(help="For segmentation: the folder to write masks in.")] = None,
    tile: Annotated[
        str | None, Option(help="Make masks from unscaled tiles, as in 512 or 64,128,128.")
    ] = None,
    overlap: Annotated[float, Option(help="The share of a tile that the next one covers too.")] = 0.25,
    dtype: Dtype = "float32",
) -> None:
    """Print the likeliest classes or the values for images, or write their masks."""
    from jaxcnn import models

    if tile is not None and out is None:
        raise JaxcnnError("--tile is for masks. Name a folder for them with --out.")
    models.write_predictions((), io.StringIO(), format)  # refuses a misspelt format before any work
    trained, note = models.open_model(model), _Failures()
    predictions: Iterable[models.Prediction]
    if out is None:
        predictions = models.top_classes(trained, images, top, batch_size, on_error=note, dtype=dtype)
    elif trained.task.kind == "segmentation":
        sides = None if tile is None else _sizes("--tile", tile, "512")
        options = {"tile": sides, "overlap": overlap, "batch_size": batch_size, "dtype": dtype}
        predictions = models.write_masks(trained, images, out, on_error=note, **options)
    else:
        raise JaxcnnError(f"--out is for masks, and this is {trained.task.kind}. Use > to print to a file.")
    models.write_predictions(predictions, sys.stdout, format)
    note.report("prediction")


@app.command()
def embed(
    model: Model,
    images: Images,
    out: Annotated[Path, Option(help="The .npy file to write.")] = Path("features.npy"),
    batch_size: Annotated[int | None, Option(min=1, help="Images per call.")] = None,
    dtype: Dtype = "float32",
) -> None:
    """Write the features that go into a model's head, a row for each image, and the images' names."""
    from jaxcnn import models
    from jaxcnn.models.predictions import names_file

    note = _Failures()
    names = models.write_embeddings(
        models.open_model(model), images, out, batch_size, on_error=note, dtype=dtype
    )
    print(
        printable(f"Wrote the features of {len(names)} files to {out}, and their names to {names_file(out)}")
    )
    note.report("features")


@app.command("models")
def list_models(
    pattern: Annotated[str, Argument(help="A part of a name, or a pattern such as 'resnet*d'.")] = "*",
) -> None:
    """List the names that a config's model.name and models.create take."""
    from jaxcnn import models

    if not (names := models.names(pattern)):
        raise JaxcnnError(f"no model's name matches {pattern!r}. Leave the pattern out to list them all.")
    print(*names, sep="\n")


@app.command()
def export(
    model: Model,
    file: Annotated[Path, Argument(help="The file to write, or for timm the folder.")],
    format: Annotated[
        str | None, Option(help="jax, onnx or timm. By default onnx for a name that ends in .onnx, else jax.")
    ] = None,
) -> None:
    """Write a model for use without jaxcnn: as a jax.export artifact, as ONNX, or for timm."""
    from jaxcnn import models

    models.open_model(model).export(file, format)
    print(printable(f"Wrote {file}"))


def _run(command: str, file: Path | None, out: Path | None, resume: bool, overrides: Sequence[str]) -> None:
    from jaxcnn import config
    from jaxcnn.models.storage import local_path

    out = out and local_path(out)
    name = file.stem if file else "demo" if command == "train" else command
    if resume:
        out = out or _last_run(file, name)
        file = file or next(out.glob("config.toml"), None)
    settings = config.read(file, overrides)
    folder = out or _new_run(name)
    print(printable(f"Training on {settings.data.path}, in {folder}"), flush=True)
    try:
        if command == "train":
            config.train(settings, folder, resume=resume)
        else:
            print(result := config.sweep(settings, folder, resume=resume))
            print(printable(f"The best of {len(result.members)} has its config in {folder / 'best.toml'}"))
    except KeyboardInterrupt, SystemExit:
        if (folder / "config.toml").exists():
            again = shlex.join(["jaxcnn", command, "--out", str(folder), "--resume"])
            print(printable(f"Stopped. To continue: {again}"), file=sys.stderr)
        raise
    finally:
        if out is None:
            with contextlib.suppress(OSError):
                folder.rmdir()  # succeeds only if nothing was written
    print(printable(f"The model is in {folder / 'model'}"))


class _Failures:
    """Names each file that fails as it comes, so that the rest can be finished."""

    count = 0

    def __call__(self, error: JaxcnnError) -> None:
        self.count += 1
        _complain(error)

    def report(self, missing: str) -> None:
        if self.count:
            raise JaxcnnError(f"{self.count} of the files, named above, got no {missing}.")


def _complain(error: object) -> None:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)


def _sizes(flag: str, text: str, example: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[^\w.-]*\d+(([^\w.-]|x)+\d+)*[^\w.-]*", text.lower()):
        raise JaxcnnError(f"{flag} {text} must list whole numbers, as in {flag} {example}.")
    return tuple(map(int, re.findall(r"\d+", text)))


def _numbered_runs(name: str) -> dict[int, Path]:
    numbers = {path.name.removeprefix(f"{name}-"): path for path in RUNS.glob("*-*")}
    return {int(number): path for number, path in numbers.items() if number.isdecimal()}


def _new_run(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(max(_numbered_runs(name), default=0) + 1):
        with contextlib.suppress(FileExistsError):  # another command took it just now
            (RUNS / f"{name}-{number}").mkdir()
            break
    return RUNS / f"{name}-{number}"


def _last_run(config: Path | None, name: str) -> Path:
    if config and any(config.with_name(marker).exists() for marker in ("run.json", "sweep.json")):
        return config.parent
    if not (runs := _numbered_runs(name)):
        raise JaxcnnError(f"there is no {RUNS / name}-N to resume. Name the run's folder with --out.")
    return runs[max(runs)]
