"""`fit`, on each form of data."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import JaxcnnError, data, nn
from jaxcnn.training import Diverged, Trainer, feeds, loop, make_optimizer, problems

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 4)).astype("float32")
Y = X[:, :3].argmax(1)
LINEAR = nn.Sequential(head=nn.Dense(3))
NOISY = nn.Sequential(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Dropout(0.2), head=nn.Dense(3))
SGD = optax.sgd(0.3)
fit = functools.partial(jaxcnn.fit, batch_size=16, devices=1, verbose=False)


def assert_same(actual, expected, atol=0):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=atol), actual, expected)


def test_fit_learns_reports_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dataset = data.from_arrays(X, np.array(list("abc"))[Y], test=(X[:7], np.array(list("abc"))[Y[:7]]))
    run = fit(LINEAR, dataset, SGD, epochs=20, verbose=True)
    assert list(run.history[0]) == ["epoch", "train_loss", "val_loss", "val_accuracy", "seconds"]
    assert [row["epoch"] for row in run.history] == list(range(1, 21))
    assert (run.trained.predict(X).argmax(1) == Y).mean() > 0.9
    assert (run.trained.classes, run.test.examples) == (("a", "b", "c"), 7)
    lines = capsys.readouterr().out.splitlines()  # no bar in a log file
    assert [line.split()[0] for line in lines] == ["54", "classification,", *["epoch"] * 20, "test,"]
    assert not list(tmp_path.iterdir())


def test_fit_is_the_public_step_in_a_loop_whatever_the_chunks_and_the_feed(monkeypatch):
    dataset, traced = data.from_arrays(X, Y), []

    def augment(key, x, y):
        traced.append(x.shape)
        return x + 0.1 * jax.random.normal(key, x.shape), y

    def prepare(key, x, y):
        return dataset.preprocessing.normalise(augment(key, x, y)[0]), y

    def with_chunks(steps):
        monkeypatch.setattr(loop, "steps_per_call", lambda seconds: steps)
        run = fit(NOISY, dataset, SGD, epochs=2, batch_size=8, seed=3, augment=augment)
        return run.trained.params, run.trained.state, [row["train_loss"] for row in run.history]

    result = with_chunks(4)
    assert traced == [(8, 4)]  # compiled once, for chunks of any length, and not used in validation
    assert_same(with_chunks(1), result)
    monkeypatch.setattr(feeds, "DEVICE_BYTES", 0)
    assert_same(with_chunks(4), result, 1e-6)

    trainer = Trainer(NOISY, SGD, prepare=prepare)
    state, step = jax.jit(trainer.init)(jax.random.key(3), X), jax.jit(trainer.step)
    for epoch in range(2):
        for batch in dataset.train.batches(8, seed=3, epoch=epoch):
            state, _ = step(state, batch)
    assert_same((state.params, state.state), result[:2], 1e-5)


def test_batches_of_unequal_size_all_count():
    batches = [(X[:25], Y[:25]), {"image": X[25:50], "label": Y[25:50]}, [X[50:], Y[50:]]]
    run = fit(LINEAR, batches, lambda steps: optax.sgd(0.0 * steps), epochs=2, validation=(X, Y))
    expected = -np.log(run.trained.predict(X)[np.arange(60), Y]).mean()
    assert [run.history[1]["train_loss"], run.history[1]["val_loss"]] == pytest.approx([expected] * 2)


def test_streamed_image_files_train_like_the_same_images_in_memory(tmp_path):
    for index, pixels in enumerate(RANDOM.integers(256, size=(20, 4, 4, 3), dtype="uint8")):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    streamed, held = data.load(tmp_path, memory_limit=0), data.load(tmp_path)
    assert isinstance(streamed.train, data.FileSplit)
    model = nn.Sequential(nn.Flatten(), nn.Dense(2))
    runs = [fit(model, dataset, SGD, epochs=2, batch_size=4, devices=None) for dataset in (streamed, held)]
    assert_same(*((run.trained.params, run.history[1]["val_loss"]) for run in runs), 1e-5)


@pytest.mark.parametrize("iterable", [False, True])
def test_a_grain_pipeline_is_shuffled_and_augmented_anew_in_each_epoch(iterable):
    import grain

    def augment(index, random):
        return np.float32([index, random.random()]), index % 3

    examples = grain.MapDataset.range(10).shuffle(seed=0).random_map(augment, seed=1)
    pipeline = (examples.to_iter_dataset() if iterable else examples).batch(4)
    source = problems.make_problem(LINEAR, pipeline).train
    first, second, again = (np.concatenate([x for x, _ in source.of_epoch(epoch)]) for epoch in (0, 1, 1))
    assert sorted(first[:, 0]) == sorted(second[:, 0]) == list(range(10))
    assert list(first[:, 0]) != list(second[:, 0])
    assert not set(first[:, 1]) & set(second[:, 1])
    assert_same(again, second)


def test_a_grain_pipeline_is_data():
    import grain

    pipeline = grain.MapDataset.range(60).map(lambda i: (X[i], Y[i])).shuffle(seed=0).batch(20)
    history = fit(LINEAR, pipeline, SGD, epochs=3).history
    assert history[2]["train_loss"] < history[0]["train_loss"]
    assert history[2]["val_loss"] is None
    with pytest.raises(JaxcnnError, match="never end"):
        fit(LINEAR, pipeline.repeat(), SGD)


def test_regression_on_a_set_smaller_than_a_batch():
    y = X @ np.float32([1, -2, 0, 0.5]) + 3
    run = fit(nn.Dense(1), (X[:12], y[:12]), optax.sgd(0.2), epochs=150, validation=(X[12:], y[12:]))
    np.testing.assert_allclose(run.trained.predict(X)[:, 0], y, atol=0.05)
    assert run.history[-1]["val_accuracy"] is None


def test_per_pixel_labels_with_augmentation():
    images = RANDOM.integers(2, size=(20, 6, 6, 1)).astype("uint8") * 255
    augment = data.Augmentation(flip=0.5, mixup=0.2)
    run = fit(nn.Conv(2, 1), (images, images[..., 0] // 255), optax.sgd(2.0), epochs=5, augment=augment)
    assert run.history[-1]["val_accuracy"] == 1


def test_your_own_loss_may_take_one_logit():
    def loss(logits, labels):
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels).mean()

    run = fit(nn.Dense(1), (X, X[:, 0] > 0), optax.sgd(1.0), epochs=10, loss=loss)
    assert ((run.trained.predict(X)[:, 0] > 0) == (X[:, 0] > 0)).mean() > 0.9


def test_early_stopping_keeps_the_best_epoch():
    seen = []
    wrong = X[:20], (Y[:20] + 1) % 3  # so that learning makes validation worse
    settings = {"validation": wrong, "monitor": "val_loss", "patience": 2, "callback": seen.append}
    run = fit(LINEAR, (X, Y), SGD, epochs=9, **settings)
    assert (run.epoch, [so_far.epoch for so_far in seen]) == (1, [1, 2, 3])
    assert_same(run.trained.params, seen[0].trained.params)
    assert not np.array_equal(run.trained.params["head"]["bias"], seen[2].trained.params["head"]["bias"])


def test_a_monitor_alone_keeps_the_best_epoch_even_by_your_own_metric():
    values = iter([0.3, 0.1, 0.2])
    options = {
        "metrics": {"cost": lambda said, true: next(values)},
        "monitor": "val_cost",
        "monitor_mode": "min",
    }
    run = fit(LINEAR, (X, Y), SGD, epochs=3, **options)
    assert (run.epoch, [row["val_cost"] for row in run.history]) == (2, [0.3, 0.1, 0.2])


def test_reduce_on_plateau_follows_the_validation_loss():
    optimizer = optax.chain(SGD, optax.contrib.reduce_on_plateau(1e-9, patience=1))
    run = fit(LINEAR, (X, Y), optimizer, epochs=4, validation=(X[:20], (Y[:20] + 1) % 3))
    losses = [row["val_loss"] for row in run.history]
    assert losses[0] + 0.01 < losses[1] == pytest.approx(losses[3])  # it learns until an epoch is worse


@pytest.fixture(scope="module")
def trained():
    run = fit(NOISY, (X, np.array(list("abc"))[Y]), SGD, epochs=9, callback=lambda run: run.epoch == 2)
    assert len(run.history) == 2
    return run.trained


def test_fine_tuning_leaves_the_backbone_its_scaling_and_the_callers_arrays(trained):
    start = trained.with_head(["no", "yes"])
    before = jax.tree.map(np.array, (start.params, start.state))
    dataset = data.from_arrays(X + 5, np.where(Y == 0, "yes", "no"))
    optimizer = make_optimizer("adamw", 0.1, steps=3, weight_decay=0.5)
    tuned = fit(start, dataset, optimizer, freeze="backbone").trained
    assert_same((start.params, start.state), before)  # a donated array would raise here
    assert_same((tuned.params | {"head": 0}, tuned.state), (start.params | {"head": 0}, start.state))
    assert not np.array_equal(tuned.params["head"]["kernel"], start.params["head"]["kernel"])
    assert (tuned.model, tuned.preprocessing) == (start.model, trained.preprocessing)


def test_fine_tuning_never_mixes_up_classes(trained):
    with pytest.raises(JaxcnnError, match="with_head"):
        fit(trained, data.from_arrays(X, np.array(list("bcd"))[Y]), SGD)
    other = dataclasses.replace(trained, preprocessing=data.Preprocessing((4,)))
    with pytest.raises(JaxcnnError, match=r"preprocessing=trained\.preprocessing"):
        fit(other, data.from_arrays(X, Y), SGD)


def test_a_non_finite_loss_names_its_step():
    batches = [(X * (np.nan if step == 5 else 1), Y) for step in range(1, 9)]
    with pytest.raises(Diverged, match=r"nan at step 5, in epoch 1\. Start again"):
        fit(LINEAR, batches, SGD)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X, np.where(np.arange(60) < 9, 7, Y))}, "label 7 is outside the model's 3 classes"),
        ({"data": [(X, Y - 1)]}, "label -1"),
        ({"data": (X, np.array(list("abd"))[Y]), "model": nn.Dense(2)}, r"label 2 \('d'\)"),
        ({"data": (X, np.array(list("abc"))[Y]), "model": nn.Dense(9)}, "9 outputs but the data has 3"),
        ({"data": iter([(X, Y)])}, "runs dry"),
        ({"data": []}, "no batch"),
        ({"data": "fashion_mnist"}, "jaxcnn.data.load"),
        ({"data": [(np.zeros((2, 3, 8, 8)), Y[:2])]}, "channels-first"),
        ({"model": nn.Dense(1)}, "a logit for each class"),
        ({"model": nn.Sequential(nn.Dense(3), nn.Softmax())}, "Remove the last Softmax"),
        ({"optimizer": optax.adam}, "not an optimizer"),
        ({"epochs": 0}, "epochs=0"),
        ({"epoch": 2}, "Did you mean 'epochs'"),
        ({"out": "gs://bucket/run"}, "is a URL"),
        ({"metrics": ["mae"]}, "unknown metric for classification 'mae'"),
        ({"metrics": [lambda said, true: 0]}, "Give it one"),
        ({"monitor": "val_f2"}, "Did you mean 'val_f1'"),
        ({"metrics": {"mine": max}, "monitor": "val_mine"}, "monitor_mode"),
        ({"loss": optax.squared_error, "class_weights": "balanced"}, "default loss only"),
        ({"optimizer": optax.contrib.schedule_free_sgd(), "average": 0.9}, "averages the weights itself"),
        ({"dtype": "float16"}, "bfloat16"),
        ({"devices": 99}, "devices=99"),
        ({"resume": True}, "out="),
        ({"keep_best": True, "validation": 0}, "there is none"),
        ({"loss": optax.squared_error, "label_smoothing": 0.1}, "label_smoothing"),
    ],
)
def test_mistakes_are_refused_before_training(changes, message, monkeypatch):
    monkeypatch.delattr(loop.Loop, "epoch")
    with pytest.raises(JaxcnnError, match=message):
        fit(**{"model": LINEAR, "data": (X, Y), "optimizer": SGD} | changes)


def test_the_bar_draws_in_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fit(LINEAR, (X, Y), SGD, verbose=True)
    assert "0/3" in capsys.readouterr().out
