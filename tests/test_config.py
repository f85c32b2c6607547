"""Reading configs, as people type them."""

import dataclasses
import re
import tomllib
from pathlib import Path

import jax
import pytest

from jaxcnn import JaxcnnError, data
from jaxcnn.config import Config, read, schema
from jaxcnn.config.running import build_model

ROOT = Path(__file__).parents[1]


def from_text(folder, text, *overrides):
    (folder / "my.toml").write_bytes(text.encode())
    return read(folder / "my.toml", overrides)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_configs_build_and_survive_being_written(path, tmp_path):
    config = read(path, ["data.path=mnist"])
    assert from_text(tmp_path, config.to_toml()) == config
    if not config.model.pretrained:
        model = build_model(config.model, 7)
        params, _ = jax.eval_shape(lambda key: model.init(key, (2, 32, 32, 3)), jax.random.key(0))
        assert params["head"]["bias"].shape == (7,)


def test_the_demo_config_is_the_default():
    assert read(ROOT / "configs/demo.toml") == read()


def test_the_finetune_config_asks_for_data():
    with pytest.raises(JaxcnnError, match=r"--set data\.path=FOLDER"):
        read(ROOT / "configs/finetune.toml")


def test_every_key_is_documented_and_every_augmentation_is_a_key():
    documented = re.findall(r"^\| `(\w+\.\w+)`", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert documented == list(Config().flat())
    assert schema.Augment().model_dump() == dataclasses.asdict(data.Augmentation())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.epochs = 3", 3),
        ("optimizer.learning_rate=.5", 0.5),
        ("optimizer.name=AdamW", "adamw"),
        ("optimizer.clip=None", None),
        ("train.keep_best=True", True),
        ("train.freeze=stem", ["stem"]),
        ("train.freeze=stem, stage[12]", ["stem", "stage[12]"]),
        ("train.freeze=[stem,stage1]", ["stem", "stage1"]),
        ('train.freeze=["stem"]', ["stem"]),
        ("data.size=[96, 128]", (96, 128)),
        ("data.task=Segmentation", "segmentation"),
        ("data.ignore=11", 11),
        ("data.ignore=#e0e0c0", ["#e0e0c0"]),
        ("data.ignore=[void, 255]", ["void", "255"]),
        ("data.ignore=[]", []),
        ("data.channels=none", "none"),
        ("data.label_column=2024", "2024"),
        ("data.label_column=[x, y]", ["x", "y"]),
        ("train.metrics=f1,auc", ["f1", "auc"]),
        ("train.class_weights=Balanced", "balanced"),
        ("train.class_weights=[1, 2.5]", [1, 2.5]),
        ("data.path=2024", "2024"),
        ("data.path=a=b #1", "a=b #1"),
        ('data.path="my photos"', "my photos"),
        (r"data.path=C:\new\table", r"C:\new\table"),
    ],
)
def test_values_as_a_shell_passes_them(override, expected, tmp_path):
    config = from_text(tmp_path, "[optimizer]\nclip = 1", override)
    assert config.flat()[override.partition("=")[0].strip()] == expected


def test_naming_a_model_replaces_the_files_model(tmp_path):
    text = '[model]\nname = "resnet20"\noptions = { depths = [1, 1, 1] }'
    config = from_text(tmp_path, text, "model.name=convnet", "model.options.dropout=0.1")
    assert config.model == schema.Model(name="convnet", options={"dropout": 0.1})
    assert from_text(tmp_path, text, "model.pretrained=a/b").model == schema.Model(pretrained="a/b")


def test_paths_are_relative_to_where_they_were_typed(tmp_path, monkeypatch):
    for folder in "configs/photos", "photos", "other", "mnist":
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def found(name, *overrides):
        return from_text(Path("configs"), f"[data]\npath = '{name}'", *overrides).data.path

    assert found("photos") == str(tmp_path / "configs/photos")
    assert found("other") == found("~/other") == str(tmp_path / "other")
    assert found("other", "data.path=photos") == str(tmp_path / "photos")
    assert found("mnist") == "mnist"


def test_a_file_saved_on_windows(tmp_path):
    assert from_text(tmp_path, "\ufeff# caf\u00e9\r\n[train]\r\nepochs = 3\r\n").train.epochs == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nepoch = 3", "'train.epoch'. Did you mean 'train.epochs'"),
        ("epochs = 3", "Did you mean 'train.epochs'"),
        ("[Training]\nseed = 3", "Did you mean 'train.seed'"),
        ("[train]\nlr = 0.1", "Did you mean 'optimizer.learning_rate'"),
        ("[model]\ndropout = 0.1", "model.options.dropout"),
        ("[train]\nepochs = 0", "train.epochs = 0 should be greater"),
        ("[train]\nlabel_smoothing = 2", "train.label_smoothing: .* from 0 to 1"),
        ("[train]\ndtype = 'half'", "train.dtype: .*float32, bfloat16"),
        ("[augment]\nrotate = 200", "augment.rotate: .* from 0 to 180"),
        ("[train]\nepochs = 2.5", "train.epochs = 2.5"),
        ("[augment]\nflip = true", "augment.flip = True should be a number"),
        ("[optimizer]\nlearning_rate = nan", "should be a number"),
        ("[optimizer]\nlearning_rate = inf", "finite"),
        ("[optimizer]\nname = 'adam'", "'sgd', 'adamw' or 'muon'"),
        ("model = 'lenet5'", r"Write \[model\]"),
        ("[model]\nname = 'lenet5'\npretrained = 'a/b'", "just one"),
        ("[train]\nepochs: 3", "line 2"),
        ("", "sets nothing"),
        pytest.param("#" * 2**21, "over 1 MB", id="huge"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message, tmp_path):
    with pytest.raises(JaxcnnError, match=message):
        from_text(tmp_path, text)


def test_the_config_of_a_stored_run_of_format_1_reads():
    assert read(Path(__file__).with_name("config_v1.toml")) == read()


def test_the_written_config_holds_every_default():
    assert tomllib.loads(read().to_toml())["optimizer"]["momentum"] == 0.9
