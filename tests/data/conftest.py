import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def make_images(tmp_path):
    """Writes flat 8×8 images under tmp_path, from their names to their grey levels, and returns tmp_path."""

    def make(levels):
        for name, level in levels.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((8, 8), level, np.uint8)).save(tmp_path / name, "PNG")
        return tmp_path

    return make


@pytest.fixture
def contents():
    """A split of such images as {grey level: class name}."""

    def read(split, classes):
        inputs, targets, _ = next(split.evaluation_batches(len(split)))
        assert len(set(inputs[:, 0, 0, 0])) == len(split)
        return {int(x[0, 0, 0]): classes[y] if classes else y for x, y in zip(inputs, targets, strict=True)}

    return read
