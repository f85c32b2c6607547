import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn import JaxcnnError, models, nn
from jaxcnn.models import decoder
from jaxcnn.models.registry import MODELS
from jaxcnn.models.spec import named
from jaxcnn.models.weights import by_name

IMAGENET = (224, 224, 3)
# The counts are torchvision's and timm's.
FULL_SIZE = {
    "alexnet": (IMAGENET, 61_100_840, (1000,)),
    "cnn_lstm": ((24, 4), 32 * 13 + 64 * 97 + 256 * 129 + 65, (1,)),
    "convnet": ((28, 28, 1), 320 + 64 + 18_496 + 128 + 31_370, (10,)),
    "convnext_tiny": (IMAGENET, 28_589_128, (1000,)),
    "efficientnet_b0": (IMAGENET, 5_288_548, (1000,)),
    "googlenet": (IMAGENET, 6_624_904, (1000,)),
    "lenet5": ((28, 28, 1), 61_706, (10,)),
    "mobilenet_v2": (IMAGENET, 3_504_872, (1000,)),
    "mobilenet_v3_small": (IMAGENET, 2_542_856, (1000,)),
    "resnet18": (IMAGENET, 11_689_512, (1000,)),
    "resnet20": ((32, 32, 3), 272_474, (10,)),
    "resnet34": (IMAGENET, 21_797_672, (1000,)),
    "resnet50": (IMAGENET, 25_557_032, (1000,)),
    "unet": ((37, 50, 3), None, (37, 50, 2)),
    "vgg11": (IMAGENET, 132_863_336, (1000,)),
    "vgg16": (IMAGENET, 138_357_544, (1000,)),
}
ROWS = [(1, 8, 1, 3, 1), (2, 16, 1, 3, 2), (2, 16, 1, 5, 1)]
SMALL = {
    "alexnet": ((63, 63, 1), {"widths": (4, 8, 8), "hidden": 32, "dropout": 0.1}),
    "cnn_lstm": ((6, 2), {"widths": (8, 8), "hidden": 16}),
    "convnet": ((8, 8, 1), {"widths": (4, 8)}),
    "convnext_tiny": ((8, 8, 2), {"depths": (1, 1), "widths": (8, 16), "stochastic_depth": 0.1}),
    "convnextv2_atto": ((8, 8, 2), {"depths": (1,), "widths": (16,)}),
    "densenet121": ((16, 16, 2), {"depths": (1, 1), "growth": 8}),
    "ecaresnet26t": ((16, 16, 2), {"depths": (1, 1), "widths": (4, 4)}),
    "mobilenetv4_conv_small": ((8, 8, 2), {"width": 0.25, "stages": [(2, 32, 1, 3, 2, "universal")]}),
    "regnety_002": ((8, 8, 2), {"depths": (1,), "widths": (16,)}),
    "efficientnet_b0": ((8, 8, 2), {"width": 0.25, "stages": ROWS[1:], "stochastic_depth": 0.1}),
    "googlenet": ((32, 32, 1), {"width": 0.125, "stages": [[(32, 32, 64, 16, 32, 32)]]}),
    "lenet5": ((12, 12, 1), {}),
    "mobilenet_v2": ((8, 8, 4), {"width": 0.25, "stages": ROWS[:2]}),
    "mobilenet_v3_small": ((8, 8, 2), {"width": 0.25, "stages": [((2, 2), 16, 3, 2, True, True)]}),
    "resnet20": ((8, 8, 2), {"depths": (1, 1), "widths": (8, 16)}),
    "resnet50": ((16, 16, 5), {"depths": (1,), "widths": (8,)}),
    "unet": ((5, 6, 1), {"widths": (16, 16)}),
    "vgg11": ((8, 8, 1), {"depths": (1, 1), "widths": (4, 8), "hidden": 16, "dropout": 0.1}),
}

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize("name", FULL_SIZE)
def test_parameter_count_output_shape_and_spec(name):
    shape, count, output = FULL_SIZE[name]
    model = models.create(name)
    x = jax.ShapeDtypeStruct((2, *shape), jnp.float32)
    params, state = jax.eval_shape(model.init, jax.random.key(0), x)
    assert count in (None, sum(leaf.size for leaf in jax.tree.leaves(params)))
    assert jax.eval_shape(model.apply, params, state, x)[0].shape == (2, *output)
    assert list(model.children)[-1] == "head"
    assert models.layer_from_spec(models.layer_to_spec(model)) == model


