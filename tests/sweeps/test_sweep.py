import csv
import json
import shutil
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
from jaxcnn.training import LogUniform, Uniform, make_optimizer
from jaxcnn.training.sweeps import groups, members, programs, space
from jaxcnn.training.task import make_task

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


def test_only_what_changes_a_shape_or_a_branch_makes_a_group():
    grid = {"pool": ["max", "avg"], "width": [2, 4], "batch_size": [16]}
    points, _ = space.expand(grid, RANGES, 4, 1)
    recipe = groups.Recipe(rich, {}, 1)
    all_members = [members.Member(number, point, 0) for number, point in enumerate(points)]
    found = list(groups.grouped(recipe, lambda model: make_task(model, DATA), all_members))
    assert [len(group.members) for group in found] == [4] * 4
    assert all(set(group.traced) == set(RANGES) for group in found)

    def branching(hp):
        return linear({"lr": hp["lr"] if hp["lr"] > 0.5 else 0.5})

    all_members = [members.Member(0, {"lr": lr}, 0) for lr in (0.1, 1.0)]
    assert (
        len(
            list(
                groups.grouped(
                    groups.Recipe(branching, {"batch_size": 8}, 1), lambda m: make_task(m, DATA), all_members
                )
            )
        )
        == 2
    )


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


@pytest.mark.parametrize("writes", [1, 7, 12])
def test_a_killed_sweep_resumes_and_repeats_no_finished_epoch(tmp_path, writes):
    options = {"grid": {"lr": [1e-4, 0.03, 1e-5, 0.003]}, "seeds": 2, "epochs": 3, "halving": 2, "memory": 1}
    put, written = members.Shelf.put, []

    def put_until_killed(shelf, member, arrays):
        if arrays and len(written) == writes and not resumed:
            raise KeyboardInterrupt
        written.extend([(member.number, len(member.history))] * bool(arrays))
        put(shelf, member, arrays)

    with mock.patch.object(members.Shelf, "put", put_until_killed):
        resumed = False
        with pytest.raises(KeyboardInterrupt):
            sweep(out=tmp_path, **options)
        resumed = True
        result = sweep(out=tmp_path, resume=True, **options)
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


def test_format_1_opens_and_another_sweep_is_refused(tmp_path):
    out, options = shutil.copytree(FIXTURE, tmp_path / "sweep"), {"grid": {"lr": [0.003, 0.03]}, "epochs": 2}
    with mock.patch.object(
        programs.Program, "epochs", side_effect=AssertionError("nothing is left to train")
    ):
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
        ({"grid": {"lr": [0.1]}, "patience": 1}, "unknown option for a sweep's members 'patience'"),
        ({"grid": {"lr": [0.1]}, "data": [examples(8, 0)] * 3}, "not batches"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    with (
        mock.patch.object(programs.Program, "epochs", side_effect=AssertionError),
        pytest.raises(JaxcnnError, match=message),
    ):
        sweep(**options)


@given(st.floats(1e-6, 1), st.floats(10, 1e4))
def test_log_uniform_draws_are_even_in_the_logarithm(low, ratio):
    points, _ = space.expand({}, {"x": LogUniform(low, low * ratio)}, 500, 1)
    shares = np.sort([np.log(point["x"] / low) / np.log(ratio) for point in points])
    assert np.abs(shares - np.linspace(0, 1, len(shares))).max() < 0.08
