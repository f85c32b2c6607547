"""The pure step, against hand-written updates, and under vmap."""

import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from jaxcnn import JaxcnnError, backend, nn
from jaxcnn.ops.gradient import Gradient
from jaxcnn.training import Trainer, TrainState, cross_entropy, make_optimizer, scale_by_path, squared_error

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 8, 5)).astype("float32")  # three batches
Y = RANDOM.integers(3, size=(3, 8)).astype("int32")
KEY = jax.random.key(0)


def network(rate=0.25):
    body = nn.Sequential(nn.Dense(6, use_bias=False), nn.BatchNorm(), nn.ReLU())
    return nn.Sequential(body=body, drop=nn.Dropout(rate), head=nn.Dense(3))


def batch_at(index):
    return jnp.asarray(X)[index], jnp.asarray(Y)[index]


def train(trainer, key=KEY):
    return trainer.steps(trainer.init(key, X[0]), batch_at, 3, 3)


def start_and_end(trainer):
    return jax.jit(lambda: (trainer.init(KEY, X[0]), train(trainer)[0]))()


def assert_same(actual, expected, atol=0):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=atol), actual, expected)


def test_a_step_is_gradient_descent():
    trainer = Trainer(nn.Dense(3), optax.sgd(0.5))
    before = jax.jit(trainer.init)(KEY, X[0])
    after, loss = jax.jit(trainer.step)(before, (X[0], Y[0]))
    kernel, bias = np.asarray(before.params["kernel"]), np.asarray(before.params["bias"])
    probabilities = special.softmax(X[0] @ kernel + bias, axis=1)
    slope = (probabilities - np.eye(3)[Y[0]]) / 8
    assert loss == pytest.approx(-np.log(probabilities[np.arange(8), Y[0]]).mean())
    assert_same(after.params, {"kernel": kernel - 0.5 * X[0].T @ slope, "bias": -0.5 * slope.sum(0)}, 1e-6)


def test_results_do_not_depend_on_how_steps_fall_into_calls():
    trainer = Trainer(network(), optax.adam(0.1))
    steps = jax.jit(lambda state, first, count: trainer.steps(state, lambda i: batch_at(first + i), count, 3))
    start = jax.jit(trainer.init)(KEY, X[0])
    whole, losses = steps(start, 0, 3)
    part, first_losses = steps(start, 0, 1)
    part, last_losses = steps(part, 1, 2)
    assert_same(part[2:], whole[2:])
    assert_same(np.concatenate([first_losses[:1], last_losses[:2]]), losses)


def test_each_step_and_seed_has_its_own_randomness():
    def noise(key, x, y):
        return x, jax.random.normal(key, (8, 1))

    trainer = Trainer(nn.Dense(1), optax.sgd(0.0), lambda outputs, y: y, prepare=noise)
    losses = jax.jit(lambda seed: train(trainer, jax.random.key(seed))[1])
    assert len({*losses(0).tolist(), *losses(1).tolist()}) == 6
    assert_same(losses(0), losses(0))


def test_a_vmapped_member_equals_a_solo_run():
    def member(seed, rate, dropout, smoothing, strength, decay):
        trainer = Trainer(
            network(dropout),
            make_optimizer("adamw", rate, steps=3, weight_decay=rate, backbone_learning_rate=rate / 2),
            functools.partial(cross_entropy, smoothing=smoothing),
            prepare=lambda key, x, y: (x + strength * jax.random.normal(key, x.shape), y),
            average=decay,
        )
        state, losses = train(trainer, jax.random.key(seed))
        return trainer.weights(state), losses

    settings = [(0, np.inf, 0.0, 0.0, 0.0, 0.0), (7, 0.02, 0.3, 0.1, 0.5, 0.9)]
    together = jax.jit(jax.vmap(member))(*map(np.array, zip(*settings, strict=True)))
    assert_same(jax.tree.map(lambda x: x[1], together), jax.jit(lambda: member(*settings[1]))(), 1e-5)
    assert not np.isfinite(together[1][0, -1])  # the diverged member left its neighbour alone


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, weight_decay=0.5),
        make_optimizer("muon", 0.1, steps=3, weight_decay=0.5),
        optax.lbfgs(),
    ],
    ids=["adamw", "muon", "lbfgs"],
)
def test_frozen_weights_and_statistics_stay_bit_identical(optimizer):
    trainer = Trainer(network(), optimizer, freeze="backbone", average=0.9)
    start, end = start_and_end(trainer)
    for params, state in [(end.params, end.state), trainer.weights(end)]:
        assert_same((params["body"], state), (start.params["body"], start.state))
        assert not np.array_equal(params["head"]["kernel"], start.params["head"]["kernel"])


def test_frozen_batch_norm_uses_its_stored_statistics():
    trainer = Trainer(network(0), optax.sgd(0.1), freeze_statistics=True)
    start = jax.jit(trainer.init)(KEY, X[0])
    end, loss = jax.jit(trainer.step)(start, (X[0], Y[0]))
    logits, _ = jax.jit(trainer.model.apply)(start.params, start.state, X[0])
    assert loss == pytest.approx(cross_entropy(logits, Y[0]).mean())
    assert_same(end.state, start.state)
    assert np.any(end.params["body"]["batch_norm0"]["scale"] != 1)