@pytest.mark.thorough
@pytest.mark.parametrize("name", SMALL)
def test_each_family_learns_a_batch_and_survives_saving_and_export(name, tmp_path, trained_from):
    shape, options = SMALL[name]
    model = models.create(name, num_classes=3, **options)
    x = np.random.default_rng(0).standard_normal((6, *shape), np.float32)
    labels = np.digitize(x[..., 0], [-0.5, 0.5]) if name == "unet" else np.arange(6) % 3
    optimiser = optax.adam(0.01)

    @quick_jit
    def step(params, state, moments, index):
        def loss(params):
            key = jax.random.fold_in(jax.random.key(1), index)
            logits, new_state = model.apply(params, state, x, train=True, key=key)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new_state

        gradients, state = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments

    params, state = quick_jit(model.init)(jax.random.key(0), x)
    moments = quick_jit(optimiser.init)(params)
    for index in range(80):
        params, state, moments = step(params, state, moments, index)
    trained = trained_from(model, shape, weights=(params, state))
    trained.save(tmp_path)
    loaded = models.load(tmp_path)
    assert loaded.model == model
    jax.tree.map(np.testing.assert_array_equal, (loaded.params, loaded.state), (params, state))

    loaded.export(tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert np.mean(np.argmax(np.asarray(quick_jit(exported.call)(x)), -1) == labels) > 0.95


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*(name for name in SMALL if name != "cnn_lstm"), "inception_v3"])
def test_no_convolution_is_left_on_xla(name):
    shape, options = SMALL.get(name, ((75, 75, 3), {"width": 0.125}))
    model, key = models.create(name, **options), jax.random.key(0)
    x = jax.ShapeDtypeStruct((2, *shape), jnp.float32)

    def check(params, state, x):
        def total(params, train):
            return model.apply(params, state, x, train=train, key=key)[0].sum()

        training = jax.grad(jaxcnn.accelerate(functools.partial(total, train=True)))
        for rows in (jaxcnn.explain(total, params, False), jaxcnn.explain(training, params)):
            places = [row.runs_on for row in rows if "conv" in row.does]
            assert places
            assert not any(place.startswith("XLA") for place in places)

    jax.eval_shape(check, *jax.eval_shape(model.init, key, x), x)


def test_paths_are_readable_and_features_separable():
    model = models.create("resnet20")
    x = jax.ShapeDtypeStruct((2, 20, 28, 7), jnp.float32)
    params, state = jax.eval_shape(model.init, jax.random.key(0), x)
    assert by_name(params, state)["params/stage2/block0/conv1/kernel"].shape == (3, 3, 16, 32)
    assert jax.eval_shape(model[:-1].apply, params, state, x)[0].shape == (2, 64)


def test_cnn_lstm_never_looks_ahead():
    model = models.create("cnn_lstm", widths=(4, 4), hidden=4, return_sequences=True)
    x = np.random.default_rng(0).standard_normal((2, 9, 3), np.float32)
    params, state = quick_jit(model.init)(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda x: model.apply(params, state, x, train=True)[0][:, 4].sum()))(x)
    assert np.abs(gradient).sum((0, 2)).astype(bool).tolist() == [True] * 5 + [False] * 4


def test_stochastic_depth_rises_to_its_rate():
    model = models.create("convnext_tiny", depths=(1, 1), widths=(8, 8), stochastic_depth=0.2)
    drops = [model[stage]["block0"].body[-1] for stage in ("stage1", "stage2")]
    assert drops == [nn.StochasticDepth(0.1), nn.StochasticDepth(0.2)]


def test_a_stage_may_overrule_its_familys_squeeze_and_excite():
    model = models.create("efficientnet_b0", stages=[(6, 24, 1, 3, 2, "inverted", False), (6, 40, 1, 3, 2)])
    assert ["excite" in model[stage]["block0"].children for stage in ("stage1", "stage2")] == [False, True]


def test_rates_may_be_traced():
    def rates(rate):
        model = models.create("convnext_tiny", depths=(1,), widths=(8,), dropout=rate, stochastic_depth=rate)
        return model["dropout"].rate, model["stage1"]["block0"].body[-1].rate

    np.testing.assert_array_equal(jax.jit(rates)(0.5), [0.5, 0.5])


def test_every_name_gives_its_own_model_and_patterns_pick_among_them():
    for name in models.names():
        assert named(name, MODELS) is MODELS[name]
        assert list(models.create(name, 3).children)[-1] == "head"
    assert models.names("densenet1") == ["densenet121", "densenet161", "densenet169"]
    assert models.names("VGG*_bn") == ["vgg11_bn", "vgg13_bn", "vgg16_bn", "vgg19_bn"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["inception_v3", "densenetblur121d", "regnetv_064"])
def test_a_family_has_a_spec_and_serves_as_a_backbone(name):
    model, x = models.create(name), jax.ShapeDtypeStruct((1, 165, 200, 3), jnp.float32)
    assert models.layer_from_spec(models.layer_to_spec(model)) == model
    unet = decoder.around(model, jax.eval_shape(model.init, jax.random.key(0), x), x, 2)
    weights = jax.eval_shape(unet.init, jax.random.key(0), x)
    assert jax.eval_shape(unet.apply, *weights, x)[0].shape == (1, 165, 200, 2)
    if name == "inception_v3":
        with pytest.raises(JaxcnnError, match="too small for this backbone"):
            jax.eval_shape(unet.apply, *weights, np.zeros((1, 128, 128, 3), np.float32))


def test_names_ignore_case_and_separators():
    assert models.create("ResNet-18") == models.create("resnet18")
    assert models.create("MobileNetV2") == models.create("mobilenet_v2")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnt18", {}, "Did you mean 'resnet18'"),
        ("convnet", {"width": (8,)}, "Did you mean 'widths'"),
        ("convnet", {"widths": 8}, r"like the defaults, \{'widths': \(32, 64\)"),
        ("convnet", {"dropout": 2}, "from 0 to 1"),
        ("convnet", {"num_classes": 0}, "num_classes=0"),
        ("resnet18", {"depths": (1, 1)}, "as many depths as widths"),
        ("resnet18", {"bottleneck": "no"}, "bottleneck='no'"),
    ],
)
def test_bad_choices_are_named(name, options, message):
    with pytest.raises(JaxcnnError, match=message):
        models.create(name, **options)
