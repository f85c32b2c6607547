"""The commands, from a folder of images to predictions."""

import contextlib
import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import cli, nn
from jaxcnn.config import read
from jaxcnn.config.running import build, load_inputs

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


def test_evaluate_scores_what_the_run_held_out_or_the_data_named(tmp_path):
    last = json.loads(Path("runs/tiny-1/metrics.jsonl").read_text().splitlines()[-1])
    own = json.loads(output_of("evaluate", "runs/tiny-1/model", "--json"))
    assert (own["examples"], own["loss"]) == (4, pytest.approx(last["val_loss"], abs=1e-6))
    assert own["confusion"] == [[2, 0], [0, 2]]
    shutil.copytree("runs/tiny-1/model", tmp_path / "alone")  # a model that has no record of its run
    for model, count in {tmp_path / "alone": "8", "runs/tiny-1": "2"}.items():
        lines = [line.split() for line in output_of("evaluate", model, "photos").splitlines()]
        assert ["0", "[red]", count, "100.0%", "100.0%", "100.0%"] in lines
        assert ["1", "blue", "0", count] in lines


def test_a_new_photo_does_not_redraw_what_was_held_out(tmp_path):
    run, photos = (shutil.copytree(name, tmp_path / Path(name).name) for name in ("runs/tiny-1", "photos"))
    (run / "config.toml").write_text(read("tiny.toml", [f"data.path={photos}"]).to_toml())
    before = output_of("evaluate", run, "--json", "--metric", "auc")
    for index in range(3):
        Image.new("RGB", (4, 4), (90, index, 90)).save(photos / f"blue/+{index}.png")
    assert output_of("evaluate", run, "--json", "--metric", "auc") == before
    assert json.loads(before)["auc"] == 1


def write_table(folder, shift):
    """Photos, and a table in which the column that looks like the labels is not the one to learn."""
    folder.mkdir()
    rows = ["file,label,hue,tags,red,blue"]
    for index in range(16):
        name, colour = list(COLOURS.items())[index % 2]
        Image.new("RGB", (4, 4), tuple(c + index + shift for c in colour)).save(folder / f"{index}.png")
        tags = ["dark;warm", "dark;cold"][index % 2] if index > 1 else ["warm", "cold"][index]
        rows.append(f"{index}.png,{list(COLOURS)[index // 8]},{name},{tags},{colour[0]}00.5,{colour[2]}.5")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def train_on(folder, *changes):
    changes = f"data.path={folder}", *changes
    output = output_of(
        "train", "tiny.toml", "--out", folder.with_name("run"), *(f"--set={c}" for c in changes)
    )
    return folder.with_name("run"), output


def test_other_data_is_read_with_the_runs_settings(tmp_path):
    changes = (
        "data.label_column=hue",
        "data.task=classification",
        "train.class_weights.blue=2",
        "train.epochs=1",
    )
    run, _ = train_on(write_table(tmp_path / "old", 0), *changes)
    new = write_table(tmp_path / "new", 20)
    said = jaxcnn.load(run / "model").predict([new / f"{index}.png" for index in range(16)])
    expected = -np.log(said[np.arange(16), np.arange(16) % 2]).mean()
    assert json.loads(output_of("evaluate", run, new, "--json"))["loss"] == pytest.approx(expected, rel=1e-3)
    output_of("evaluate", run, "photos")  # which has no table


@pytest.mark.thorough
def test_values_from_a_table_to_predictions(tmp_path):
    photos = write_table(tmp_path / "photos", 0)
    run, output = train_on(photos, "data.label_column=[red,blue]", "train.epochs=1", "train.monitor=val_mae")
    assert "regression, 2 targets ('red', 'blue')" in output
    new = write_table(tmp_path / "new", 20)
    rows = list(csv.DictReader(io.StringIO(output_of("predict", run, new, "--format", "csv"))))
    misses = [float(row["red"]) - [20000.5, 3000.5][int(Path(row["file"]).stem) % 2] for row in rows]
    red, blue = (line.split() for line in output_of("evaluate", run, new).splitlines()[-2:])
    assert (red[0], float(red[1]), blue[0]) == ("red", pytest.approx(np.abs(misses).mean(), rel=1e-3), "blue")


