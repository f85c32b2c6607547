"""Evaluation, against NumPy and SciPy on a model whose logits are its inputs."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import jaxcnn
from jaxcnn import JaxcnnError, data, nn
from jaxcnn.models import Trained

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(23, 7)).astype("float32")
LABELS = RANDOM.integers(6, size=23)  # the last class never occurs
NAMES = np.array(list("gfedcba"))
AS_IS = data.Preprocessing((7,), dtype="float32", white=None)
IDENTITY = Trained(nn.Lambda(lambda x: x), {}, {}, tuple(NAMES), AS_IS)
LOSS = -special.log_softmax(LOGITS, axis=1)[np.arange(23), LABELS].mean()


@pytest.mark.parametrize(
    ("source", "batch_size"),
    [
        ((LOGITS, LABELS), 1),
        ((LOGITS, NAMES[LABELS]), 5),
        (data.from_arrays(np.zeros((14, 7)), [*NAMES] * 2, test=(LOGITS, NAMES[LABELS])), 128),
        ([(LOGITS[i : i + 9], LABELS[i : i + 9]) for i in (0, 9, 18)], 128),
    ],
    ids=["indices", "names", "another order of classes", "batches"],
)
def test_every_example_counts_exactly_once(source, batch_size):
    result = jaxcnn.evaluate(IDENTITY, source, batch_size=batch_size)
    said = LOGITS.argmax(1)
    top5 = (np.argsort(-LOGITS)[:, :5] == LABELS[:, None]).any(1).mean()
    expected = {"examples": 23, "loss": LOSS, "accuracy": (said == LABELS).mean(), "top5": top5}
    assert result.scores == pytest.approx(expected)
    np.testing.assert_array_equal(result.confusion, np.eye(7)[LABELS].T @ np.eye(7)[said])


def test_per_class_figures():
    said, true = [0, 0, 0, 1, 2], np.array([0, 0, 1, 1, 1])
    rows = jaxcnn.evaluate(IDENTITY, (np.eye(7)[said], true)).per_class
    assert rows[0] == {"class": "g", "count": 2, "precision": 2 / 3, "recall": 1, "f1": 0.8}
    assert rows[1] == {"class": "f", "count": 3, "precision": 1, "recall": 1 / 3, "f1": 0.5}
    assert [rows[2]["precision"], rows[2]["recall"], rows[3]["f1"]] == [0, None, None]


def test_a_constant_model_does_not_win_every_tie():
    result = jaxcnn.evaluate(IDENTITY, (np.zeros((7, 7)), np.arange(7)))
    assert (result.accuracy, result.top5) == (1 / 7, 5 / 7)


def test_a_loss_that_takes_its_own_mean_ignores_padding():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    assert jaxcnn.evaluate(IDENTITY, (LOGITS, LABELS), batch_size=16, loss=loss).loss == pytest.approx(LOSS)


def test_a_loss_over_the_batch_sees_whole_batches_and_no_padding():
    weights = np.float32([9, 1, 1, 5, 1, 1, 1])

    def loss(logits, labels):
        each, weight = (
            optax.softmax_cross_entropy_with_integer_labels(logits, labels),
            jnp.asarray(weights)[labels],
        )
        return (each * weight).sum() / weight.sum()

    each, parts = (
        -special.log_softmax(LOGITS, axis=1)[np.arange(23), LABELS],
        np.split(np.arange(23), [9, 18]),
    )
    expected = sum(np.average(each[part], weights=weights[LABELS[part]]) * len(part) for part in parts) / 23
    assert jaxcnn.evaluate(IDENTITY, (LOGITS, LABELS), batch_size=9, loss=loss).loss == pytest.approx(
        expected
    )


def test_regression_has_a_loss_alone():
    result = jaxcnn.evaluate(Trained(IDENTITY.model, {}, {}, None, AS_IS), (LOGITS, LOGITS + 2))
    assert (result.loss, result.accuracy, result.per_class) == (pytest.approx(4), None, [])


@pytest.mark.parametrize("source", [(LOGITS, LABELS * 0 + 9), [(LOGITS, LABELS * 0 + 9)]])
def test_a_label_outside_the_classes_is_named(source):
    with pytest.raises(JaxcnnError, match="label 9"):
        jaxcnn.evaluate(IDENTITY, source)


def test_in_bfloat16_the_model_sees_rounded_inputs():
    rounded = LOGITS.astype(jnp.bfloat16).astype(np.float64)
    loss = -special.log_softmax(rounded, axis=1)[np.arange(23), LABELS].mean()
    assert loss != pytest.approx(LOSS, abs=1e-5)
    assert jaxcnn.evaluate(IDENTITY, (LOGITS, LABELS), dtype="bfloat16").loss == pytest.approx(loss, abs=1e-6)