class Hiding(nn.Layer):
    """It does not tell of its children."""

    def init(self, key, x):
        return network().init(key, x)

    def apply(self, params, state, x, **options):
        return network().apply(params, state, x, **options)


@pytest.mark.parametrize("options", [{"freeze": "body"}, {"freeze_statistics": True}])
def test_a_batch_norm_inside_your_own_layer_freezes_too(options):
    start, end = start_and_end(Trainer(Hiding(), optax.sgd(0.1), **options))
    assert_same(end.state, start.state)


def test_a_frozen_backbone_costs_no_backward_pass_and_no_optimiser_state():
    def measure(freeze):
        trainer = Trainer(network(), optax.adam(0.1), freeze=freeze)
        state = jax.eval_shape(trainer.init, KEY, X[0])
        steps = jax.make_jaxpr(trainer.step)(state, (X[0], Y[0])).eqns
        backward = [
            s for s in steps if isinstance(op := s.params.get("op"), Gradient) and hasattr(op.op, "conv")
        ]
        products = sum(result.aval.ndim > 1 for step in backward for result in step.outvars)
        return products, list(state.optimizer[0].mu)

    assert measure(()) == (3, ["body", "head"])
    assert measure("body") == (1, ["head"])  # the head's own gradient


@pytest.mark.parametrize(
    ("freeze", "message"),
    [("bodi", "Did you mean 'body'"), ("body/dens0", "body/dense0"), ("*", "no parameter")],
)
def test_a_pattern_that_names_nothing_or_everything_is_refused(freeze, message):
    with pytest.raises(JaxcnnError, match=message):
        jax.eval_shape(Trainer(network(), optax.sgd(0.1), freeze=freeze).init, KEY, X[0])


def test_weights_and_statistics_are_averaged_alike():
    trainer = Trainer(network(), optax.sgd(0.5), average=0.15)
    state, step, seen = jax.jit(trainer.init)(KEY, X[0]), jax.jit(trainer.step), []
    for batch in zip(X, Y, strict=True):
        state, _ = step(state, batch)
        seen.append(jax.device_get((state.params, state.state)))
    expected = jax.tree.map(lambda a, b, c: 0.15 * (0.1 * a + 0.9 * b) + 0.85 * c, *seen)  # 0.1: warm-up
    assert_same(trainer.weights(state), expected, 1e-6)


def test_bfloat16_computes_narrow_and_keeps_float32():
    seen = []
    model = nn.Sequential(network(), nn.Lambda(lambda x: seen.append(x.dtype) or x))
    with backend("xla"):  # as on an accelerator; the CPU kernels compute in float32
        narrow, losses = jax.jit(lambda: train(Trainer(model, optax.sgd(0.1), dtype="bfloat16")))()
    assert seen[-1] == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves((narrow.params, narrow.state))} == {"float32"}
    assert_same(losses, jax.jit(lambda: train(Trainer(model, optax.sgd(0.1))))()[1], 0.03)


def test_label_smoothing_and_soft_targets():
    logits = X[0, :, :3]
    targets = (0.9 * np.eye(3)[Y[0]] + 0.1 / 3).astype("float32")
    expected = -(targets * special.log_softmax(logits, axis=1)).sum(1)
    assert_same(jax.jit(cross_entropy)(logits, Y[0], 0.1), expected, 1e-6)
    assert_same(jax.jit(cross_entropy)(logits, targets), expected, 1e-6)


def test_a_stray_label_in_your_own_loop_is_not_a_loss_of_zero():
    assert np.isnan(jax.jit(cross_entropy)(np.zeros((3, 2)), np.array([-1, 1, 2]))).tolist() == [
        True,
        False,
        True,
    ]


def test_losses_never_broadcast():
    assert jax.eval_shape(squared_error, np.zeros((4, 1)), np.zeros(4)).shape == (4, 1)
    for loss, targets in [(squared_error, np.zeros((4, 1))), (cross_entropy, np.zeros((4, 1), "int32"))]:
        with pytest.raises(JaxcnnError, match=r"got \(4, 1\)"):
            jax.eval_shape(loss, np.zeros((4, 4)), targets)


class Affine(typing.NamedTuple):
    kernels: list
    order: jax.Array  # integers, which have no gradient


class Untidy(nn.Layer):
    """Two inputs, two outputs, and no dict among its params or state."""

    def init(self, key, x):
        return (Affine(list(jax.random.normal(key, (2, 5, 3))), jnp.arange(3)), jnp.zeros(3)), [jnp.zeros(())]

    def apply(self, params, state, x, *, train=False, key=None):
        (kernels, order), bias = params
        logits = (x["left"] @ kernels[0] + x["right"] @ kernels[1] + bias[None])[:, order]
        return (logits, logits.sum(1)), [state[0] + 1]


