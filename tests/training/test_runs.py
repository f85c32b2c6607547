"""Run folders: nothing is lost, overwritten or resumed wrongly."""

import asyncio
import contextlib
import functools
import json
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

import jaxcnn
from jaxcnn import JaxcnnError, data, nn
from jaxcnn.training import Diverged, checkpoints, loop
from tests.training import job

KILLS = int(os.environ.get("JAXCNN_KILLS", 20))
X, Y = np.eye(4, dtype="float32"), np.arange(4) % 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_run_holds(whole_run):
    folder = whole_run.out
    names = {"run.json", "metrics.jsonl", "curves.png", "checkpoints", "model", "test.json", "tensorboard"}
    assert {path.name for path in folder.glob("[!.]*")} == names
    assert list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())) == whole_run.history
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["3"]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert next((folder / "tensorboard").iterdir()).read_bytes().count(b"val_accuracy") == 3
    assert jaxcnn.evaluate(jaxcnn.load(folder / "model"), job.dataset()).loss == pytest.approx(
        whole_run.test.loss
    )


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
    (tmp_path / "run.json").write_text('{"version": 2}')
    with pytest.raises(JaxcnnError, match="Upgrade"):
        fit()


def stored_fit(out, **changes):
    """The run in run-v1.tar.gz, which was stopped after its first epoch. Never make that file again."""
    model = nn.Sequential(nn.BatchNorm(), head=nn.Dense(2, kernel_init="zeros"))
    settings = {"epochs": 2, "average": 0.5, "keep_best": True, "validation": (X, Y), "verbose": False}
    return jaxcnn.fit(model, (X, Y), optax.adam(0.1), out=out, **settings, **changes)


def test_a_run_of_format_1_resumes_and_a_damaged_one_says_so(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-v1.tar.gz")) as archive:
        archive.extractall(tmp_path / "run", filter="data")
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    history = stored_fit(tmp_path / "run", resume=True).history
    assert history[0] == first
    assert history[1]["val_loss"] == pytest.approx(stored_fit(None).history[1]["val_loss"], rel=1e-4)
    (tmp_path / "damaged/checkpoints/1/arrays/manifest.ocdbt").write_bytes(b"")
    with pytest.raises(JaxcnnError, match="damaged"):
        stored_fit(tmp_path / "damaged", resume=True)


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
