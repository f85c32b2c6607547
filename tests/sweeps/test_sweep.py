import csv
import dataclasses
import functools
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcnn
from jaxcnn import JaxcnnError, nn
from jaxcnn.data import Augmentation, from_arrays
from jaxcnn.sweeps import contest, sharing, shelf, space
from jaxcnn.training import LogUniform, Uniform, feeds, loop, make_optimizer

FIXTURE = Path(__file__).with_name("sweep_v1")


def examples(count, seed):
    random = np.random.RandomState(seed)
    y = np.arange(count) % 3
    x = random.randint(0, 200, (count, 6, 6, 1))
    x[np.arange(count), 2 * y] += 55
    return x.astype(np.uint8), y


DATA = from_arrays(*examples(96, 0), validation=examples(37, 1), test=examples(21, 2))


def rich(hp):
    pool = {"max": nn.MaxPool, "avg": nn.AvgPool}[hp["pool"]](2)
    layers = nn.Conv(hp["width"], 3), nn.BatchNorm(), nn.ReLU(), pool, nn.Flatten(), nn.Dropout(hp["dropout"])
    settings = {"momentum": hp["momentum"], "weight_decay": hp["decay"]}
    return (
        nn.Sequential(*layers, nn.Dense(3)),
        lambda steps: make_optimizer("sgd", hp["lr"], steps=steps, **settings),
        {"augment": Augmentation(flip=0.5, pad=hp["pad"], jitter=hp["jitter"])},
    )


def linear(hp):
    return nn.Sequential(nn.Flatten(), nn.Dense(3)), optax.sgd(hp["lr"])


def sweep(build=linear, data=DATA, **options):
    return jaxcnn.sweep(build, data, **{"batch_size": 16, "verbose": False, "devices": 1} | options)


def losses(history):
    return [[row["train_loss"], row["val_loss"], row["val_accuracy"]] for row in history]


def assert_same_weights(a, b):
    for u, v in zip(*(jax.tree.leaves((t.params, t.state)) for t in (a, b)), strict=True):
        np.testing.assert_allclose(u, v, rtol=2e-4, atol=2e-5)


RANGES = {"lr": LogUniform(0.01, 0.1), "momentum": Uniform(0.5, 0.9), "decay": LogUniform(1e-3, 0.1)}
RANGES |= {
    "dropout": Uniform(0, 0.5),
    "jitter": Uniform(0, 0.3),
    "label_smoothing": Uniform(0, 0.2),
    "pad": [0, 1, 2],
}


def test_each_member_equals_fit():
    result = sweep(
        rich, grid={"pool": ["max"], "width": [4]}, random=RANGES, samples=3, seeds=[5], epochs=2, devices=2
    )
    for member, model in list(zip(result.members, result.models, strict=True))[::2]:
        layer, optimizer, options = rich(member.settings)
        options |= {"seed": member.seed, "label_smoothing": member.settings["label_smoothing"]}
        run = jaxcnn.fit(layer, DATA, optimizer, epochs=2, batch_size=16, verbose=False, devices=1, **options)
        np.testing.assert_allclose(losses(member.history), losses(run.history), rtol=2e-4)
        assert_same_weights(model, run.trained)
        assert model.model == layer
    assert result.test.scores == jaxcnn.evaluate(result.best, DATA, batch_size=16).scores


def groups_of(build, **options):
    with mock.patch.object(contest.Contest, "run", autospec=True, side_effect=StopIteration) as run:  # noqa: SIM117
        with pytest.raises(StopIteration):
            sweep(build, **options)
    return list(run.call_args.args[0].programs)


def test_only_what_changes_a_shape_or_a_branch_makes_a_group():
    found = groups_of(rich, grid={"pool": ["max", "avg"], "width": [2, 4]}, random=RANGES, samples=4)
    assert [len(group.members) for group in found] == [4] * 4
    assert all(set(group.traced) == set(RANGES) for group in found)

    def branching(hp):
        return linear({"lr": hp["lr"] if hp["lr"] > 0.5 else 0.5})

    assert len(groups_of(branching, grid={"lr": [0.1, 1.0]})) == 2


@pytest.fixture(scope="module")
def plain():
    return sweep(grid={"lr": [1e-4, 0.03, 3e38, 0.003]}, seeds=2, epochs=3)


def test_a_diverged_member_is_marked_never_wins_and_harms_nobody(plain):
    assert [(row["lr"], row["diverged"]) for row in plain.rows] == [
        (0.03, False),
        (0.003, False),
        (1e-4, False),
        (3e38, True),
    ]
    assert len(plain.models) == 6
    alone = sweep(grid={"lr": [0.03]}, seeds=[plain.members[0].seed], epochs=3)
    assert_same_weights(alone.best, plain.best)
    with pytest.raises(JaxcnnError, match="every setting diverged"):
        _ = sweep(grid={"lr": [3e38]}).best


