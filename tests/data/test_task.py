import json

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from jaxcnn import JaxcnnError
from jaxcnn.data import VOID, Preprocessing, Task, encode_batch, from_arrays, held_out, task_of_batch

RANDOM = np.random.RandomState(0)
X = RANDOM.randint(0, 256, (12, 6, 6, 1), np.uint8)
LABELS, ROWS = np.arange(12) % 5 % 3, RANDOM.randint(0, 2, (12, 3))
MASKS, METRES = RANDOM.randint(-1, 3, (12, 6, 6)), RANDOM.randn(12, 3) * [1, 100, 1e4] + 5000
WEIGHTS = np.array([0.5, 1, 4], np.float32)


def through_json(thing):
    return type(thing).from_dict(json.loads(json.dumps(thing.to_dict())))


@pytest.mark.parametrize(
    ("y", "kind", "targets"),
    [
        (LABELS, "classification", LABELS),
        (np.eye(3, dtype=int)[LABELS], "classification", LABELS),
        (ROWS, "multilabel", ROWS),
        (ROWS.astype(bool), "multilabel", ROWS),
        (ROWS.astype(float), "multilabel", ROWS),
        (MASKS, "segmentation", MASKS),
        (np.where(MASKS < 0, 255, MASKS)[..., None].astype(np.uint8), "segmentation", MASKS),
        (METRES, "regression", METRES),
    ],
)
def test_arrays_and_a_loaders_batches_give_one_task(y, kind, targets):
    data = from_arrays(X, y, validation=0)
    outputs = np.zeros((1, 6, 6, 3) if kind == "segmentation" else (1, 3))
    for task in through_json(data.task), task_of_batch(X, y), task_of_batch(X[:2], y[:2], outputs):
        assert (task.kind, task.outputs) == (kind, 3)
        np.testing.assert_allclose(encode_batch(task, y), targets, rtol=1e-6)
    assert through_json(data.task) == data.task
    np.testing.assert_allclose(data.train.targets, targets, rtol=1e-6)


def test_a_loaders_batches_are_checked():
    task = task_of_batch(X, LABELS, np.zeros((1, 4)))
    assert encode_batch(task, np.full((2, 4), 0.25)).tolist() == [[0.25] * 4] * 2
    with pytest.raises(JaxcnnError, match="label '4'"):
        encode_batch(task, LABELS + 2)
    assert task_of_batch(X, LABELS, np.zeros((1, 1))) == Task("regression")  # one score, for the user's loss


def test_a_stated_task_wins():
    assert from_arrays(X, np.eye(3)[LABELS], task="multilabel").train.targets.shape[1:] == (3,)
    assert from_arrays(X, LABELS, task="regression").classes is None
    assert from_arrays(X, METRES, task="regression", classes="xyz").task.names == ("x", "y", "z")
    with pytest.raises(JaxcnnError, match="Did you mean 'multilabel'"):
        from_arrays(X, ROWS, task="multi-label")


def test_values_are_standardised_by_the_training_split_and_come_back():
    task = from_arrays(X, METRES, validation=(X, METRES + 1e6)).task
    standard = (METRES - METRES.mean(0)) / METRES.std(0)
    np.testing.assert_allclose(task.decode(standard), METRES, atol=0.01)
    np.testing.assert_allclose(task.loss(standard + 2, METRES), 4, atol=0.01)
    np.testing.assert_allclose(task.unscaled().decode(standard), standard)
    with pytest.raises(JaxcnnError, match="Subtract"):
        from_arrays(X, 1.7e9 + METRES[:, 0])


@pytest.mark.parametrize(("kind", "labels"), [("classification", LABELS), ("segmentation", MASKS)])
def test_weighted_cross_entropy_leaves_void_out_and_adds_up_over_batches(kind, labels):
    task, logits, counted = Task(kind, list("abc")), RANDOM.randn(*labels.shape, 3), labels != VOID
    probabilities = special.softmax(logits, -1)
    expected = metrics.log_loss(
        labels[counted], probabilities[counted], sample_weight=WEIGHTS[labels[counted]]
    )

    @jax.jit
    def terms(logits, labels):
        return (
            task.loss(logits, labels, 0, WEIGHTS).mean(),
            task.weight(labels, WEIGHTS).sum(),
            task.decode(logits),
        )

    losses, weights, decoded = zip(terms(logits[:6], labels[:6]), terms(logits[6:], labels[6:]), strict=True)
    assert np.average(losses, weights=weights) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(np.concatenate(decoded), probabilities, atol=1e-6)
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=labels[counted])
    np.testing.assert_allclose(task.class_weights("balanced", [labels[:5], labels[5:]]), balanced, rtol=1e-6)


