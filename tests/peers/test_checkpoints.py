"""Full-size checkpoints against timm and transformers themselves. They need both, and some need the hub."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors
import timm
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from timm.models._hub import save_for_hf
from timm.models._manipulate import reinit_non_persistent_buffers

import jaxcnn
from jaxcnn.models.exchange import to_timm
from jaxcnn.models.exchange.from_timm import ARCHITECTURES

MODULES = "resnet", "efficientnet", "mobilenetv3", "convnext", "regnet", "densenet", "vgg", "inception_v3"
HUB = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b3.ra2_in1k",
    "timm/tf_efficientnetv2_s.in21k_ft_in1k",
    "timm/densenet121.ra_in1k",
    "timm/convnext_tiny.fb_in1k",
    "microsoft/resnet-50",
]


def assert_same_logits(trained, x, expected):
    logits, _ = jax.jit(trained.model.apply)(trained.params, trained.state, x)
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"relative error {error:.1e} at {x.shape}")
    assert error < 1e-4


def randomised(architecture, x, **arguments):
    """timm's model with random weights, and random statistics of the size that keeps any depth in range."""
    with torch.device("meta"):
        model = timm.create_model(architecture, **arguments)
    model.to_empty(device="cpu").eval().requires_grad_(False)
    reinit_non_persistent_buffers(model)
    torch.manual_seed(0)
    for name, weights in model.named_parameters():
        if weights.ndim > 1:
            weights.uniform_(-1, 1).mul_((6 / weights[0].numel()) ** 0.5)
        else:
            weights.uniform_(*(-0.2, 0.2) if name.endswith("bias") else (0.6, 1.2))

    def draw_statistics(norm, inputs):
        power = inputs[0].square().mean()
        norm.running_mean.uniform_(-0.3, 0.3).mul_(power.sqrt())
        norm.running_var.uniform_(0.7, 1.4).mul_(power)
        norm.num_batches_tracked.zero_()

    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(draw_statistics) for norm in norms]
    logits = in_torch(model, x)
    for hook in hooks:
        hook.remove()
    return model, logits


def in_torch(model, x):
    with torch.no_grad():
        output = model.eval()(torch.from_numpy(np.array(x)).permute(0, 3, 1, 2))
    return getattr(output, "logits", output).numpy()


def images_for(architecture, channels):
    size = 45, 71  # after the stem, one side is odd and one even, which "same" pads differently
    if "aa" in architecture:
        size = 63, 95  # timm's own anti-aliased blocks need even maps
    elif "inception" in architecture:
        size = 109, 141
    elif "vgg" in architecture:
        size = 45, 261  # one side is too short for the hidden layers, and they slide along the other
    x = np.random.RandomState(0).standard_normal((2, *size, channels))
    x[1] = 2 * np.sin(x[1].cumsum(1) / 4)
    return x.astype(np.float32)


