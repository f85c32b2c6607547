"""The job that the tests of runs and devices interrupt, move and compare."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcnn
from tests.training import job


@pytest.fixture(scope="session")
def whole_run(tmp_path_factory):
    """The job, uninterrupted, on one device."""
    return job.fit(tmp_path_factory.mktemp("whole") / "run", checkpoint_minutes=5, tensorboard=True)


@pytest.fixture
def assert_like_whole_run(whole_run):
    def numbers(folder):
        trained = jaxcnn.load(folder / "model")
        rows = [
            json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()
        ]
        return trained.params, trained.state, rows, json.loads((folder / "test.json").read_text())

    def check(folder, atol=0):
        pair = numbers(folder), numbers(whole_run.out)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), *pair)

    return check


@pytest.fixture
def start_job():
    """Starts the job as a process, and leaves none behind."""
    started = []
    root = str(Path(jaxcnn.__file__).parents[1])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": root}

    def start(*arguments):
        command = [sys.executable, job.__file__, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