def test_chunks_change_nothing(plain):
    one_by_one = sweep(grid={"lr": [1e-4, 0.03, 3e38, 0.003]}, seeds=2, epochs=3, memory=1, keep=1)
    for a, b in zip(plain.members, one_by_one.members, strict=True):
        np.testing.assert_allclose(losses(a.history), losses(b.history), rtol=1e-4)
    assert len(one_by_one.models) == 2


def test_the_table_the_csv_the_plots_and_the_ensemble(plain, tmp_path):
    accuracies = [member.history[-1]["val_accuracy"] for member in plain.trials[0]]
    assert f"{np.mean(accuracies):.2%} ± {np.std(accuracies, ddof=1):.2%}" in repr(plain).splitlines()[2]
    plain.to_csv(tmp_path / "results.csv")
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert float(rows[0]["val_accuracy"]) == pytest.approx(np.mean(accuracies))
    assert plain.curves().axes[0].lines[0].get_ydata()[-1] == pytest.approx(np.mean(accuracies))
    assert plain.curves()._repr_png_().startswith(b"\x89PNG")
    assert plain.heatmap().axes[0].images[0].get_array()[0, 2] == pytest.approx(np.mean(accuracies))
    x = DATA.test.inputs
    np.testing.assert_allclose(
        plain.ensemble(2).predict(x), (plain.models[0].predict(x) + plain.models[1].predict(x)) / 2
    )
    with pytest.raises(JaxcnnError, match="6 members have their weights"):
        plain.ensemble(7)


def test_settings_stay_text(tmp_path):
    name = "=cmd()<b>$\\bad$\x1b"
    result = sweep(lambda hp: linear({"lr": len(hp["tag"]) / 100}), grid={"tag": [name, "a"]}, out=tmp_path)
    assert "<b>" not in result._repr_html_()
    assert "\x1b" not in repr(result)
    assert "'=cmd()" in (tmp_path / "results.csv").read_text()


@pytest.mark.thorough
def test_halving_trains_the_best_longest_and_they_equal_a_full_sweep(plain):
    result = sweep(grid={"lr": [1e-4, 0.03, 1e-5, 0.003]}, seeds=2, epochs=3, halving=2)
    assert [(row["lr"], row["epochs_trained"]) for row in result.rows[:2]] == [(0.03, 3), (0.003, 2)]
    assert [row["epochs_trained"] for row in result.rows[2:]] == [1, 1]
    assert_same_weights(result.best, plain.best)


def test_regression_ranks_by_loss():
    x = np.random.RandomState(0).standard_normal((80, 5, 1)).astype(np.float32)
    result = sweep(
        lambda hp: (nn.Sequential(nn.Flatten(), nn.Dense(1)), optax.sgd(hp["lr"])),
        (x, x.sum((1, 2))),
        grid={"lr": [1e-4, 0.1]},
        epochs=3,
    )
    assert (result.metric, result.rows[0]["lr"], result.test) == ("val_loss", 0.1, None)


@pytest.mark.thorough
@pytest.mark.parametrize("writes", [7, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 12))])
def test_a_killed_sweep_resumes_and_repeats_no_finished_epoch(tmp_path, writes):
    options = {"grid": {"lr": [1e-4, 0.03, 1e-5, 0.003]}, "seeds": 2, "epochs": 3, "halving": 2, "memory": 1}
    put, written = shelf.Shelf.put, []

    def put_until_killed(self, cohort, members, arrays):
        if len(written) == writes and not resumed:
            raise KeyboardInterrupt
        written.extend((member.number, len(member.history)) for member in members)
        put(self, cohort, members, arrays)

    with mock.patch.object(shelf.Shelf, "put", put_until_killed):
        resumed = False
        with pytest.raises(KeyboardInterrupt):
            sweep(out=tmp_path, **options)
        resumed = True
        result = sweep(out=tmp_path, resume=True, **options)
    assert len(list(tmp_path.glob("members/*/*/arrays"))) == 2  # the winner's
    assert len(written) == len(set(written)) == 8 + 4 + 2
    assert [row["epochs_trained"] for row in result.rows] == [3, 2, 1, 1]
    run = jaxcnn.fit(
        *linear({"lr": 0.03})[:1],
        DATA,
        optax.sgd(0.03),
        epochs=3,
        batch_size=16,
        seed=result.members[0].seed,
        verbose=False,
    )
    assert_same_weights(jaxcnn.load(tmp_path / "model"), run.trained)