@pytest.mark.thorough
def test_tags_from_a_table_to_predictions(tmp_path):
    photos = write_table(tmp_path / "photos", 0)
    run, _ = train_on(photos, "data.label_column=tags", "data.task=multilabel", "train.metrics=auc")
    (row,) = json.loads(output_of("predict", run, photos / "14.png", "--format", "json"))
    assert {each["class"] for each in row["top"] if each["probability"] > 0.5} == {"dark", "warm"}
    assert "average_precision" in output_of("evaluate", run)


@pytest.mark.thorough
def test_the_segmentation_config_from_masks_to_masks(tmp_path):
    random = np.random.RandomState(0)
    for part in ("images", "masks"):
        (tmp_path / "roads" / part).mkdir(parents=True)
    for index in range(10):
        mask = random.choice(np.uint8([0, 1, 11]), (6, 10))
        Image.fromarray(mask).save(tmp_path / f"roads/masks/{index}.png")
        Image.fromarray(mask * 20).convert("RGB").save(tmp_path / f"roads/images/{index}.png")
    model, steps = (
        nn.Sequential(nn.Conv(2, 1), nn.MaxPool(2), nn.Flatten()),
        jaxcnn.data.Preprocessing((4, 4, 3)),
    )
    jaxcnn.models.Trained(model, *model.init(jax.random.key(0), (1, 4, 4, 3)), None, steps).save(
        tmp_path / "start"
    )
    changes = [f"data.path={tmp_path}/roads", f"model.pretrained={tmp_path}/start", "data.size=4"]
    changes += ["train.epochs=1", "train.freeze=backbone", "optimizer.name=sgd", "data.ignore=11"]
    run = tmp_path / "run"
    output = output_of("train", CONFIGS / "segmentation.toml", "--out", run, *(f"--set={c}" for c in changes))
    assert "segmentation, 2 classes ('0', '1'), 11 is void" in output
    start, trained = jaxcnn.load(tmp_path / "start"), jaxcnn.load(run / "model")
    jax.tree.map(np.testing.assert_array_equal, trained.params["backbone"], start.params)
    assert trained.params["decoder"]["mix0"]["norm"]["bias"].any()
    last = json.loads((run / "metrics.jsonl").read_text())
    assert json.loads(output_of("evaluate", run, "--json"))["iou"] == pytest.approx(last["val_iou"])
    image = tmp_path / "roads/images/3.png"
    (row,) = json.loads(
        output_of("predict", run, image, "--out", tmp_path, "--tile", "4", "--format", "json")
    )
    np.testing.assert_array_equal(Image.open(row["mask"]), trained.masks(image, tile=4)[0], strict=True)
    named = read(overrides=[changes[0], "data.ignore=11", "model.name=convnet"])
    assert list(build(named, *load_inputs(named))[0].children) == ["backbone", "decoder", "head"]


