import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from PIL import Image

import jaxcnn
from jaxcnn import JaxcnnError, models, nn
from jaxcnn.data import Heads, Preprocessing, SeveralInputs, Task

IMAGES = np.random.RandomState(0).randint(0, 256, (11, 6, 6, 3), np.uint8)


def by_hand(trained, images):
    mean, std = np.reshape([(0.4, 0.5, 0.6), (0.2, 0.3, 0.4)], (2, 1, 1, 1, 3))
    x = ((images / 255 - mean) / std).astype(np.float32)
    return np.asarray(jax.jit(trained.model.apply)(trained.params, trained.state, x)[0])


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_logits_and_probabilities(classifier, batch_size):
    expected = by_hand(classifier, IMAGES)
    np.testing.assert_allclose(classifier.logits(IMAGES, batch_size), expected, atol=1e-4)
    probabilities = scipy.special.softmax(expected, -1)
    np.testing.assert_allclose(classifier.predict(IMAGES, batch_size), probabilities, atol=1e-5)


def test_bfloat16_is_what_the_model_computes_in_and_float32_comes_back(classifier, trained_from):
    seen = []
    spy = trained_from(nn.Lambda(lambda x: seen.append(x.dtype) or x), weights=({}, {}), classes=None)
    x = IMAGES / np.float32(7)
    for dtype in "bfloat16", jnp.bfloat16, np.dtype("bfloat16"):
        rounded = spy.predict(x, dtype=dtype)
        np.testing.assert_array_equal(rounded, x.astype(jnp.bfloat16).astype(np.float32), strict=True)
    assert seen == [jnp.bfloat16]
    logits, exact = classifier.logits(IMAGES, dtype="bfloat16"), by_hand(classifier, IMAGES)
    assert logits.dtype == np.float32
    assert 1e-4 < np.abs(logits - exact).max() < 0.03 * np.abs(exact).max()
    with pytest.raises(JaxcnnError, match=r"unknown dtype 'float16'.*bfloat16"):
        classifier.batches(IMAGES, dtype=np.float16)


@dataclasses.dataclass(frozen=True)
class Mirrored(nn.Composite):
    encoder: nn.Layer
    head: nn.Layer

    def connect(self, x, run):
        return run("head", run("encoder", x) + run("encoder", x[:, ::-1]))


def test_embeddings_are_what_the_head_takes(classifier, trained_from):
    squashed = nn.Sequential(**classifier.model.children, softmax=nn.Softmax())
    mirrored = trained_from(Mirrored(nn.Flatten(), nn.Dense(3)), preprocessing=classifier.preprocessing)
    for trained in classifier, mirrored:
        head = trained.params["head"]
        logits = trained.embed(IMAGES, 4) @ head["kernel"] + head["bias"][None]
        np.testing.assert_allclose(logits, by_hand(trained, IMAGES), atol=1e-4)
        np.testing.assert_array_equal(trained.without_head().embed(IMAGES, 4), trained.embed(IMAGES, 4))
    features = dataclasses.replace(classifier, model=squashed).embed(IMAGES, 4)
    np.testing.assert_array_equal(features, classifier.embed(IMAGES, 4))
    with pytest.raises(JaxcnnError, match="cannot tell which features"):
        trained_from(nn.Sequential(nn.GlobalAvgPool())).embed(IMAGES)


def test_a_model_of_features_alone_saves_and_loads(classifier, tmp_path):
    sliced = dataclasses.replace(classifier, model=classifier.model[:-1], classes=None)
    for features in classifier.without_head(), sliced:
        features.save(tmp_path)
        loaded = jaxcnn.load(tmp_path)
        assert "head" not in loaded.params
        np.testing.assert_array_equal(loaded.embed(IMAGES, 4), classifier.embed(IMAGES, 4))
    assert loaded.with_head(2).params["head"]["bias"].shape == (2,)


def test_every_form_of_input(classifier):
    expected = classifier.logits(IMAGES)
    for form in (list(IMAGES), iter(IMAGES), jnp.asarray(IMAGES), IMAGES.tolist(), [IMAGES[:9], IMAGES[9:]]):
        np.testing.assert_allclose(classifier.logits(form, 4), expected, atol=1e-4)
    np.testing.assert_allclose(classifier.logits(IMAGES[0], 4), expected[:1], atol=1e-4)
    assert classifier.predict(IMAGES[:0]).shape == classifier.predict([]).shape == (0, 3)