def test_params_inputs_and_outputs_may_be_any_pytree():
    def loss(outputs, y):
        return cross_entropy(outputs[0], y)

    optimizer = make_optimizer("adamw", 0.1, steps=1, weight_decay=0.5)
    trainer = Trainer(Untidy(), optimizer, loss, freeze="0/kernels/1", average=0.5, dtype="float32")
    x = {"left": X[0], "right": X[1]}
    start = jax.jit(trainer.init)(KEY, x)
    params, state = trainer.weights(jax.jit(trainer.step)(start, (x, Y[0]))[0])
    same = jax.tree.map(np.array_equal, params, start.params)
    assert (same, state) == ((Affine([False, True], True), False), [1])


@pytest.mark.parametrize("freeze", [(), "backbone"])
def test_a_decoder_on_a_backbone_is_no_part_of_it(freeze):
    model = nn.Sequential(backbone=nn.Dense(4), decoder=nn.Dense(4), head=nn.Dense(3))
    optimizer = optax.chain(optax.sgd(0.1), scale_by_path({"backbone": 0.0}))
    start, end = start_and_end(Trainer(model, optimizer, freeze=freeze))
    same = {name: np.array_equal(end.params[name]["bias"], start.params[name]["bias"]) for name in end.params}
    assert same == {"backbone": True, "decoder": False, "head": False}


def test_a_schedule_free_optimiser_gives_its_evaluation_weights_with_their_own_statistics():
    model = nn.Sequential(first=nn.Dense(4), norm=nn.BatchNorm(decay=0.0), head=nn.Dense(3))
    optimizer = optax.chain(optax.clip(9.0), optax.contrib.schedule_free_sgd(2.0, b1=0.5))
    trainer = Trainer(model, optimizer)
    _, end = start_and_end(trainer)
    params, state = trainer.weights(end)
    assert_same(params, optax.contrib.schedule_free_eval_params(end.optimizer[1], end.params), 1e-6)
    mean = (X[2] @ np.asarray(params["first"]["kernel"])).mean(0) + params["first"]["bias"]
    assert_same(state["norm"]["mean"], mean, 1e-5)
    assert abs(end.state["norm"]["mean"] - mean).max() > 1e-2


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, lambda inner: optax.MultiSteps(inner, 2)])
def test_reduce_on_plateau_counts_epochs_and_not_batches(wrap):
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=2)
    trainer = Trainer(nn.Dense(3), wrap(optax.chain(optax.sgd(1e-9), plateau)))

    def epoch(state, loss):
        state = trainer.end_epoch(trainer.steps(state, batch_at, 3, 3)[0], loss)
        return state, optax.tree.get(state.optimizer, "scale")

    losses = np.float32([5, 4, 4, 4, 3, 3, 3])
    scales = jax.jit(lambda: jax.lax.scan(epoch, trainer.init(KEY, X[0]), losses)[1])()
    assert scales.tolist() == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


def test_reduce_on_plateau_with_an_accumulation_size_still_averages_batches():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=3)
    trainer = Trainer(nn.Dense(3), optax.chain(optax.sgd(0.1), plateau))
    state, losses = jax.jit(lambda: train(trainer))()
    assert jax.jit(trainer.end_epoch)(state, 0.0).optimizer[1].best_value == pytest.approx(losses.mean())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "lookahead needs"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), "sam needs"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd needs"),
        (optax.chain(optax.MultiSteps(optax.contrib.reduce_on_plateau(), 2)), "around the whole chain"),
    ],
)
def test_an_optimiser_that_cannot_work_here_says_why(optimizer, message):
    with pytest.raises(JaxcnnError, match=message):
        jax.eval_shape(lambda: train(Trainer(nn.Dense(3), optimizer)))


def pairwise(outputs, targets):
    return jax.nn.relu((targets[:, None] - targets[None]) * (outputs - outputs.T))


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (optax.huber_loss, optax.huber_loss),
        (optax.sigmoid_binary_cross_entropy, optax.sigmoid_binary_cross_entropy),
        (optax.squared_error, optax.squared_error),
        (lambda o, t: abs(o - t).mean(), lambda o, t: abs(o - t)),
        (lambda o, t: abs(o[:, 0] - t), lambda o, t: abs(o - t)),
        (lambda o, t: abs(o - t[:, None]), lambda o, t: abs(o - t)),
        (pairwise, lambda o, t: pairwise(o[:, None], t)),
    ],
)
def test_targets_never_broadcast_against_outputs_of_one_column(loss, plain):
    trainer = Trainer(nn.Dense(1), optax.sgd(0.1), loss)
    state = TrainState(0, KEY, {"kernel": np.eye(5, 1, dtype="float32"), "bias": np.zeros(1)}, {}, None, None)
    state = state._replace(optimizer=trainer.optimizer.init(state.params))
    targets = np.float32(X[1, :, 0] > 0)
    with jax.numpy_rank_promotion("allow"):
        found, expected = jax.jit(
            lambda: (trainer.step(state, (X[0], targets))[1], plain(X[0, :, 0], targets))
        )()
    assert found == pytest.approx(expected.mean())
