"""Each example runs and does what it says, and the notebooks are committed fit to read."""

import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

ROOT = Path(__file__).parent.parent


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_training_loop():
    assert example("training_loop")["main"](epochs=1) > 0.6


@pytest.mark.thorough
def test_custom_layer():
    accuracy, share = example("custom_layer")["main"](epochs=1)
    assert accuracy > 0.6
    assert share != 0.5


@pytest.mark.thorough
@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_another_librarys_model_goes_through_fit(library):
    assert example(f"{library}_model")["main"](epochs=1) > 0.6


@pytest.mark.thorough
def test_per_example_gradients():
    names = example("per_example_gradients")
    batch = names["main"]()
    unclipped, _ = names["clipped_gradient"](*batch, np.inf)
    expected = jax.jit(jax.grad(names["loss_of"]))(*batch)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), unclipped, expected)
    assert 0 < optax.tree.norm(names["clipped_gradient"](*batch, 0.1)[0]) <= 0.1


@pytest.mark.thorough
def test_segmentation():
    assert example("segmentation")["main"](epochs=3).min() > 0.6  # blind to shape, one would be under 0.5


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_has_pictures_and_no_noise(path):
    outputs = [
        out for cell in json.loads(path.read_text("utf-8"))["cells"] for out in cell.get("outputs", [])
    ]
    pictures = [out.get("data", {}).pop("image/png", None) for out in outputs]
    assert any(pictures)
    assert not re.search(r'"stderr"|"ename"|/home/|/tmp/|site-packages', json.dumps(outputs))