def test_a_saved_model_resizes_files_as_it_did_before(classifier, tmp_path):
    photo = Image.fromarray(np.random.RandomState(0).randint(0, 256, (16, 24, 3), np.uint8))
    photo.save(tmp_path / "photo.png")
    expected = by_hand(classifier, np.asarray(photo.resize((12, 8), Image.BILINEAR))[None, 1:7, 3:9])
    classifier.save(tmp_path)
    loaded = jaxcnn.load(tmp_path)
    for form in (tmp_path / "photo.png", [str(tmp_path / "photo.png")], np.asarray(photo), photo, [photo]):
        np.testing.assert_allclose(loaded.logits(form), expected, atol=1e-4)


def test_it_pickles_after_predicting(classifier):
    expected = classifier.predict(IMAGES)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict(IMAGES), expected)


def test_channels_first_is_named(classifier):
    with pytest.raises(JaxcnnError, match="channels-first"):
        classifier.predict(IMAGES.transpose(0, 3, 1, 2))


def test_one_compilation_serves_every_batch(trained_from):
    traced = []
    spy = nn.Lambda(lambda x: traced.append(x.shape[0]) or x)
    trained = trained_from(spy, weights=({}, {}), classes=None)
    for _ in range(2):
        np.testing.assert_array_equal(trained.predict(IMAGES, 5), IMAGES)
    assert traced == [5]


def test_a_models_own_softmax_is_not_applied_twice(classifier):
    model = nn.Sequential(**classifier.model.children, softmax=nn.Softmax())
    trained = dataclasses.replace(classifier, model=model)
    np.testing.assert_allclose(trained.predict(IMAGES), classifier.predict(IMAGES), atol=1e-6)
    with pytest.raises(JaxcnnError, match="must be a Dense or a Conv"):
        trained.with_head(2)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("classification", nn.Sequential(nn.Sequential(nn.Softmax()), nn.Dropout())),
        ("classification", nn.Lambda(lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True))),
        ("multilabel", nn.Sequential(nn.Lambda(jax.nn.sigmoid), nn.Flatten())),
    ],
)
def test_an_ending_at_any_depth_and_in_any_spelling_applies_once(classifier, kind, ending):
    plain = dataclasses.replace(classifier, task=Task(kind, classifier.classes))
    squashed = dataclasses.replace(plain, model=nn.Sequential(**plain.model.children, end=ending))
    np.testing.assert_allclose(squashed.predict(IMAGES), plain.predict(IMAGES), atol=1e-6)
    labels = np.arange(len(IMAGES)) % 3
    data = IMAGES, labels if kind == "classification" else np.eye(3, dtype="f")[labels]
    assert jaxcnn.evaluate(squashed, data).loss == pytest.approx(jaxcnn.evaluate(plain, data).loss)
    with pytest.raises(JaxcnnError, match="Remove the last S"):
        jaxcnn.fit(squashed, data, optax.sgd(0.1), validation=0)


def test_classes_must_match_the_outputs(classifier):
    with pytest.raises(JaxcnnError, match="3 outputs but 2 classes"):
        dataclasses.replace(classifier, classes=["a", "b"]).predict(IMAGES)


def test_with_head_replaces_the_head_alone(classifier):
    new = classifier.with_head(["x", "y", "z"], key=jax.random.key(1))
    assert (new.classes, new.model, new.preprocessing) == (
        ("x", "y", "z"),
        classifier.model,
        classifier.preprocessing,
    )
    assert new.params["conv0"] is classifier.params["conv0"]
    assert new.state is classifier.state
    for old in (classifier, classifier.with_head(3, key=jax.random.key(2))):
        assert not np.allclose(new.params["head"]["kernel"], old.params["head"]["kernel"])
    assert classifier.with_head(2).predict(IMAGES).shape == (11, 2)
    regression = classifier.with_head(None, outputs=4)
    assert (regression.classes, regression.params["head"]["bias"].shape) == (None, (4,))


def test_with_head_for_every_pixel(trained_from):
    trained = trained_from(models.create("unet", 3, widths=(2,))).with_head(["sky", "sea"])
    assert trained.params["head"]["kernel"].shape == (1, 1, 2, 2)


def test_the_task_follows_the_classes_or_leads_them(classifier):
    tags = dataclasses.replace(classifier, task=Task("multilabel", list("xyz")))
    assert tags.classes == ("x", "y", "z")
    np.testing.assert_allclose(tags.predict(IMAGES), scipy.special.expit(by_hand(tags, IMAGES)), atol=1e-5)
    assert dataclasses.replace(tags, classes=np.array(list("pqr"))).task == Task("multilabel", list("pqr"))
    assert dataclasses.replace(tags, classes=None).task == Task("regression")
    assert tags.with_head(2).task == Task("multilabel", ["0", "1"])
    sizes = Task("regression", ["width", "height"], mean=[5, 6], std=[1, 2])
    assert (tags.with_head(sizes).task, tags.with_head(sizes).model["head"].features) == (sizes, 2)
    with pytest.raises(JaxcnnError, match="with_decoder"):
        tags.with_head(Task("segmentation", ["sky", "sea"]))
    with pytest.raises(JaxcnnError, match="must be a list of names"):
        dataclasses.replace(tags, classes="xyz")


