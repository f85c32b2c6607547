"""Run folders: nothing is lost, overwritten or resumed wrongly."""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import filelock
import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import JaxcnnError, data, nn, training
from jaxcnn.training import Diverged, checkpoints, identity, loop, signals
from tests.training import job

KILLS = int(os.environ.get("JAXCNN_KILLS", 20))
X, Y = np.eye(4, dtype="float32"), np.arange(4) % 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_run_holds(whole_run):
    folder = whole_run.out
    names = {"run.json", "metrics.jsonl", "curves.png", "checkpoints", "model", "test.json", "tensorboard"}
    names |= {"examples.safetensors"}
    assert {path.name for path in folder.glob("[!.]*")} == names
    assert list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())) == whole_run.history
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["3"]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert next((folder / "tensorboard").iterdir()).read_bytes().count(b"val_accuracy") == 3
    assert jaxcnn.evaluate(jaxcnn.load(folder / "model"), job.dataset()).loss == pytest.approx(
        whole_run.test.loss
    )


@pytest.mark.slow
def test_a_run_survives_kills_a_failed_write_and_sigterm(tmp_path, start_job, assert_like_whole_run):
    def attempt(*arguments):
        process = start_job(tmp_path, *arguments)
        return process.communicate(timeout=300)[0], process.returncode

    # With the second checkpoint whole, but not yet under its name.
    assert attempt("--signal", "SIGKILL", "os.rename", "checkpoints/2.")[1] == -signal.SIGKILL
    assert checkpoints.latest(tmp_path / "checkpoints") == 1
    output, status = attempt("--file-limit", (tmp_path / "run.json").stat().st_size)
    assert (status, "cannot write to" in output) == (1, True)
    assert attempt("--signal", "SIGTERM", "os.rename", "checkpoints/2.")[1] == 128 + signal.SIGTERM
    # After the first epoch's checkpoint and row, part way through its curves.
    assert attempt("--signal", "SIGKILL", "os.rename", "curves.png")[1] == -signal.SIGKILL
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 2, "tra')
    job.fit(tmp_path, resume=True, checkpoint_minutes=5)
    assert_like_whole_run(tmp_path)


@pytest.mark.thorough
def test_ctrl_c_within_an_epoch_writes_a_checkpoint(tmp_path, monkeypatch):
    def fit(out, **changes):
        batches = [(X * scale, Y) for scale in range(1, 6)]
        optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1))  # its state holds a key
        return jaxcnn.fit(nn.Dense(2), batches, optimizer, epochs=2, out=out, verbose=False, **changes)

    handler, whole = signal.getsignal(signal.SIGINT), fit(None)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "steps_per_call", lambda seconds: signal.raise_signal(signal.SIGINT) or 1)
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler
    assert json.loads((tmp_path / "checkpoints/1/progress/metadata").read_text())["batches"] == 1

    async def in_a_notebook():  # where an event loop is already running
        return fit(tmp_path, resume=True)

    jax.tree.map(
        np.testing.assert_array_equal, asyncio.run(in_a_notebook()).trained.params, whole.trained.params
    )


def test_a_last_update_that_diverges_spares_the_checkpoint(tmp_path):
    optimizer = optax.sgd(lambda step: jax.numpy.where(step == 1, np.inf, 0.1))
    with pytest.raises(Diverged, match="weights are not finite at step 2, in epoch 2"):
        jaxcnn.fit(nn.Dense(2), [(X, Y)], optimizer, epochs=3, out=tmp_path, verbose=False)
    assert checkpoints.latest(tmp_path / "checkpoints") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": job.dataset(seed=1)}, "the data's train was"),
        ({"optimizer": functools.partial(job.optimizer, rate=0.06)}, "the optimizer has changed"),
        ({"label_smoothing": 0.1}, "the loss has changed"),
        ({"augment": data.Augmentation(flip=0.4)}, "the augmentation has changed"),
        ({"model": job.MODEL.with_children({**job.MODEL.children, "dropout0": nn.Dropout(0.3)})}, "rate of"),
    ],
)
def test_another_run_cannot_take_the_folder(whole_run, changes, message):
    before = contents(whole_run.out)
    with pytest.raises(JaxcnnError, match=message):
        job.fit(whole_run.out, **{"resume": True} | changes)
    assert contents(whole_run.out) == before


