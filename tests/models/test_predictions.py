import csv
import dataclasses
import io
import json

import numpy as np
import pytest
from PIL import Image

from jaxcnn import JaxcnnError, models, nn
from jaxcnn.data import Task
from jaxcnn.models import Prediction, top_classes, write_predictions

AWKWARD = Prediction("=1+1.png", ((0, '@a, "b"', 0.75), (1, "\x1b[2J\r猫", 0.25)))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "deep").mkdir()
    paths = [tmp_path / name for name in ("a.png", "b.JPEG", "deep/c.png")]
    for seed, path in enumerate(paths):
        Image.fromarray(np.random.RandomState(seed).randint(0, 256, (9 + seed, 12, 3), np.uint8)).save(path)
    (tmp_path / "notes.txt").write_text("not an image")
    return paths


def written(predictions, format):
    stream = io.StringIO()
    write_predictions(predictions, stream, format)
    return stream.getvalue()


def test_top_classes_over_folders_and_files(classifier, photos, tmp_path):
    trained = dataclasses.replace(classifier, classes=("crane", "crane", "c"))
    files = [*photos, photos[0]]
    predictions = list(top_classes(trained, [tmp_path, str(photos[0])], top=9, batch_size=3))
    assert [prediction.file for prediction in predictions] == list(map(str, files))
    for prediction, expected in zip(predictions, classifier.predict(files), strict=True):
        labels, names, probabilities = zip(*prediction.top, strict=True)
        assert list(labels) == np.argsort(-expected).tolist()
        assert names == tuple(trained.classes[label] for label in labels)
        np.testing.assert_allclose(probabilities, np.sort(expected)[::-1], atol=1e-5)
    assert len(next(top_classes(trained, photos[0], top=2, batch_size=3)).top) == 2


def test_predict_takes_a_folder(classifier, photos, tmp_path):
    np.testing.assert_array_equal(classifier.predict(tmp_path), classifier.predict(photos))


def test_json_is_closed_whatever_stops_it(classifier, photos):
    photos[2].write_bytes(b"broken")
    with pytest.raises(JaxcnnError):
        write_predictions(top_classes(classifier, photos, batch_size=1), stream := io.StringIO(), "json")
    assert len(json.loads(stream.getvalue())) == 2


def test_files_are_read_a_batch_at_a_time(classifier, photos):
    photos[2].write_bytes(b"broken")
    predictions = top_classes(classifier, photos, batch_size=1)
    assert [next(predictions).file, next(predictions).file] == [str(photos[0]), str(photos[1])]
    with pytest.raises(JaxcnnError, match=r"c\.png"):
        next(predictions)


def test_missing_inputs_are_named_before_any_work(classifier, photos, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in (("typo.png", r"typo\.png does not exist"), ("empty", "empty holds no images")):
        with pytest.raises(JaxcnnError, match=message):
            next(top_classes(classifier, [photos[0], tmp_path / name], batch_size=1))


def test_regression_gives_outputs(classifier, photos):
    trained = dataclasses.replace(classifier, classes=None)
    predictions = list(top_classes(trained, photos))
    expected = trained.logits(photos)
    np.testing.assert_array_equal(
        [row["outputs"] for row in json.loads(written(predictions, "json"))], expected
    )
    header, *rows = csv.reader(io.StringIO(written(predictions, "csv")))
    assert header == ["file", "output0", "output1", "output2"]
    np.testing.assert_array_equal(np.array(rows)[:, 1:].astype(float), expected)
    assert f"{expected[0, 0]:.6g}" in written(predictions, "text")


def test_a_model_for_every_pixel_is_refused(classifier, trained_from, photos):
    trained = trained_from(models.create("unet", 3, widths=(2,)), preprocessing=classifier.preprocessing)
    with pytest.raises(JaxcnnError, match=r"--out, or call trained\.masks"):
        next(top_classes(trained, photos))
    with pytest.raises(JaxcnnError, match=r"trained\.predict"):
        next(top_classes(dataclasses.replace(trained, classes=None), photos))


def test_values_are_named_and_in_the_users_units(classifier, photos):
    task = Task("regression", ["=x", "y", "z"], mean=[1000, 0, -5], std=[100, 1, 2])
    predictions = list(top_classes(dataclasses.replace(classifier, task=task), photos))
    expected = classifier.logits(photos) * [100, 1, 2] + [1000, 0, -5]
    header, *rows = csv.reader(io.StringIO(written(predictions, "csv")))
    assert header == ["file", "'=x", "y", "z"]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, rtol=1e-5)
    assert json.loads(written(predictions, "json"))[0]["targets"] == ["=x", "y", "z"]
    assert f"  y {predictions[0].outputs[1]:.6g}  z " in written(predictions, "text")


def test_every_likely_label_is_listed(trained_from, classifier, photos):
    logits = np.array([[-1, 1, 2, 3, 4, 5, 6]], np.float32)
    model, task = nn.Lambda(lambda x: logits.repeat(len(x), 0)), Task("multilabel", list("abcdefg"))
    trained = trained_from(model, classes=task, preprocessing=classifier.preprocessing)
    _, names, probabilities = zip(*next(top_classes(trained, photos)).top, strict=True)
    assert "".join(names) == "gfedcb"
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-logits[0, :0:-1])), rtol=1e-6)


def test_names_stay_text():
    assert written([AWKWARD], "text") == '=1+1.png\n   75.0%  @a, "b"\n   25.0%  \\x1b[2J\\r猫\n'
    assert list(csv.reader(io.StringIO(written([AWKWARD], "CSV")))) == [
        ["file", "rank", "label", "class", "probability"],
        ["'=1+1.png", "1", "0", '\'@a, "b"', "0.75"],
        ["'=1+1.png", "2", "1", "\\x1b[2J\\r猫", "0.25"],
    ]
    assert "9.41\u202fAM.png" in written([dataclasses.replace(AWKWARD, file="9.41\u202fAM.png")], "csv")
    first, second = json.loads(written([AWKWARD] * 2, "json"))
    assert first == second
    assert first["top"][1] == {"label": 1, "class": AWKWARD.top[1][1], "probability": 0.25}
    assert json.loads(written([], "json")) == []
    with pytest.raises(JaxcnnError, match="Did you mean 'json'"):
        written([], "jsonl")
