import collections
import dataclasses
import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn
from jaxcnn import JaxcnnError, models, nn
from jaxcnn.data import Task
from jaxcnn.models import storage

FIXTURE = Path(__file__).with_name("saved_v1")
X = np.random.RandomState(0).standard_normal((2, 6, 6, 3)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Conv(nn.Layer):
    """A user's layer that has a built-in's name, and a list and a scalar among its weights."""

    power: int = 1

    def init(self, key, x):
        return {"gains": [jnp.ones(()), jnp.ones(x.shape[-1], jnp.bfloat16)]}, {}

    def apply(self, params, state, x, *, train=False, key=None):
        return params["gains"][0] * x**self.power * params["gains"][1][None], state


@pytest.fixture(scope="module")
def other(trained_from):
    return trained_from(nn.Sequential(nn.Flatten(), head=nn.Dense(2)), classes=("x", "y"))


def assert_same(loaded, trained):
    for field in ("model", "task", "preprocessing"):
        assert getattr(loaded, field) == getattr(trained, field)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True),
        (loaded.params, loaded.state),
        (trained.params, trained.state),
    )


def files(folder):
    return sorted(path.suffix for path in folder.iterdir() if path.name != ".lock")


def test_round_trip_keeps_everything(classifier, tmp_path):
    kernel = np.asfortranarray(classifier.params["head"]["kernel"])
    params = classifier.params | {"head": classifier.params["head"] | {"kernel": kernel}}
    trained = dataclasses.replace(classifier, params=params, classes=("crane", "crane", "猫\n"))
    trained.save(tmp_path / "new" / "folder")
    assert_same(jaxcnn.load(str(tmp_path / "new" / "folder")), trained)


def test_version_1_still_opens():
    trained = jaxcnn.load(FIXTURE)
    image = np.arange(108, dtype=np.uint8).reshape(6, 6, 3) * 2
    assert trained.classes == ("a", "b", "c")
    np.testing.assert_allclose(trained.logits(image), [[-12.30783, 9.13791, -6.99162]], atol=1e-4)


def test_version_1_gains_its_task(trained_from, tmp_path):
    assert jaxcnn.load(FIXTURE).task == Task("classification", ("a", "b", "c"))
    trained_from(nn.Sequential(nn.Conv(3, 1))).save(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_text())
    del manifest["task"]
    for classes, task in (list("abc"), Task("segmentation", list("abc"))), (None, Task("regression")):
        (tmp_path / "model.json").write_text(json.dumps(manifest | {"version": 1, "classes": classes}))
        assert jaxcnn.load(tmp_path).task == task


def test_version_2_opens():
    trained = jaxcnn.load(FIXTURE.with_name("saved_v2"))
    assert trained.task == Task("regression", ["metres", "kg"], mean=[9000, 70], std=[500, 10])
    np.testing.assert_allclose(trained.predict(np.array([3.0])), [[9000 + 500 * 3, 70 + 10 * -5]])


def test_own_layers_load_from_their_classes_or_the_model(trained_from, tmp_path):
    trained = trained_from(nn.Sequential(nn.Conv(3, 1), nn.GlobalAvgPool(), own=Conv(power=2)))
    trained.save(tmp_path)
    with pytest.raises(JaxcnnError, match=r"layer own: 'conv' is your own layer.*layers=\[MyLayer\]"):
        jaxcnn.load(tmp_path)
    assert_same(jaxcnn.load(tmp_path, layers=[Conv]), trained)
    assert_same(jaxcnn.load(tmp_path, model=trained.model), trained)


Pair = collections.namedtuple("Pair", "gain bias")


class Foreign(nn.Layer):
    """Weights as other libraries keep them: no dict at the top, a gap, and a random key."""

    def init(self, key, x):
        return [Pair(jnp.ones(()), None)], (jax.random.key(0, impl="rbg"), 0)

    def apply(self, params, state, x, *, train=False, key=None):
        return params[0].gain * x, state


def test_weights_are_any_pytree(trained_from, tmp_path):
    weights = [Pair(np.float32(3), None)], (jax.random.key(7, impl="rbg"), 5)
    trained_from(Foreign(), weights=weights, classes=None).save(tmp_path)
    loaded = jaxcnn.load(tmp_path, model=Foreign())
    assert (loaded.params, loaded.state) == weights
    np.testing.assert_array_equal(loaded.predict(X), 3 * X)
    clashing = {"a/b": np.ones(1), "a": {"b": np.zeros(1)}}
    with pytest.raises(JaxcnnError, match="two of the model's arrays have the path params/a/b"):
        dataclasses.replace(loaded, params=clashing).save(tmp_path)


def test_a_lambda_loads_with_the_model(trained_from, tmp_path):
    trained = trained_from(nn.Sequential(nn.Lambda(lambda x: x**2), nn.Flatten(), nn.Dense(3)))
    trained.save(tmp_path)
    with pytest.raises(JaxcnnError, match=r"layer lambda0: .*Python code.*model=model"):
        jaxcnn.load(tmp_path)
    assert_same(jaxcnn.load(tmp_path, model=trained.model), trained)


def test_an_initialiser_function_is_not_needed_to_load(trained_from, tmp_path):
    trained = trained_from(nn.Sequential(nn.Conv(3, 3, kernel_init=jax.nn.initializers.ones)))
    trained.save(tmp_path)
    np.testing.assert_array_equal(jaxcnn.load(tmp_path).logits(X), trained.logits(X))