def test_a_locked_foreign_or_newer_folder_is_refused(tmp_path):
    fit = functools.partial(jaxcnn.fit, nn.Dense(2), [(X, Y)], optax.sgd(0.1), out=tmp_path, resume=True)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(JaxcnnError, match="another process"):
        fit()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(JaxcnnError, match="holds other files"):
        fit()
    (tmp_path / "run.json").write_text('{"version": 3}')
    with pytest.raises(JaxcnnError, match="Upgrade"):
        fit()


def stored_fit(out, rate=0.1, **changes):
    """The run in run-v1.tar.gz, which was stopped after its first epoch. Never make that file again."""
    model = nn.Sequential(nn.BatchNorm(), head=nn.Dense(2, kernel_init="zeros"))
    settings = {"epochs": 2, "average": 0.5, "keep_best": True, "validation": (X, Y), "verbose": False}
    return jaxcnn.fit(model, (X, Y), optax.adam(rate), out=out, **settings, **changes)


def test_a_run_of_format_1_resumes_and_a_damaged_one_says_so(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-v1.tar.gz")) as archive:
        archive.extractall(tmp_path / "run", filter="data")
    for copy in "changed", "damaged":
        shutil.copytree(tmp_path / "run", tmp_path / copy)
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    history = stored_fit(tmp_path / "run", resume=True).history
    assert stored_fit(tmp_path / "run", resume=True).history == history  # now of format 2
    assert history[0] == first
    whole = stored_fit(tmp_path / "whole")
    assert history[1]["train_loss"] == pytest.approx(whole.history[1]["train_loss"], rel=1e-5)
    resumed, expected = (checkpoints.restore(tmp_path / name / "checkpoints")[0] for name in ("run", "whole"))
    assert resumed.keys() == expected.keys()
    for name, array in expected.items():
        # By symmetry the biases have no gradient, so Adam moves them by each CPU's own rounding errors.
        if not name.endswith("bias"):
            np.testing.assert_allclose(resumed[name], array, rtol=1e-5, atol=1e-7, err_msg=name)
    weights, statistics = (checkpoints.under(f"train.average.{i}.", resumed) for i in range(2))
    x = (X - X.mean()) / X.std()  # as fit standardises its inputs
    standard = (x - statistics["batch_norm0.mean"]) / np.sqrt(statistics["batch_norm0.variance"] + 1e-5)
    features = standard * weights["batch_norm0.scale"] + weights["batch_norm0.bias"]
    logits = features @ weights["head.kernel"] + weights["head.bias"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()
    assert history[1]["val_loss"] == pytest.approx(float(loss), rel=1e-5)

    # Digests are compared under the same JAX and optax alone, so make this copy one that today's had begun.
    ((versions, today),) = json.loads((tmp_path / "whole/run.json").read_text())["digests"].items()
    begun = json.loads((tmp_path / "changed/run.json").read_text())
    (digests,) = begun["digests"].values()
    begun["digests"] = {versions: digests | {"the optimizer": today["the optimizer"]}}
    (tmp_path / "changed/run.json").write_text(json.dumps(begun))
    with pytest.raises(JaxcnnError, match="the optimizer has changed"):
        stored_fit(tmp_path / "changed", resume=True, rate=0.2)
    assert stored_fit(tmp_path / "changed", resume=True).history[1]["val_loss"] == history[1]["val_loss"]

    (tmp_path / "damaged/checkpoints/1/arrays/manifest.ocdbt").write_bytes(b"")
    with pytest.raises(JaxcnnError, match="damaged"):
        stored_fit(tmp_path / "damaged", resume=True)


def small_fit(out, source=((X, Y),), optimizer=None, **options):
    options = {"epochs": 2, "devices": 1, "verbose": False} | options
    return jaxcnn.fit(nn.Dense(2), source, optimizer or optax.sgd(0.1), out=out, **options)


def test_a_diverged_run_keeps_its_best_model_and_the_advice_works(tmp_path):
    rates, seen = np.float32([1, -9, np.inf]), []
    optimizer = optax.sgd(lambda step: jax.numpy.asarray(rates)[step])
    with pytest.raises(Diverged, match=r"epoch 1 is kept in .*model\.pretrained=") as caught:
        small_fit(tmp_path, optimizer=optimizer, epochs=3, validation=(X, Y), callback=seen.append)
    assert seen[1].history[1]["val_accuracy"] < seen[0].history[0]["val_accuracy"]
    for kept in jaxcnn.models.open_model(str(tmp_path)), caught.value.run.trained:
        jax.tree.map(np.testing.assert_array_equal, kept.params, seen[0].trained.params)


def test_a_loader_that_fails_leaves_a_checkpoint_and_a_model(tmp_path, monkeypatch):
    class Failing(list):
        def __iter__(self):
            yield X, Y
            try:  # it hangs, even as it closes, as one does whose workers the same signal has killed
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(300)
            finally:
                time.sleep(300)

    monkeypatch.setattr(signals, "SECONDS_TO_CLOSE", 0.05)
    with pytest.raises(SystemExit, match="143"):
        small_fit(tmp_path / "hangs", Failing())
    with pytest.raises(JaxcnnError, match="label '7'"):
        small_fit(tmp_path / "fails", [(X, Y), (X, Y + 7)])
    for name in "hangs", "fails":
        assert checkpoints.progress(tmp_path / name / "checkpoints")["batches"] == 1
        assert jaxcnn.load(tmp_path / name / "model").params["bias"].any()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_can_be_ended_and_their_end_tears_nothing():
    def like_pytorch(number, frame):
        raise RuntimeError("a worker has died")

    before, saved = signal.signal(signal.SIGCHLD, like_pytorch), []
    try:
        with signals.Signals(catch=True) as caught:
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
            worker.start()
            worker.terminate()
            worker.join()
            time.sleep(0.01)
            with pytest.raises(RuntimeError, match="died"), caught.waiting(lambda: saved.append(True)):
                pass
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert (worker.exitcode, saved) == (-signal.SIGTERM, [True])


def test_a_checkpoint_is_synced_before_the_last_goes_and_a_torn_one_is_passed_over(tmp_path, monkeypatch):
    checkpoints.save(tmp_path, {"a": np.ones(3)}, {"epoch": 1})
    shutil.copytree(tmp_path / "1", tmp_path / "copy")
    synced, sync = {}, os.fsync

    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "1").exists() and (tmp_path / "2").exists()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    checkpoints.save(tmp_path, {"a": np.zeros(3)}, {"epoch": 2})
    assert all(synced.get(path.stat().st_ino) for path in [tmp_path, *(tmp_path / "2").rglob("*")])
    assert not (tmp_path / "1").exists()
    (tmp_path / "copy").rename(tmp_path / "1")
    (tmp_path / "2/progress/metadata").write_bytes(b"")
    assert checkpoints.progress(tmp_path) == {"epoch": 1}


def test_a_damaged_checkpoint_gives_one_message_and_no_noise(tmp_path, monkeypatch):
    noise = []
    monkeypatch.setattr(sys, "unraisablehook", noise.append)  # where "Event loop is closed" goes
    checkpoints.save(tmp_path, {str(i): np.random.default_rng(i).random(20_000) for i in range(40)}, {})
    assert len(checkpoints.restore(tmp_path)[0]) == 40
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=os.path.getsize)
    content = largest.read_bytes()
    largest.write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
    with pytest.raises(JaxcnnError, match="damaged"):
        checkpoints.restore(tmp_path)
    time.sleep(0.1)
    assert not noise


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_one_changed_value_of_a_large_constant_is_another_run(wrap):
    def digest(changed):
        table = np.where(np.arange(5000) == 2500, changed, 1).astype("float32")
        return identity.code_of(wrap(lambda x: x * table), np.zeros(5000, "float32"))

    assert digest(1) == digest(1) != digest(2)