@pytest.mark.thorough
def test_a_signal_stops_a_sweep_over_functions_within_an_epoch_and_it_resumes(tmp_path, monkeypatch):
    def build(hp):
        return nn.Sequential(nn.Flatten(), nn.Lambda(hp["function"]), nn.Dense(3)), optax.sgd(0.03)

    grids = [{"function": [lambda x: x * 2]} for _ in range(2)]  # at two addresses, as in two processes
    with monkeypatch.context() as patch:
        patch.setattr(loop, "steps_per_call", lambda seconds: signal.raise_signal(signal.SIGTERM) or 1)
        with pytest.raises(SystemExit):
            sweep(build, grid=grids[0], seeds=2, out=tmp_path)
    progress = json.loads((tmp_path / "members/1/1/progress/metadata").read_text())["members"]
    assert [each["batches"] for each in progress.values()] == [1, 1]
    resumed, whole = (
        sweep(build, grid=grids[1], seeds=2, out=tmp_path, resume=True),
        sweep(build, grid=grids[0], seeds=2),
    )
    assert [losses(m.history) for m in resumed.members] == [losses(m.history) for m in whole.members]
    assert len(jaxcnn.training.unseen(tmp_path, DATA.train.joined(DATA.test))) == len(DATA.test)


@pytest.mark.thorough
def test_streamed_data_and_your_own_batches_train_like_resident_data(plain, monkeypatch):
    monkeypatch.setattr(feeds, "DEVICE_BYTES", 0)
    streamed = sweep(grid={"lr": [0.03, 0.003]}, seeds=2, epochs=3)
    for a, b in zip(streamed.members, plain.members, strict=False):
        np.testing.assert_allclose(losses(a.history), losses(b.history), rtol=1e-4)
    options = {"data": [examples(16, 0), examples(16, 1)], "validation": examples(9, 2), "verbose": False}
    run = jaxcnn.fit(linear({"lr": 0})[0], optimizer=optax.sgd(0.03), devices=1, **options)
    assert_same_weights(sweep(grid={"lr": [0.03, 3e38]}, **options).best, run.trained)


def test_patience_stops_each_member_at_its_own_time_and_ranks_by_its_best():
    x, y = examples(37, 1)
    wrong = from_arrays(*examples(96, 0), validation=(x, (y + 1) % 3))  # so that learning makes it worse
    options = {"epochs": 4, "patience": 1, "monitor": "val_loss"}
    result = sweep(data=wrong, grid={"lr": [0.1, -0.003]}, **options)
    assert [(row["lr"], row["epochs_trained"]) for row in result.rows] == [(-0.003, 4), (0.1, 2)]
    assert result.rows[1]["val_loss"] == result.members[1].history[0]["val_loss"]
    assert jaxcnn.evaluate(result.models[1], wrong).loss == pytest.approx(
        result.rows[1]["val_loss"], rel=1e-5
    )


@pytest.mark.thorough
def test_each_fold_equals_fit_without_it():
    x, y = examples(50, 0)
    result = sweep(data=(x, y), grid={"lr": [0.03]}, folds=3, batch_size=8, monitor="val_f1", devices=2)
    dataset = from_arrays(x, y, validation=0)
    places = sharing.deal(dataset.train, 3)
    counts = np.array([np.bincount(y[places == fold]) for fold in range(3)])
    assert (np.ptp(counts, axis=0).max(), np.ptp(counts.sum(1))) == (1, 1)
    assert result.rows[0]["val_f1"] == pytest.approx(
        np.mean([m.history[0]["val_f1"] for m in result.members])
    )
    for member, model in zip(result.members, result.models, strict=True):
        train, held = dataset.train.subset(places != member.fold), dataset.train.subset(places == member.fold)
        assert jaxcnn.evaluate(model, held).loss == pytest.approx(member.history[0]["val_loss"], rel=1e-5)
    own = dataclasses.replace(dataset, train=train, validation=held)
    run = jaxcnn.fit(model.model, own, optax.sgd(0.03), batch_size=8, verbose=False, devices=1)
    assert_same_weights(model, run.trained)


def test_checkpoints_that_print_alike_are_two_members(plain):
    result = sweep(lambda hp: (hp["start"], optax.sgd(0.0)), grid={"start": [plain.models[-1], plain.best]})
    assert [row["start"] for row in result.rows] == [plain.best, plain.models[-1]]
    assert_same_weights(result.best, plain.best)
    assert ["#2" in line for line in repr(result).splitlines()[2:4]] == [True, False]


def test_a_traced_setting_may_change_the_starting_weights(plain):
    def scaled(factor):
        return dataclasses.replace(plain.best, params=jax.tree.map(lambda x: factor * x, plain.best.params))

    result = sweep(lambda hp: (scaled(hp["factor"]), optax.sgd(0.0)), grid={"factor": [-1.0, 0.5]})
    for member, model in zip(result.members, result.models, strict=True):
        assert_same_weights(model, scaled(member.settings["factor"]))