def test_weights_of_another_architecture_are_listed(classifier, tmp_path):
    classifier.save(tmp_path)
    model = nn.Sequential(nn.Conv(5, 3), nn.Flatten(), nn.Dense(3))
    message = (
        r"missing \(2\): params/dense0/bias.*\n.*extra \(6\): .*batch_norm0.*\n.*misshapen \(2\): .*conv0"
    )
    with pytest.raises(JaxcnnError, match=message):
        jaxcnn.load(tmp_path, model=model)
    with pytest.raises(JaxcnnError, match=message):
        dataclasses.replace(classifier, model=model).save(tmp_path)
    assert_same(jaxcnn.load(tmp_path), classifier)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"version": "one"}, "damaged"),
        ({"format": "layers-model"}, "not a jaxcnn model"),
        ({"weights": "../weights.safetensors"}, "not the name of a weights file"),
        ({"weights": f"weights-{'0' * 16}.safetensors"}, "Copy the whole folder"),
        ({"model": {"type": "os.system"}}, "unknown layer type"),
        ({"classes": 3}, "damaged"),
        ({"version": 2}, "damaged"),
        ({"version": 2, "task": {"kind": "detection"}}, "unknown task"),
        ({"preprocessing": {"size": 3}}, "preprocessing settings"),
    ],
)
def test_a_bad_description_is_refused(change, message, tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(JaxcnnError, match=message):
        jaxcnn.load(path.parent)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_named(pattern, tmp_path):
    (path,) = shutil.copytree(FIXTURE, tmp_path / "model").glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(JaxcnnError, match=f"{path.name} is damaged"):
        jaxcnn.load(path.parent)


def test_weights_that_were_overwritten_are_refused(tmp_path):
    (path,) = shutil.copytree(FIXTURE, tmp_path / "model").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(JaxcnnError, match=f"{path.name} is damaged.*hash"):
        jaxcnn.load(path.parent)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused_and_nothing_is_written(url, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (classifier.save, classifier.export, jaxcnn.load, jaxcnn.pretrained, models.open_model):
        with pytest.raises(JaxcnnError, match=r"://bucket/run is a URL.*mount"):
            use(url)
    assert list(tmp_path.iterdir()) == []
    for name in ("C:/runs", "runs/12:30/a", "lr:0.1"):
        assert storage.local_path(name) == Path(name)


def test_saving_over_a_model_replaces_it_and_nothing_else(classifier, other, tmp_path):
    (tmp_path / "weights-mine.safetensors").write_text("mine")
    classifier.save(tmp_path)
    other.save(tmp_path)
    assert_same(jaxcnn.load(tmp_path), other)
    assert files(tmp_path) == [".json", ".safetensors", ".safetensors"]
    assert (tmp_path / "weights-mine.safetensors").read_text() == "mine"


def test_another_programs_files_are_not_overwritten(classifier, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(JaxcnnError, match="will not save over"):
        classifier.save(tmp_path)
    with pytest.raises(JaxcnnError, match="cannot write"):
        classifier.save(tmp_path / "model.json")
    assert (tmp_path / "model.json").read_text() == "{}"


@pytest.mark.parametrize("failing", [".safetensors", ".json"])
def test_a_full_disk_keeps_the_old_model(failing, classifier, other, tmp_path, monkeypatch):
    classifier.save(tmp_path)

    def sync(descriptor):
        if list(tmp_path.glob(f".*{failing}.*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(JaxcnnError, match="No space left"):
        other.save(tmp_path)
    assert_same(jaxcnn.load(tmp_path), classifier)
    assert files(tmp_path) == [".json", ".safetensors"]


KILLER = """
import itertools, os, pathlib, shutil, signal, sys
from jaxcnn.models import storage
root = pathlib.Path(sys.argv[1])
description, arrays = storage.read(root / "new")
del description["weights"]
traced = [function.__code__ for function in (storage.write, storage.replacing.__wrapped__, storage.sync)]
for last in itertools.count():
    folder = shutil.copytree(root / "old", root / f"killed{last}")
    if os.fork() == 0:  # JAX has started no thread yet
        steps = itertools.count()
        def step(frame, event, argument):
            if frame.f_code in traced:
                if event == "line" and next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
                return step
        sys.settrace(step)
        storage.write(folder, description, arrays)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.mark.thorough
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_every_line_leaves_one_whole_model(classifier, other, tmp_path):
    classifier.save(tmp_path / "old")
    other.save(tmp_path / "new")
    subprocess.run([sys.executable, "-c", "import filelock" + KILLER, tmp_path], check=True)
    outcomes = []
    for folder in tmp_path.glob("killed*"):
        loaded = jaxcnn.load(folder)
        outcomes.append(loaded.classes)
        assert_same(loaded, other if loaded.classes == other.classes else classifier)
        other.save(folder)
        assert files(folder) == [".json", ".safetensors"]
    assert min(outcomes.count(classifier.classes), outcomes.count(other.classes)) > 10


def test_writers_and_readers_at_once(classifier, other, tmp_path):
    classifier.save(tmp_path)

    def save_and_load(trained):
        trained.save(tmp_path)
        loaded = jaxcnn.load(tmp_path)
        assert_same(loaded, other if loaded.classes == other.classes else classifier)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save_and_load, [classifier, other] * 8))


def test_a_reader_follows_a_save_that_overtakes_it(classifier, other, tmp_path, monkeypatch):
    classifier.save(tmp_path)

    def overtaken(path):
        monkeypatch.undo()
        other.save(tmp_path)
        return storage.read_weights(path)

    monkeypatch.setattr(storage, "read_weights", overtaken)
    assert_same(models.load(tmp_path), other)
