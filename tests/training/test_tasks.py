"""Each task through `fit`, `evaluate` and `sweep`."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn import JaxcnnError, data, nn
from jaxcnn.models import Trained
from jaxcnn.training import problems

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 4)).astype("float32")
Y = X[:, :3].argmax(1)
QUIET = {"batch_size": 16, "devices": 1, "verbose": False}
fit = functools.partial(jaxcnn.fit, **QUIET)


def test_values_are_standardised_for_training_and_scored_in_their_units():
    metres = 9000 + 500 * X[:, :2]
    run = fit(nn.Dense(2), (X, metres), optax.sgd(0.5), epochs=12)
    np.testing.assert_allclose(run.trained.predict(X), metres, atol=1)
    assert run.history[0]["val_mae"] > 10 > run.history[-1]["val_mae"]
    again = fit(run.trained, (X[:20], metres[:20] + 100), optax.sgd(0.0))  # its outputs keep their meaning
    assert again.history[0]["val_mae"] == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("last", "targets", "is_standardised"),
    [
        (nn.Identity(), 50 + X, True),
        (nn.Sequential(nn.ReLU(), nn.Flatten()), 50 + X, False),
        (nn.Lambda(jax.nn.sigmoid), abs(np.tanh(X)), False),
        (nn.Lambda(jax.numpy.negative), 1e-6 * X, True),
    ],
)
def test_targets_stay_within_the_reach_of_a_last_activation(last, targets, is_standardised):
    problem = problems.make_problem(nn.Sequential(nn.Dense(4), last), (X, targets))
    assert bool(problem.task.mean) == is_standardised


def test_a_last_sigmoid_is_never_applied_twice():
    model, tags = nn.Sequential(nn.Dense(3), nn.Sigmoid()), X[:, :3] > 0
    with pytest.raises(JaxcnnError, match="Remove the last Sigmoid"):
        fit(model, (X, tags), optax.sgd(1.0))
    trained = fit(model, (X, tags), optax.sgd(9.0), loss=optax.squared_error).trained
    assert ((trained.predict(X) > 0.5) == tags).mean() > 0.7


def test_several_labels_are_learnt_and_evaluated_by_their_own_loss():
    tags = X[:, :3] > 0
    run = fit(nn.Dense(3), (X, tags), optax.sgd(2.0), epochs=9, validation=(X, tags), keep_best=True)
    row, result = run.history[run.epoch - 1], jaxcnn.evaluate(run.trained, (X, tags))
    assert row["val_average_precision"] == max(each["val_average_precision"] for each in run.history) > 0.95
    assert (result.loss, result.scores["f1"]) == pytest.approx((row["val_loss"], row["val_f1"]))


def test_class_weights_move_the_decision_and_leave_validation_alone():
    rare = np.int32(np.arange(40) < 4)
    options = {"validation": (X[:40] * 0, rare), "batch_size": 40, "class_weights": "balanced"}
    run = fit(nn.Dense(2), (X[:40] * 0, rare), optax.sgd(1.0), epochs=2, **options)
    np.testing.assert_allclose(run.trained.predict(X[:1] * 0), [[0.5, 0.5]], atol=1e-6)  # and not 0.9
    assert run.history[1]["val_loss"] == pytest.approx(np.log(2))


def test_masks_with_void_pixels_weights_and_dice():
    images = RANDOM.integers(2, size=(20, 6, 6, 1)).astype("uint8") * 255
    masks = np.where(RANDOM.random((20, 6, 6)) < 0.3, 255, images[..., 0] // 255)
    dataset = data.from_arrays(images, masks, test=(images, masks), ignore=255)
    options = {"class_weights": "balanced", "dice": 1.0, "metrics": ["dice"], "monitor": "val_iou"}
    run = fit(nn.Conv(2, 1), dataset, optax.sgd(2.0), epochs=3, **options)
    assert (run.test.scores["iou"], run.test.scores["dice"], run.history[-1]["val_dice"]) == (1, 1, 1)
    assert run.test.confusion.sum() == (masks != 255).sum()


def test_one_hot_batches_are_classes():
    batches = [(X[i : i + 20], np.eye(3, dtype=int if i else float)[Y[i : i + 20]]) for i in (0, 20, 40)]
    run = fit(nn.Dense(3), batches, optax.sgd(1.0), epochs=4, validation=batches)
    said = run.trained.predict(X)
    np.testing.assert_allclose(said.sum(1), 1, rtol=1e-5)
    assert run.history[-1]["val_accuracy"] == (said.argmax(1) == Y).mean() > 0.85


def test_a_loaders_normalised_floats_feed_a_model_of_bytes():
    images = RANDOM.integers(256, size=(8, 5, 5, 3), dtype="uint8")
    steps = data.Preprocessing((5, 5, 3), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    model = nn.Sequential(nn.GlobalAvgPool(), head=nn.Dense(3))
    start = Trained(model, *jax.jit(model.init)(jax.random.key(0), images / 1), list("abc"), steps)
    floats = [((images / 255 - steps.mean) / steps.std, Y[:8])]
    one, other = (fit(start, batches, optax.sgd(1.0)).trained for batches in (floats, [(images, Y[:8])]))
    np.testing.assert_allclose(one.predict(images), other.predict(images), atol=1e-5)
    assert jaxcnn.evaluate(other, floats).loss == pytest.approx(jaxcnn.evaluate(one, (images, Y[:8])).loss)
    with pytest.raises(JaxcnnError, match="uint8 pixels"):
        fit(start, [(images / 255, Y[:8])], optax.sgd(1.0))  # these have not been normalised


@dataclasses.dataclass(frozen=True)
class TwoByTwo(nn.Layer):
    """Two inputs and two heads, with params that are no dict, and a key for its state."""

    def init(self, key, x):
        return (jax.numpy.zeros((4, 3)), [jax.numpy.zeros((2, 1))]), key

    def apply(self, params, state, x, *, train=False, key=None):
        return {"kind": x["look"] @ params[0], "size": x["sound"] @ params[1][0]}, state


INPUTS = {"look": X, "sound": X[:, 2:]}
TARGETS = {"kind": Y, "size": 50 + 10 * X[:, 3]}


@pytest.mark.thorough
def test_pytrees_of_inputs_and_targets(tmp_path):
    options = {"epochs": 5, "metrics": ["f1"], "monitor": "val_size_rmse", "average": 1e-9}
    run = fit(TwoByTwo(), (INPUTS, TARGETS), optax.sgd(0.3), out=tmp_path, **options)
    said, scores = run.trained.predict(INPUTS), jaxcnn.evaluate(run.trained, (INPUTS, TARGETS)).scores
    assert scores["kind_accuracy"] == (said["kind"].argmax(1) == Y).mean() > 0.8
    assert scores["size_mae"] == pytest.approx(abs(said["size"][:, 0] - TARGETS["size"]).mean(), abs=1e-4)
    assert scores["size_mae"] < 0.5
    assert jaxcnn.evaluate(run.trained, [(INPUTS, TARGETS)] * 2).loss == pytest.approx(scores["loss"])
    swept = jaxcnn.sweep(
        lambda hp: (TwoByTwo(), optax.sgd(hp["lr"])),
        (INPUTS, TARGETS),
        grid={"lr": [0, 0.3]},
        **options | QUIET,
    )
    assert swept.rows[0]["val_kind_f1"] == run.history[-1]["val_kind_f1"]
    assert swept.rows[0]["val_size_rmse"] == pytest.approx(run.history[-1]["val_size_rmse"], abs=1e-4)


def test_a_loader_may_give_pytrees():
    batch = INPUTS, {"kind": Y, "size": X[:, 3]}
    run = fit(TwoByTwo(), [batch, batch], optax.sgd(0.4), epochs=3, validation=batch)
    assert run.history[-1]["val_size_r2"] > 0.99