def photos(folder, numbers):
    for number in numbers:
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype="uint8")
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png")


def test_a_run_is_scored_on_what_it_held_out_however_the_data_changes(tmp_path):
    photos(tmp_path / "photos", range(1, 21))
    then = data.load(tmp_path / "photos", validation=0.3)
    jaxcnn.fit(
        nn.Sequential(nn.Flatten(), nn.Dense(2)), then, optax.sgd(0.1), out=tmp_path / "run", verbose=False
    )
    photos(tmp_path / "photos", [0])
    now = data.load(tmp_path / "photos", validation=0.3)
    assert set(now.validation.identities) & set(then.train.identities)  # the hold-out is drawn anew
    held = training.held_out(tmp_path / "run", now)
    assert dict(zip(held.identities, held.targets, strict=True)) == dict(
        zip(then.validation.identities, then.validation.targets, strict=True)
    )
    assert len(training.unseen(tmp_path / "run", now.train.joined(now.validation))) == len(held) + 1
    with pytest.raises(JaxcnnError, match="every one of these"):
        training.unseen(tmp_path / "run", then.train)


def test_a_run_of_format_1_is_scored_only_on_unchanged_data(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-v1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    same = data.from_arrays(X, Y, validation=(X + 1, Y))
    assert training.held_out(tmp_path, same) is same.validation
    with pytest.raises(JaxcnnError, match="the data has changed"):
        training.held_out(tmp_path, data.from_arrays(X[::-1], Y, validation=(X, Y)))


def test_a_damaged_test_photo_does_not_cost_the_model(tmp_path, caplog):
    photos(tmp_path / "train", range(8))
    photos(tmp_path / "test", [8, 9])
    dataset = data.load(tmp_path, memory_limit=0)
    (tmp_path / "test/b/9.png").write_bytes((tmp_path / "test/b/9.png").read_bytes()[:70])
    run = jaxcnn.fit(nn.Sequential(nn.Flatten(), nn.Dense(2)), dataset, optax.sgd(0.1), verbose=False)
    assert (run.epoch, run.test, "9.png" in caplog.text) == (1, None, True)


@pytest.mark.slow
def test_random_kills(tmp_path, start_job, assert_like_whole_run):
    def start(folder):
        """The process, from the moment that it first writes."""
        process = start_job(folder)
        while process.poll() is None and not folder.exists():
            time.sleep(0.005)
        return process, time.monotonic()

    process, began = start(tmp_path / "timed")
    assert process.wait() == 0
    duration, draw = time.monotonic() - began, random.Random(0).random
    for index in range(KILLS):
        folder = tmp_path / str(index)
        process, _ = start(folder)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(duration * (index + draw()) / KILLS)
        process.kill()
        process.wait()
        job.fit(folder, resume=True, checkpoint_minutes=5)
        assert_like_whole_run(folder)


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [16, 48, 96])
def test_a_full_disk(kilobytes, tmp_path, assert_like_whole_run):
    """The disk is a small tmpfs that only the child process sees."""
    (tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={kilobytes}k none disk && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], cwd=tmp_path).returncode:
        pytest.skip("this system allows no private mount")
    script = '"$0" "$1" disk/run; cp -r disk/run run'
    command = [*mount, "sh", "-c", script, sys.executable, job.__file__]
    assert "cannot write" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    job.fit(tmp_path / "run", resume=True, checkpoint_minutes=5)
    assert_like_whole_run(tmp_path / "run")
