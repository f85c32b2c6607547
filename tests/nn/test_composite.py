"""Models of any shape: each initialises, trains, freezes, saves, loads, is summarised and gives Grad-CAM."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn import JaxcnnError, ShapeError, analysis, models, nn, ops
from jaxcnn.training import Trainer
from tests.ops.oracle import assert_close, normal, quick_jit

KEY = jax.random.key(0)
A, B, TIMES = normal((4, 4, 4, 2), (4, 4, 4, 2), (4, 1))
LABELS = np.arange(4) % 2
ENCODER = nn.Sequential(nn.Conv(4, 2), nn.BatchNorm(), nn.ReLU())
POOLED = nn.Sequential(**ENCODER.children, pool=nn.GlobalAvgPool())


@dataclasses.dataclass(frozen=True)
class Siamese(nn.Composite):
    encoder: nn.Layer
    head: nn.Layer

    def connect(self, x, run):
        return run("head", jnp.abs(run("encoder", x["left"]) - run("encoder", x["right"])))


@dataclasses.dataclass(frozen=True)
class TwoInputs(nn.Composite):
    encoder: nn.Layer
    other: nn.Layer
    head: nn.Layer

    def connect(self, x, run):
        return run("head", jnp.concatenate([run("encoder", x[0]), run("other", x[1])], -1))


@dataclasses.dataclass(frozen=True)
class TwoHeads(nn.Composite):
    encoder: nn.Layer
    heads: tuple[nn.Layer, ...]

    def connect(self, x, run):
        features = run("encoder", x)
        return {"kind": run("heads0", features), "size": run("heads1", features)}


@dataclasses.dataclass(frozen=True)
class Pyramid(nn.Composite):
    encoder: nn.Layer
    laterals: tuple[nn.Layer, ...]
    head: nn.Layer

    def connect(self, x, run):
        maps = run("encoder", x)
        return run("head", run("laterals0", maps[1]) + ops.upsample(run("laterals1", maps[2])))


@dataclasses.dataclass(frozen=True)
class Denoiser(nn.Composite):
    encoder: nn.Layer
    clock: nn.Layer
    middle: nn.Layer
    head: nn.Layer

    def connect(self, x, run):
        skip = run("encoder", x["image"])
        deep = run("middle", skip + run("clock", x["time"])[:, None, None])
        return run("head", jnp.concatenate([skip, deep], -1))


BACKBONE = nn.FeatureMaps(nn.Sequential(**ENCODER.children, down=nn.Sequential(nn.MaxPool(2), nn.Conv(6, 1))))
CASES = {
    "siamese": (Siamese(POOLED, nn.Dense(2)), {"left": A, "right": B}, LABELS),
    "two inputs": (TwoInputs(POOLED, POOLED, nn.Dense(2)), (A, B[:, :3]), LABELS),
    "two heads": (TwoHeads(POOLED, [nn.Dense(2), nn.Dense(1)]), A, {"kind": LABELS, "size": TIMES}),
    "pyramid": (Pyramid(BACKBONE, (nn.Conv(3, 1),) * 2, nn.Conv(2, 1)), A, np.int32(A[..., 0] > 0)),
    "denoiser": (
        Denoiser(ENCODER, nn.Dense(4), nn.Sequential(nn.MaxPool(2), nn.Upsample()), nn.Conv(2, 2)),
        {"image": A, "time": TIMES},
        B,
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_a_wiring_works_everywhere(name, tmp_path):
    model, x, y = CASES[name]
    data = jaxcnn.data.from_arrays(x, y, validation=0, channels="last")
    steps, task = data.preprocessing, data.task
    trainer = Trainer(model, optax.adam(0.02), task.loss, freeze="encoder")
    start, batch = jax.jit(trainer.init)(KEY, x), (x, data.train.targets)
    end, losses = quick_jit(lambda state: trainer.steps(state, lambda _: batch, 4, 4))(start)
    assert losses[-1] < losses[0]
    for part in "params", "state":
        jax.tree.map(np.testing.assert_array_equal, *(getattr(s, part)["encoder"] for s in (start, end)))

    models.Trained(model, end.params, end.state, task, steps).save(tmp_path)
    loaded = jaxcnn.load(tmp_path, layers=[type(model)])
    assert loaded.model == model
    jax.tree.map(np.testing.assert_array_equal, (loaded.params, loaded.state), (end.params, end.state))

    table = jaxcnn.summary(model, jax.tree.map(np.shape, x))
    assert table.parameters == sum(leaf.size for leaf in jax.tree.leaves(end.params))
    assert table["encoder/conv0"].receptive_field == (2, 2)

    heat = quick_jit(lambda x: analysis.grad_cam(model, end.params, end.state, x))(x)
    images = [leaf for leaf in jax.tree.leaves(x) if leaf.ndim == 4]
    assert [each.shape for each in jax.tree.leaves(heat)] == [image.shape[:-1] for image in images]
    assert all(each.max() == pytest.approx(1) for each in jax.tree.leaves(heat))


def test_grad_cam_on_shared_weights_gives_each_input_its_own_map():
    model, x, _ = CASES["siamese"]
    params, state = model.init(KEY, x)
    other, _ = POOLED.apply(params["encoder"], state["encoder"], B)
    left = nn.Sequential(encoder=POOLED, gap=nn.Lambda(lambda y: jnp.abs(y - other)), head=model.head)
    expected = quick_jit(lambda x: analysis.grad_cam(left, params, state, x, 1))(A)
    assert_close(quick_jit(lambda x: analysis.grad_cam(model, params, state, x, 1))(x)["left"], expected)


def test_a_target_picks_a_head():
    model, x, _ = CASES["two heads"]
    weights = model.init(KEY, x)
    alone = nn.Sequential(encoder=POOLED, heads0=model.heads[0])
    assert_close(analysis.saliency(model, *weights, x, {"kind": 1}), analysis.saliency(alone, *weights, x, 1))
    with pytest.raises(JaxcnnError, match=r"heads.*kind"):
        analysis.saliency(model, *weights, x, 1)


def test_a_child_that_runs_twice_threads_its_state_and_gets_a_new_key():
    model = Siamese(nn.Sequential(nn.BatchNorm(decay=0.5), nn.Dropout()), nn.Identity())
    x = {"left": A, "right": A}
    y, state = model.apply(*model.init(KEY, x), x, train=True, key=KEY)
    assert y.any()
    assert_close(state["encoder"]["batch_norm0"]["mean"], 0.75 * A.mean((0, 1, 2)))


def test_a_misspelt_child_is_named():
    with pytest.raises(JaxcnnError, match="unknown child layer 'heads1'"):
        TwoHeads(POOLED, [nn.Dense(2)]).init(KEY, A)


def test_layers_without_weights_take_pytrees_and_the_others_say_so():
    model, x = nn.Residual(nn.Sequential(nn.ReLU(), nn.Dropout())), {"a": A, "b": (B,)}
    assert_close(model.apply({}, {}, x)[0], jax.tree.map(lambda a: a + a.clip(0), x))
    y, _ = nn.Dropout().apply({}, {}, [A, A], train=True, key=KEY)
    assert (y[0] != y[1]).any()
    with pytest.raises(ShapeError, match=r"layer conv0: got a dict.*nn\.Composite"):
        ENCODER.init(KEY, x)


def test_a_sequential_slices_by_name():
    assert list(POOLED["batch_norm0":"pool"].children) == ["batch_norm0", "relu0"]
    with pytest.raises(JaxcnnError, match="Did you mean 'pool'"):
        POOLED[:"pol"]


def test_one_call_gives_a_backbones_map_at_each_stride():
    model, x = models.create("resnet18", widths=(4, 4, 4, 4)), jax.ShapeDtypeStruct((1, 33, 70, 3), "float32")
    maps, _ = jax.eval_shape(nn.FeatureMaps(model).apply, *jax.eval_shape(model.init, KEY, x), x)
    assert {stride: y.shape[1:3] for stride, y in maps.items()} == {
        s: (-(-33 // s), -(-70 // s)) for s in (2, 4, 8, 16, 32)
    }


@dataclasses.dataclass(frozen=True)
class Gain(nn.Layer):
    """Its params are no dict, and it branches on a value."""

    def init(self, key, x):
        return (jnp.ones(x.shape[-1]),), {}

    def apply(self, params, state, x, *, train=False, key=None):
        return x * params[0][None] * (2 if x.sum() > 0 else 3), state


def test_your_own_layer_takes_a_shape_any_params_and_python_branches_outside_jit():
    assert Gain().init(KEY, (1, 3))[0][0].shape == (3,)
    model, x = nn.Sequential(gain=Gain()), jnp.ones((1, 3))
    params = {"gain": Gain().init(KEY, x)[0]}
    assert model.apply(params, {}, -x)[0].tolist() == [[-3] * 3]
    assert jax.grad(lambda params: model.apply(params, {}, x)[0].sum())(params)["gain"][0].tolist() == [2] * 3


@dataclasses.dataclass(frozen=True)
class Headless(nn.Layer):
    body: nn.Sequential

    @property
    def children(self):
        return {"body": self.body}

    def with_children(self, children):
        return Headless(children["body"])

    def init(self, key, x):
        params, state = self.body.init(key, x)
        return {"body": params}, {"body": state}

    def apply(self, params, state, x, *, train=False, key=None):
        y, new_state = self.body[:-1].apply(params["body"], state["body"], x, train=train)
        return y.mean((1, 2)), {"body": new_state}


def test_a_layer_may_slice_its_child():
    model = Headless(POOLED)
    assert jaxcnn.summary(model, A.shape)["body/relu0"].output_shape == (4, 4, 4, 4)
    assert analysis.grad_cam(model, *model.init(KEY, A), A).max() == pytest.approx(1)