def test_most_of_timms_checkpoints_load_and_the_rest_are_refused_by_name(tmp_path):
    checkpoints = [name for module in MODULES for name in timm.list_models(module=module, pretrained=True)]
    architectures = [name.partition(".")[0] for name in checkpoints]
    known = [name for name in architectures if name in ARCHITECTURES]
    print(f"{len(known)} of {len(checkpoints)} checkpoints, in {len(set(known))} architectures")
    assert len(known) >= 440
    for name in set(architectures) - set(known):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
        with pytest.raises(jaxcnn.JaxcnnError, match=f"timm's {name} .* does not build it"):
            jaxcnn.pretrained(tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_fine_tune_of_each_architecture(architecture, tmp_path):
    x = images_for(architecture, 2)
    arguments = {"bn_eps": 1e-3} if architecture == "fbnetc_100" else {}  # timm sets it when it loads weights
    model, expected = randomised(architecture, x, num_classes=3, in_chans=2, **arguments)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3 * np.abs(expected).max()  # the input matters
    save_for_hf(model, tmp_path, {"label_names": ["x", "y", "z"]}, safe_serialization=True)
    shapes = {name: list(weights.shape) for name, weights in model.state_dict().items()}
    del model  # the largest has 5 GB of weights
    trained = jaxcnn.pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert trained.classes == ("x", "y", "z")
    assert_same_logits(trained, x, expected)
    jax.clear_caches()

    if sum(map(math.prod, shapes.values())) < 10**8:
        to_timm.write(trained, tmp_path)
        with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
            assert {name: file.get_slice(name).get_shape() for name in file.offset_keys()} == shapes
        (tmp_path / "model.safetensors").unlink()
        written = json.loads((tmp_path / "config.json").read_text())["architecture"]
        assert written == architecture.removesuffix("_pruned")


@pytest.mark.parametrize(
    ("architecture", "channels"),
    [
        *[("resnet18", 3), ("ecaresnet26t", 1), ("tf_efficientnetv2_b0", 5), ("mobilenetv3_small_050", 3)],
        *[("mobilenetv4_conv_small", 1), ("convnextv2_atto", 4), ("convnext_tiny", 3), ("regnety_002", 1)],
        *[("densenet121", 3), ("vgg11_bn", 3), ("inception_v3", 2), ("fbnetc_100", 3)],
    ],
)
def test_timm_adapts_a_stem_alike_and_loads_our_fine_tune(architecture, channels, tmp_path):
    model, _ = randomised(architecture, images_for(architecture, 3))
    save_for_hf(model, tmp_path / "source", safe_serialization=True)
    source, x = f"local-dir:{tmp_path / 'source'}", images_for(architecture, channels)
    trained = jaxcnn.pretrained(tmp_path / "source", channels=channels, size=(96, 128))
    assert_same_logits(trained, x, in_torch(timm.create_model(source, pretrained=True, in_chans=channels), x))

    trained.with_head(["cat", "dog"]).save(tmp_path / "ours")
    tuned = jaxcnn.load(tmp_path / "ours")
    to_timm.write(tuned, tmp_path / "theirs")
    model = timm.create_model(f"local-dir:{tmp_path / 'theirs'}", pretrained=True)
    assert_same_logits(tuned, x, in_torch(model, x))
    assert model.pretrained_cfg["label_names"] == ["cat", "dog"]
    assert timm.data.resolve_model_data_config(model)["input_size"] == (channels, 96, 128)
    if channels in (1, 3):
        assert_same_pixels(tuned, transform_of(model), tmp_path, "L" if channels == 1 else "RGB")
    shutil.rmtree(tmp_path)


def test_timm_gives_a_regressions_values_in_the_users_units(tmp_path):
    x = images_for("resnet10t", 3)
    save_for_hf(randomised("resnet10t", x)[0], tmp_path, safe_serialization=True)
    task = jaxcnn.data.Task("regression", ["metres", "kilos"], mean=[9, -2], std=[5, 0.5])
    trained = jaxcnn.pretrained(tmp_path).with_head(task).with_preprocessing(normalised_floats=True)
    to_timm.write(trained, tmp_path)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    np.testing.assert_allclose(in_torch(model, x), trained.logits(x), rtol=1e-4)


def transform_of(model, **options):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model, **options))


def assert_same_pixels(trained, transform, folder, mode="RGB"):
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert(mode)
    photo.resize((1920, 1080)).save(path := folder / "wide.png")  # a crop's margins are odd at this size
    ours = trained.preprocessing.normalise(trained.preprocessing.prepare(path))[0]
    np.testing.assert_allclose(ours, np.moveaxis(np.asarray(transform(Image.open(path))), 0, -1), atol=1e-5)


@pytest.mark.parametrize("source", HUB)
def test_hub_models_and_their_preprocessing(source, tmp_path):
    trained = jaxcnn.pretrained(source)
    if source.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{source}", pretrained=True)
        assert_same_pixels(trained, transform_of(model), tmp_path)
        larger = jaxcnn.pretrained(source, revision="main", size="test")
        assert_same_pixels(larger, transform_of(model, use_test_size=True), tmp_path)
    else:
        model = transformers.ResNetForImageClassification.from_pretrained(source)
        processor = transformers.ConvNextImageProcessorPil.from_pretrained(source)
        assert_same_pixels(trained, lambda image: processor(image).pixel_values[0], tmp_path)
    x = np.random.RandomState(0).standard_normal((1, 97, 150, 3)).astype(np.float32)
    assert_same_logits(trained, x, in_torch(model, x))
