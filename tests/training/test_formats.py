"""Unfinished runs and sweeps of each format end as they would have, had they never been stopped."""

import tarfile
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn.data import Task, from_arrays
from tests.training import stored


@pytest.fixture
def folder(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"unfinished-v{request.param}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize(("folder", "name"), [(1, "values"), (1, "tags")], indirect=["folder"])
def test_floats_of_format_1_stay_values_in_the_users_units(folder, name):
    stored.fit(name, folder / name, resume=True)
    run, y = stored.fit(name, folder / name, resume=True), stored.RUNS[name][0]  # and again, as format 2
    dataset = from_arrays(stored.X, y, validation=(stored.X, y), task=Task("regression"))
    whole = jaxcnn.fit(stored.MODEL, dataset, optax.sgd(0.1), epochs=2, **stored.OPTIONS)
    np.testing.assert_allclose(run.trained.predict(stored.X), whole.trained.predict(stored.X), rtol=1e-4)


@pytest.mark.parametrize(("folder", "name"), [(1, "schedule-free"), (2, "values")], indirect=["folder"])
def test_a_run_resumes(folder, name):
    resumed, whole = stored.fit(name, folder / name, resume=True), stored.fit(name, None)
    assert resumed.history[1]["val_loss"] == pytest.approx(whole.history[1]["val_loss"], rel=1e-4)


@pytest.fixture(scope="module")
def whole_sweep():
    return stored.sweep(None, halving=None)


@pytest.mark.parametrize("folder", [1, 2], indirect=True)
def test_a_sweep_resumes(folder, whole_sweep):
    result = stored.sweep(folder / "sweep", resume=True)
    assert [(row["rate"], row["epochs_trained"]) for row in result.rows] == [
        (1, 3),
        (0.1, 3),
        (0.01, 1),
        (-0.1, 1),
    ]
    resumed, whole = ([row["val_loss"] for row in each.rows[:2]] for each in (result, whole_sweep))
    assert resumed == pytest.approx(whole, rel=1e-4)
