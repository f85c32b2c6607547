"""The commands, from a folder of images to predictions."""

import contextlib
import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import cli
from jaxcnn.config import read

CONFIGS = Path(__file__).parents[1] / "configs"
COLOURS = {"[red]": (200, 30, 30), "blue": (30, 30, 200)}  # the first would be markup to rich
CONFIG = """
data = { path = "photos", validation = 0.25 }
model.layers = [{ type = "conv", features = 4, window = 1 }, { type = "flatten" }, { type = "dense" }]
optimizer.learning_rate = 0.05
train = { epochs = 3, batch_size = 6 }
"""


def command(*arguments):
    """The exit status and the output."""
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as end,
    ):
        cli.main(list(map(str, arguments)))
    return end.value.code, output.getvalue()


def output_of(*arguments):
    status, output = command(*arguments)
    assert status == 0, output
    return output


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, colour in COLOURS.items():
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(8):
            Image.new("RGB", (4, 4), tuple(c + index for c in colour)).save(
                folder / f"photos/{name}/{index}.png"
            )
    (folder / "tiny.toml").write_text(CONFIG)
    with contextlib.chdir(folder):
        assert "runs/tiny-1/model" in output_of("train", "tiny.toml")
    return folder


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project)


def test_a_run_keeps_its_resolved_config_and_resumes_from_it():
    assert read("runs/tiny-1/config.toml") == read("tiny.toml")
    metrics = Path("runs/tiny-1/metrics.jsonl").read_text()
    assert "epoch 1" not in output_of("train", "--out", "runs/tiny-1", "--resume", "--set", "train.devices=1")
    assert Path("runs/tiny-1/metrics.jsonl").read_text() == metrics
    output_of("train", "tiny.toml", "--resume")


def test_evaluate_scores_what_the_run_held_out_or_the_data_named():
    last = json.loads(Path("runs/tiny-1/metrics.jsonl").read_text().splitlines()[-1])
    own = json.loads(output_of("evaluate", "runs/tiny-1/model", "--json"))
    assert (own["examples"], own["loss"]) == (4, pytest.approx(last["val_loss"], abs=1e-6))
    assert own["confusion"] == [[2, 0], [0, 2]]
    lines = [line.split() for line in output_of("evaluate", "runs/tiny-1", "photos").splitlines()]
    assert ["0", "[red]", "8", "100.0%", "100.0%", "100.0%"] in lines
    assert ["1", "blue", "0", "8"] in lines


def test_predict():
    output = output_of("predict", "runs/tiny-1", "photos/blue", "--top", 1, "--format", "csv")
    assert [row["class"] for row in csv.DictReader(io.StringIO(output))] == ["blue"] * 8


def test_predict_finishes_the_rest_after_a_bad_photo(tmp_path, capsys):
    (tmp_path / "bad.png").write_bytes(b"broken")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["predict", "runs/tiny-1", "photos/[red]", str(tmp_path), "photos/blue", "--format", "json"])
    out, err = capsys.readouterr()
    said = [(Path(row["file"]).parent.name, row["top"][0]["class"]) for row in json.loads(out)]
    assert said == [("[red]", "[red]")] * 8 + [("blue", "blue")] * 8
    assert "bad.png" in err


def test_export(tmp_path):
    output_of("export", "runs/tiny-1", tmp_path / "tiny.jax")
    images = np.full((3, 4, 4, 3), 99, np.uint8)
    logits = jax.export.deserialize(bytearray((tmp_path / "tiny.jax").read_bytes())).call(images)
    np.testing.assert_allclose(logits, jaxcnn.load("runs/tiny-1/model").logits(images), atol=1e-4)


def test_the_finetune_config_takes_a_folder_and_a_saved_model(tmp_path):
    for name, old in {"a": "blue", "b": "blue", "c": "[red]"}.items():
        (tmp_path / name).symlink_to(Path("photos", old).absolute())
    changes = [
        f"data.path={tmp_path}",
        "model.pretrained=runs/tiny-1",
        "train.freeze=backbone",
        "train.epochs=1",
    ]
    output_of("train", CONFIGS / "finetune.toml", *(f"--set={change}" for change in changes))
    old, new = jaxcnn.load("runs/tiny-1/model"), jaxcnn.load("runs/finetune-1/model")
    assert (new.classes, new.preprocessing) == (("a", "b", "c"), old.preprocessing)
    np.testing.assert_array_equal(new.params["conv0"]["kernel"], old.params["conv0"]["kernel"])