def test_smoothing_and_dice_ignore_void_pixels():
    task, logits, counted = Task("segmentation", list("abc")), RANDOM.randn(12, 6, 6, 3), MASKS != VOID
    said, true = special.softmax(logits, -1)[counted], np.eye(3)[MASKS[counted]]
    entropy = -((0.9 * true + 0.1 / 3) * np.log(said)).sum(-1).mean()
    dice = 1 - (2 * (said * true).sum(0) / (said + true).sum(0)).mean()
    step = jax.jit(jax.value_and_grad(lambda logits, masks: task.loss(logits, masks, 0.1, dice=2).mean()))
    loss, gradient = step(logits, MASKS)
    assert loss == pytest.approx(entropy + 2 * dice, rel=1e-5)
    np.testing.assert_allclose(np.asarray(gradient)[~counted], 0, atol=1e-10)
    for value in step(logits, np.full_like(MASKS, VOID)):
        np.testing.assert_allclose(value, 0, atol=1e-6)


def test_the_multilabel_loss_and_its_weights():
    task, logits = Task("multilabel", list("abc")), RANDOM.randn(12, 3)
    weights = task.class_weights("balanced", [ROWS.astype(np.float32)])
    np.testing.assert_allclose(weights * ROWS.sum(0), (1 - ROWS).sum(0), rtol=1e-6)
    each = np.where(ROWS, weights, 1).ravel()
    total = metrics.log_loss(ROWS.ravel(), special.expit(logits).ravel(), sample_weight=each, normalize=False)
    assert task.loss(logits, ROWS, 0, weights).sum() == pytest.approx(total, rel=1e-5)
    np.testing.assert_allclose(task.decode(logits), special.expit(logits), atol=1e-6)


@pytest.mark.parametrize("wanted", ["even", [1, 2], [1, -1, 1], [0, 0, 0], {"d": 2}])
def test_bad_class_weights_are_refused(wanted):
    task = Task("classification", list("abc"))
    assert task.class_weights({"b": 2}, []).tolist() == [1, 2, 1]
    with pytest.raises(JaxcnnError, match="class_weights"):
        task.class_weights(wanted, [])


def test_pytrees_of_inputs_and_targets():
    x = {"photo": X, "extras": (METRES, np.arange(12.0))}
    y = {"kind": np.array(list("abc"))[LABELS], "age": np.arange(12)}
    data = from_arrays(x, y, task={"age": "regression"}, validation=0.25)
    task, steps = through_json(data.task), through_json(data.preprocessing)
    assert (task, steps, task.outputs) == (data.task, data.preprocessing, {"kind": 3, "age": 1})
    inputs, targets = next(data.train.batches(9, seed=0, epoch=0))
    rows = targets["age"].astype(int)
    np.testing.assert_equal(inputs, steps.prepare(jax.tree.map(lambda part: part[rows], x)))
    assert targets["kind"].tolist() == LABELS[rows].tolist()
    for part in jax.tree.leaves(jax.jit(steps.normalise)(inputs)):
        np.testing.assert_allclose([np.mean(np.asarray(part)), np.std(np.asarray(part))], [0, 1], atol=1e-3)
    outputs = {"kind": np.zeros((9, 3)), "age": np.zeros((9, 1))}
    weights = task.class_weights("balanced", data.train.target_chunks())
    assert jax.jit(lambda: task.loss(outputs, targets, 0, weights).mean())() == pytest.approx(np.log(3) + 1)
    np.testing.assert_allclose(task.decode(outputs)["age"], rows.mean(), rtol=1e-6)
    np.testing.assert_equal(held_out(data, steps, task).targets, data.validation.targets)
    assert len(held_out((x, y), steps, task)) == 12
    with pytest.raises(JaxcnnError, match="must have the form"):
        steps.prepare(X)
    with pytest.raises(JaxcnnError, match="must have the form"):
        task.loss(outputs["kind"], targets)


def test_a_long_tuple_holds_examples():
    x, y = zip(*zip(X, LABELS, strict=True), strict=True)
    assert type(from_arrays(x, y).preprocessing) is Preprocessing


def test_the_description_says_how_the_data_was_read():
    assert from_arrays(X, np.where(MASKS < 0, 255, MASKS)).describe().splitlines() == [
        "11 training, 1 validation and 0 test examples: 6×6 with 1 channel of uint8",
        "segmentation, 3 classes ('0', '1', '2'), 255 is void",
    ]
