"""Metrics against scikit-learn, on a model whose outputs are its inputs, in batches over two devices."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

import jaxcnn
from jaxcnn import JaxcnnError, nn
from jaxcnn.data import VOID, ArraySplit, Preprocessing, Task
from jaxcnn.data.task import numbered
from jaxcnn.models import Trained
from jaxcnn.training import reports, tallies

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(45, 4)).round(1).astype("float32")


def score(task, outputs, targets, **options):
    steps = Preprocessing(outputs.shape[1:], dtype="float32", white=None)
    trained = Trained(nn.Lambda(lambda x: x), {}, {}, task, steps)
    return jaxcnn.evaluate(trained, ArraySplit(outputs, targets), batch_size=7, **options)


@pytest.mark.parametrize("classes", [2, 4])
def test_classification(classes):
    def kappa(said, true):
        return sk.cohen_kappa_score(said.argmax(1), true)

    logits, true = LOGITS[:, :classes], np.int32(RANDOM.integers(7, size=45) % classes)
    names = ["balanced_accuracy", "f1", "iou", "auc", "average_precision", kappa]
    logits = logits + np.float32(RANDOM.normal(0, 1e-3, logits.shape))  # rounding would decide ties
    said, chances = logits.argmax(1), special.softmax(logits, 1)
    ranked = chances[:, 1] if classes == 2 else chances
    assert score(
        Task("classification", numbered(classes)), logits, true, metrics=names
    ).metrics == pytest.approx(
        {
            "accuracy": sk.accuracy_score(true, said),
            "top5": 1,
            "balanced_accuracy": sk.balanced_accuracy_score(true, said),
            "f1": sk.f1_score(true, said, average="macro"),
            "iou": sk.jaccard_score(true, said, average="macro"),
            "auc": sk.roc_auc_score(true, ranked, multi_class="ovr"),
            "average_precision": sk.average_precision_score(true, ranked),
            "kappa": sk.cohen_kappa_score(said, true),
        }
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=30))
def test_ties_in_ranked_metrics(pairs):
    scores, true = map(np.array, zip(*pairs, (2, True), (2, False), strict=True))
    assert tallies._area_under_roc(scores, true) == pytest.approx(sk.roc_auc_score(true, scores))
    assert tallies._average_precision(scores, true) == pytest.approx(sk.average_precision_score(true, scores))


def test_several_labels():
    true, chances = np.float32(LOGITS + RANDOM.normal(size=(45, 4)) > 0.5), special.expit(LOGITS)
    result = score(Task("multilabel", numbered(4)), LOGITS, true, metrics=["auc", "accuracy"])
    assert result.loss == pytest.approx(sk.log_loss(true.ravel(), chances.ravel()))
    assert result.metrics == pytest.approx(
        {
            "average_precision": sk.average_precision_score(true, chances),
            "f1": sk.f1_score(true, chances > 0.5, average="macro"),
            "auc": sk.roc_auc_score(true, chances),
            "accuracy": sk.accuracy_score(true, chances > 0.5),
        }
    )
    recalls = sk.recall_score(true, chances > 0.5, average=None)
    assert [row["recall"] for row in result.per_class] == pytest.approx(recalls)


def test_masks_leave_out_void_pixels_and_absent_classes(monkeypatch):
    def first_pixel(said, true):
        assert (said.shape, true.shape) == ((1, 5, 3, 4), (1, 5, 3))  # an image at a time
        return said[0, 0, 0, 0]

    monkeypatch.setattr(tallies, "_UNCOUNTED_LABELS", 50)
    logits = np.float32(RANDOM.normal(size=(16, 5, 3, 4)) - [0, 0, 0, 50])
    masks = np.int32(RANDOM.integers(VOID, 3, size=(16, 5, 3)))
    masks[7:14] = VOID  # a whole batch
    task = Task("segmentation", numbered(4))
    true, chances = masks[masks != VOID], special.softmax(logits, -1)
    said, loss = logits.argmax(-1)[masks != VOID], sk.log_loss(true, chances[masks != VOID], labels=range(4))
    result = score(task, logits, masks, metrics=["dice", first_pixel])
    assert result.scores == pytest.approx(
        {
            "examples": 16,
            "loss": loss,
            "accuracy": sk.accuracy_score(true, said),
            "top5": 1,
            "iou": sk.jaccard_score(true, said, average="macro"),
            "dice": sk.f1_score(true, said, average="macro"),
            "first_pixel": chances[:, 0, 0, 0].mean(),
        }
    )
    np.testing.assert_array_equal(result.confusion, sk.confusion_matrix(true, said, labels=range(4)))
    assert [row["iou"] for row in result.per_class] == [*sk.jaccard_score(true, said, average=None), None]
    own = score(task, logits, masks, loss=lambda outputs, labels: labels + 0 * outputs[..., 0])
    assert own.loss == pytest.approx(true.mean())
    with pytest.raises(JaxcnnError, match="unknown metric for segmentation 'auc'"):
        score(task, logits, masks, metrics="auc")


def test_regression_is_scored_in_the_users_units():
    task = Task("regression", ["east", "up"], mean=[1e5, 0], std=[64, 2])
    outputs = np.float32(RANDOM.integers(-9, 9, size=(45, 2)) / 4)
    said = outputs * task.std + task.mean
    true = np.float32(said + RANDOM.normal(size=(45, 2)) * task.std)
    result = score(task, outputs, true)
    true = true.astype(float)
    expected = (
        sk.mean_absolute_error(true, said),
        sk.root_mean_squared_error(true, said),
        sk.r2_score(true, said),
    )
    assert tuple(result.metrics.values()) == pytest.approx(expected)
    assert result.per_target[1]["r2"] == pytest.approx(sk.r2_score(true[:, 1], said[:, 1]))
    assert score(task, outputs, np.float32(true), loss=lambda a, b: abs(a - b)).loss == pytest.approx(
        expected[0]
    )


def test_a_metric_that_the_data_leaves_undefined_is_none():
    result = score(Task("classification", numbered(4)), LOGITS, np.zeros(45, "int32"), metrics="auc")
    assert result.scores["auc"] is None


def test_memory_grows_with_neither_classes_squared_nor_pixels():
    tally, labels = (
        tallies.Labels(Task("segmentation", numbered(21_000)), ()),
        np.arange(20_000, dtype="int32"),
    )
    tracemalloc.start()
    for _ in range(100):
        tally.add({"labels": labels.copy(), "said": labels // 2 * 2})
    assert (tally.accuracy(), len(tally.confused), len(tally.rows())) == (0.5, 20_000, 21_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14e6  # the labels alone are 16 MB, and the matrix 3.5 GB


def test_curves_have_a_panel_for_each_metric():
    rows = [{"epoch": 1, "train_loss": 1, "val_loss": 2, "val_accuracy": None, "val_iou": 0.5, "val_$x^$": 3}]
    figure = reports.curves([{"epoch": 0, "train_loss": 1, "val_loss": 2}, *rows])
    assert [panel.get_title() for panel in figure.axes] == ["Loss", "Validation IoU", r"Validation \$x^\$"]
    assert figure.axes[1].lines[0].get_ydata()[-1] == 0.5