@pytest.mark.thorough
def test_members_with_different_losses_are_ranked_by_one():
    def scaled(factor, logits, labels):
        return factor * jaxcnn.training.cross_entropy(logits, labels)

    def build(hp):
        return *linear({"lr": 0.03}), {"loss": functools.partial(scaled, hp["factor"])}

    result = sweep(build, grid={"factor": [1e-3, 1.0]}, monitor="val_loss")
    assert [row["factor"] for row in result.rows] == [1.0, 1e-3]
    assert result.rows[0]["val_loss"] == pytest.approx(jaxcnn.evaluate(result.best, DATA.validation).loss)
    same = sweep(lambda hp: (*linear(hp), {"loss": functools.partial(scaled, 2.0)}), grid={"lr": [0.03, 0.0]})
    assert same.rows[0]["val_loss"] == pytest.approx(2 * jaxcnn.evaluate(same.best, DATA.validation).loss)


def test_an_ensemble_is_scored_by_its_mean_probabilities(plain):
    said, true = plain.ensemble(3).predict(DATA.test.inputs), DATA.test.targets
    result = jaxcnn.evaluate(plain.ensemble(3), DATA)
    expected = -np.log(said[np.arange(21), true]).mean(), (said.argmax(1) == true).mean()
    assert (result.loss, result.accuracy) == pytest.approx(expected)


def test_an_accelerator_need_not_tell_its_memory(monkeypatch):
    monkeypatch.setattr(contest, "_member_bytes", lambda program: contest.UNKNOWN_MEMORY // 8)
    program = mock.Mock()
    program.layout.mesh = mock.Mock(size=1, local_devices=[mock.Mock(memory_stats=lambda: None)])
    assert contest.cohort_size(program, 12, None) == 4


def test_format_1_opens_and_another_sweep_is_refused(tmp_path):
    out, options = shutil.copytree(FIXTURE, tmp_path / "sweep"), {"grid": {"lr": [0.003, 0.03]}, "epochs": 2}
    with mock.patch.object(loop.Loop, "epoch", side_effect=AssertionError("nothing is left to train")):
        result = sweep(out=out, resume=True, **options)
    assert result.rows[0]["lr"] == 0.03
    assert result.test.loss == pytest.approx(
        json.loads((FIXTURE / "test.json").read_text())["loss"], rel=1e-5
    )
    with pytest.raises(JaxcnnError, match="already holds a sweep"):
        sweep(out=out, **options)
    with pytest.raises(JaxcnnError, match="epochs was 2 and is now 3"):
        sweep(out=out, resume=True, **options | {"epochs": 3})
    with pytest.raises(JaxcnnError, match="the grid was"):
        sweep(out=out, resume=True, **options | {"grid": {"lr": [0.003, 0.04]}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"grid": {name: range(1000) for name in "abcd"}},
            "1,000,000,000,000 members, and the limit is 10,000",
        ),
        ({"grid": {"lr": 0.1}}, "lr needs a list"),
        ({"grid": {"lr": []}}, "lr needs a list"),
        ({"grid": {"lrr": [0.1]}}, "unknown setting 'lr'. Did you mean 'lrr'"),
        ({"grid": {"lr": [0.1], "width": [1, 2]}}, r"never reads \['width'\]"),
        ({"grid": {"lr": [0.1], "label_smoothing": [0.1, 2.0]}}, "label_smoothing=2.0"),
        ({"random": {"lr": Uniform(0, 1)}}, "number of samples"),
        ({"grid": {"lr": [0.1]}, "halving": 1}, "halving=1"),
        ({"grid": {"lr": [0.1]}, "seed": 1}, "unknown option for a sweep 'seed'"),
        ({"grid": {"lr": [0.1]}, "data": [examples(8, 0)] * 3, "folds": 2}, "not batches"),
        ({"grid": {"lr": [0.1]}, "data": [examples(8, 0)] * 3}, "there is none"),
        ({"grid": {"lr": [0.1]}, "folds": 1}, "folds=1"),
        ({"grid": {"lr": [0.1]}, "out": "s3://bucket/sweep"}, "is a URL"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    with (
        mock.patch.object(loop.Loop, "epoch", side_effect=AssertionError),
        pytest.raises(JaxcnnError, match=message),
    ):
        sweep(**options)


@given(st.floats(1e-6, 1), st.floats(10, 1e4))
def test_log_uniform_draws_are_even_in_the_logarithm(low, ratio):
    points, _ = space.expand({}, {"x": LogUniform(low, low * ratio)}, 500, 1)
    shares = np.sort([np.log(point["x"] / low) / np.log(ratio) for point in points])
    assert np.abs(shares - np.linspace(0, 1, len(shares))).max() < 0.08