def test_floats_that_are_already_normalised(classifier):
    x = np.asarray(classifier.preprocessing.normalise(IMAGES))
    with pytest.raises(JaxcnnError, match="normalised_floats"):
        classifier.logits(x)
    either = classifier.with_preprocessing(normalised_floats=True)
    for inputs in (x, IMAGES):
        np.testing.assert_allclose(either.logits(inputs), by_hand(classifier, IMAGES), atol=1e-4)


def test_a_fully_convolutional_model_predicts_at_other_sizes(trained_from):
    model = nn.Sequential(nn.Conv(3, 1, use_bias=False))
    trained, x = trained_from(model, (6, 6, 1), classes=None), IMAGES.reshape(3, 12, 33)[..., :7] / 255
    expected = x[..., None] * trained.params["conv0"]["kernel"]
    for inputs in (x, x[..., None], list(x)):
        np.testing.assert_allclose(trained.predict(inputs), expected, atol=1e-6)
    with pytest.raises(JaxcnnError, match="different sizes"):
        trained.predict([x[0], x[0, :4]])
    with pytest.raises(JaxcnnError, match=r"must have shape \(6, 6, 1\)"):
        trained_from(nn.Sequential(nn.Flatten(), nn.Dense(3)), (6, 6, 1)).predict(x)


class TwoAndTwo(nn.Layer):
    def apply(self, params, state, x, *, train=False, key=None):
        return {"kind": x["image"].mean((1, 2)), "mass": x["age"]}, state


def test_pytrees_of_inputs_and_outputs(tmp_path):
    parts = {"image": Preprocessing((6, 6, 3)), "age": Preprocessing((1,), dtype="float32", white=None)}
    heads = {
        "kind": Task("classification", list("rgb")),
        "mass": Task("regression", ["kg"], mean=[9], std=[2]),
    }
    models.Trained(TwoAndTwo(), {}, {}, Heads(heads=heads), SeveralInputs(parts=parts)).save(tmp_path)
    trained, ages = jaxcnn.load(tmp_path, model=TwoAndTwo()), np.arange(11, dtype=np.float32)[:, None]
    logits, batch = IMAGES.mean((1, 2)) / 255, {"image": IMAGES, "age": ages}
    for inputs in (batch, [{"image": image, "age": age} for image, age in zip(IMAGES, ages, strict=True)]):
        predictions = trained.predict(inputs, 4)
        np.testing.assert_allclose(predictions["kind"], scipy.special.softmax(logits, -1), atol=1e-6)
        np.testing.assert_allclose(predictions["mass"], 9 + 2 * ages)
    trained.export(tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())).call(batch)
    np.testing.assert_allclose(exported["kind"], logits, atol=1e-6)
    np.testing.assert_allclose(exported["mass"], 9 + 2 * ages)
    with pytest.raises(JaxcnnError, match="same number of examples"):
        trained.predict({"image": IMAGES, "age": ages[:8]}, 4)


def test_an_export_gives_the_same_logits_without_jaxcnn(classifier, tmp_path):
    classifier.export(tmp_path / "model.jax")
    np.save(tmp_path / "images.npy", IMAGES)
    script = """
import sys, jax, numpy as np
sys.modules["jaxcnn"] = None  # importing it would fail
model, images = jax.export.deserialize(bytearray(open("model.jax", "rb").read())), np.load("images.npy")
np.save("logits.npy", np.concatenate([model.call(images[:1]), model.call(images[1:])]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), classifier.logits(IMAGES), atol=1e-4)


@pytest.mark.parametrize("array", [jax.numpy.array, np.array], ids=["replaced", "written in place"])
def test_a_weight_that_is_changed_after_a_prediction_counts_in_the_next(array):
    model, x = nn.Sequential(nn.Dense(2)), np.ones((1, 3), np.float32)
    steps = Preprocessing((3,), dtype="float32", white=None)
    trained = models.Trained(model, *jax.tree.map(array, model.init(jax.random.key(0), x)), None, steps)
    before = trained.logits(x)
    trained.params["dense0"]["bias"] += 1
    np.testing.assert_allclose(trained.logits(x), before + 1, atol=1e-6)
