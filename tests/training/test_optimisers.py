"""Optimisers and schedules, against their formulas."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcnn import JaxcnnError
from jaxcnn.training import make_optimizer, make_schedule, scale_by_path

SHAPES = {"conv": {"kernel": (2, 2, 2, 4), "bias": (4,)}, "head": {"kernel": (4, 3), "bias": (3,)}}


def tree(seed, scale=1.0):
    draw = np.random.default_rng(seed).normal
    return {
        a: {b: draw(0, scale, shape).astype("float32") for b, shape in v.items()} for a, v in SHAPES.items()
    }


def last_update(name, gradients, **settings):
    optimizer = make_optimizer(name, 0.1, steps=10, schedule="constant", warmup=0, **settings)

    def run(params, gradients):
        state = optimizer.init(params)
        for gradient in gradients:
            update, state = optimizer.update(gradient, state, params)
        return update

    return jax.device_get(jax.jit(run)(tree(0), gradients))


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_weight_decay_shrinks_kernels_alone(name):
    update = last_update(name, [tree(1, scale=0)], weight_decay=0.5, momentum=0.0)
    for layer, params in tree(0).items():
        np.testing.assert_allclose(update[layer]["kernel"], -0.05 * params["kernel"], rtol=1e-5)
        assert not update[layer]["bias"].any()


def test_muon_orthogonalises_convolutions_and_descends():
    update, gradient = last_update("muon", [tree(1)]), tree(1)
    values = np.linalg.svd(update["conv"]["kernel"].reshape(8, 4), compute_uv=False) / (0.1 * 0.2 * 8**0.5)
    np.testing.assert_allclose(values, 1, atol=0.35)  # five Newton-Schulz steps come this close
    assert np.vdot(update["conv"]["kernel"], gradient["conv"]["kernel"]) < 0
    np.testing.assert_array_equal(np.sign(update["head"]["kernel"]), -np.sign(gradient["head"]["kernel"]))


def test_clipping_bounds_the_global_norm():
    update = last_update("sgd", [tree(1, scale=100)], clip=2.0, momentum=0.0)
    assert np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(update))) == pytest.approx(0.2)


def test_accumulation_averages_gradients():
    update = last_update("sgd", [tree(1), tree(2)], accumulate=2, momentum=0.0)
    expected = -0.05 * (tree(1)["head"]["bias"] + tree(2)["head"]["bias"])
    np.testing.assert_allclose(update["head"]["bias"], expected, rtol=1e-5)


def test_the_backbone_has_its_own_rate():
    update = last_update("adamw", [tree(1)], backbone_learning_rate=0.01)
    np.testing.assert_allclose(abs(update["conv"]["kernel"]), 0.01, rtol=1e-3)
    np.testing.assert_allclose(abs(update["head"]["kernel"]), 0.1, rtol=1e-3)


def test_rates_for_paths_that_do_not_exist_are_refused():
    with pytest.raises(JaxcnnError, match="Did you mean 'conv'"):
        optax.chain(optax.sgd(1.0), scale_by_path({"cnov": 0.1})).init(tree(0))
    with pytest.raises(JaxcnnError, match="Name its last layer"):
        scale_by_path({"backbone": 0.1}).init({"conv": tree(0)["conv"]})


@given(st.sampled_from(["cosine", "linear", "constant"]), st.integers(1, 40), st.floats(0, 1))
def test_a_schedule_rises_to_its_peak_and_wastes_no_step(name, steps, warmup):
    rates = np.asarray(make_schedule(name, 2.0, steps=steps, warmup=warmup)(np.arange(40)))[:steps]
    top = rates.argmax()
    assert top == min(int(warmup * steps), steps - 1)
    assert rates[top] == pytest.approx(2)
    assert (rates > 0).all()
    assert (np.diff(rates[top:]) <= 0).all()