SWEEP = """
[sweep]
samples = 2
seeds = 2
grid = { model.layers.0.features = [3], "optimizer.name" = ["SGD"] }
random = { optimizer.learning_rate = { log_uniform = [0.01, 0.1] }, train.label_smoothing = [0, 0.1] }
"""


def test_a_sweep_writes_a_config_that_makes_its_winner_again(tmp_path):
    (tmp_path / "sweep.toml").write_text(CONFIG + SWEEP)
    table = output_of("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "sweep")
    assert "optimizer.learning_rate" in table
    assert output_of("sweep", "--out", tmp_path / "sweep", "--resume") == table
    output_of("train", tmp_path / "sweep/best.toml", "--out", tmp_path / "again")
    winner, again = (jaxcnn.load(tmp_path / name / "model").params["conv0"] for name in ("sweep", "again"))
    assert winner["kernel"].shape[-1] == 3
    np.testing.assert_allclose(winner["kernel"], again["kernel"], atol=1e-5)


@pytest.mark.parametrize("model", ["tiny.toml", "runs/tiny-1", "lenet5 --shape 28x28x1"])
def test_summary(model):
    assert ("61,706" if "lenet" in model else "146") in output_of("summary", *model.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tiny.toml --out runs/tiny-1", "already holds a run"),
        ("train tiny.toml --resume --set optimizer.warmup=0.2", "optimizer.warmup was 0.1 and is now 0.2"),
        ("train tiny.toml --out photos", "holds other files"),
        ("train tiny.toml --set data.path=nowhere", "runs/tiny-2"),
        ("train --set model.name=resnet81 --set data.path=nowhere", "Did you mean 'resnet18'"),
        ("train --set epochs=3", "Did you mean 'train.epochs'"),
        ("train --set train.epochs", "has no value"),
        ("train --resume", "--out"),
        ("train tiny.toml --out gs://bucket/run", "gs://bucket/run is a URL"),
        ("train tiny.toml --set data.path=gs://bucket/photos", "is a URL"),
        ("export runs/tiny-1 s3://bucket/tiny.jax", "is a URL"),
        ("train missing.toml", "missing.toml"),
        ("train photos", "Name a TOML file"),
        ("train tiny.toml --set sweep.seeds=2", "jaxcnn sweep"),
        ("sweep tiny.toml", "[sweep] table"),
        ("sweep tiny.toml --set sweep.grid.lr=[1,2]", "Did you mean 'optimizer.learning_rate'"),
        ("sweep tiny.toml --set sweep.grid.optimizer.momentum=[0.5,2]", "optimizer.momentum = 2"),
        ("sweep tiny.toml --set sweep.grid.optimizer.momentum=0.5", "should list the values"),
        ("sweep tiny.toml --set sweep.grid.train.seed=[1,2]", "sweep.seeds"),
        ("sweep tiny.toml --set sweep.grid.model.layers.9.rate=[0]", "names nothing"),
        ("summary lenet5", "--shape"),
        ("summary lenet5 --shape big", "whole numbers"),
        ("predict runs/tiny-1 missing.png", "missing.png"),
        ("evaluate runs/tiny-1 fashion_mnist_sample", "not among the 2 classes"),
    ],
)
def test_a_mistake_gives_a_message_and_leaves_nothing(arguments, message):
    before = set(Path().rglob("*"))
    status, output = command(*arguments.split())
    assert (status, message in output) == (1, True), output
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("library", [np, jax.numpy])
def test_running_out_of_memory_gives_a_message(library, monkeypatch):
    monkeypatch.setattr(jaxcnn.models, "open_model", lambda *_: library.zeros((2**30, 2**30), "uint8") + 1)
    status, output = command("predict", "runs/tiny-1", "photos")
    assert (status, "out of memory" in output, "--batch-size" in output) == (1, True, True)


def test_the_module_runs_as_a_command():
    result = subprocess.run(
        [sys.executable, "-m", "jaxcnn", "--help"], capture_output=True, text=True, check=True
    )
    assert "evaluate" in result.stdout


@pytest.mark.slow
def test_the_default_run_reaches_85_percent(tmp_path):
    output_of("train", "--out", tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["val_accuracy"] >= 0.85