def test_every_command_opens_an_unfinished_run(tmp_path):
    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxcnn.config.train(read("tiny.toml"), tmp_path / "run", callback=interrupt)
    (first,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    scores = json.loads(output_of("evaluate", tmp_path / "run", "--json"))
    assert scores["loss"] == pytest.approx(first["val_loss"], abs=1e-6)
    assert "blue" in output_of("predict", tmp_path / "run", "photos/blue/0.png")
    output_of("export", tmp_path / "run", tmp_path / "model.jax")
    _, start = load_inputs(read("tiny.toml", [f"model.pretrained={tmp_path / 'run'}"]))
    jax.tree.map(np.testing.assert_array_equal, start.params, jaxcnn.load(tmp_path / "run/model").params)
    shutil.rmtree(tmp_path / "run/model")  # as in format 1
    assert "--resume" in command("predict", tmp_path / "run", "photos")[1]


def test_json_grows_with_the_examples_and_not_with_the_classes_squared(tmp_path):
    names = [*COLOURS, *map(str, range(20_998))]
    params = {"head": {"kernel": np.eye(3, len(names), dtype="float32")[[0, 2, 1]]}}
    model = nn.Sequential(nn.GlobalAvgPool(), head=nn.Dense(len(names), use_bias=False))
    jaxcnn.models.Trained(model, params, {}, names, jaxcnn.data.Preprocessing((4, 4, 3))).save(tmp_path)
    scores = json.loads(output_of("evaluate", tmp_path, "photos", "--json"))
    assert (scores["confusion"], scores["confused"]) == (None, [[0, 0, 8], [1, 1, 8]])
    assert "16 examples" in output_of("evaluate", tmp_path, "photos")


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


def test_embed_writes_a_row_and_a_name_for_each_file_that_can_be_read(tmp_path):
    (tmp_path / "broken.png").write_text("no picture")
    out, files = tmp_path / "features.npy", sorted(map(str, Path("photos/blue").iterdir()))
    status, output = command("embed", "runs/tiny-1", tmp_path, "photos/blue", "--out", out, "--batch-size", 3)
    assert status == 1
    assert "broken.png" in output
    assert json.loads((tmp_path / "features.files.json").read_text()) == files
    expected = jaxcnn.load("runs/tiny-1/model").embed(files, 3)
    np.testing.assert_array_equal(np.load(out, mmap_mode="r"), expected, strict=True)
    assert "was not written" in command("embed", "runs/tiny-1", tmp_path, "--out", out)[1]
    np.testing.assert_array_equal(np.load(out), expected)
    assert "Name the file f.npy" in command("embed", "runs/tiny-1", "photos", "--out", "f.csv")[1]


def test_commands_take_a_dtype():
    exact, rough = (
        json.loads(output_of("evaluate", "runs/tiny-1", "--json", "--dtype", dtype))
        for dtype in ("float32", "bfloat16")
    )
    assert rough["accuracy"] == exact["accuracy"]
    assert rough["loss"] != exact["loss"]
    for name in "predict", "embed":
        assert "unknown dtype 'half'" in command(name, "runs/tiny-1", "photos", "--dtype", "half")[1]


def test_models_lists_names():
    assert output_of("models").split() == jaxcnn.models.names()
    assert output_of("models", "lenet*").split() == ["lenet5"]
    assert "no model's name matches" in command("models", "transformer*")[1]


def test_export(tmp_path):
    output_of("export", "runs/tiny-1", tmp_path / "tiny.jax")
    images = np.full((3, 4, 4, 3), 99, np.uint8)
    logits = jax.export.deserialize(bytearray((tmp_path / "tiny.jax").read_bytes())).call(images)
    np.testing.assert_allclose(logits, jaxcnn.load("runs/tiny-1/model").logits(images), atol=1e-4)
    for arguments in [tmp_path / "tiny.onnx"], [tmp_path / "tiny.bin", "--format", "onnx"]:
        output_of("export", "runs/tiny-1", *arguments)
        (found,) = onnxruntime.InferenceSession(arguments[0]).run(None, {"input": images})
        np.testing.assert_allclose(found, logits, atol=1e-4)
    assert "timm has no architecture" in command("export", "runs/tiny-1", tmp_path, "--format", "timm")[1]


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_a_sweep_writes_a_config_that_makes_its_winner_again(tmp_path):
    (tmp_path / "sweep.toml").write_text(CONFIG + SWEEP)
    table = output_of("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "sweep")
    assert "optimizer.learning_rate" in table
    assert output_of("sweep", "--out", tmp_path / "sweep", "--resume") == table
    output_of("train", tmp_path / "sweep/best.toml", "--out", tmp_path / "again")
    winner, again = (jaxcnn.load(tmp_path / name / "model").params["conv0"] for name in ("sweep", "again"))
    assert winner["kernel"].shape[-1] == 3
    np.testing.assert_allclose(winner["kernel"], again["kernel"], atol=1e-5)


@pytest.mark.thorough
def test_a_sweep_takes_folds_and_any_metric(tmp_path):
    changes = (
        "sweep.folds=2",
        "sweep.grid.train.class_weights=['balanced']",
        "train.monitor=val_f1",
        "train.epochs=1",
    )
    table = output_of("sweep", "tiny.toml", "--out", tmp_path, *(f"--set={change}" for change in changes))
    assert "val_f1" in table
    assert "The best of 2" in table
    assert read(tmp_path / "best.toml").train.monitor is None  # which would keep another epoch's weights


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
        ("sweep tiny.toml --set sweep.seeds=2 --set train.tensorboard=true", "applies to a single run"),
        ("predict runs/tiny-1 photos --out masks", "--out is for masks"),
        ("predict runs/tiny-1 photos --tile 4", "--out"),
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
    monkeypatch.setattr(jaxcnn.models, "open_model", lambda *_: library.zeros((2**24, 2**24), "uint8") + 1)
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
