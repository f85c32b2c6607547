"""Full-size checkpoints against timm and transformers themselves. They need both, and some need the hub."""

import jax
import numpy as np
import pytest
import timm
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

import jaxcnn
from jaxcnn.models.exchange.from_timm import ARCHITECTURES
from tests.models import sources

HUB = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_tiny.fb_in1k",
    "microsoft/resnet-50",
]


def assert_same_logits(trained, x, expected):
    logits, _ = jax.jit(trained.model.apply)(trained.params, trained.state, x)
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"relative error {error:.1e} at {x.shape}")
    assert error < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_fine_tune_of_each_architecture(architecture, tmp_path):
    model = timm.create_model(architecture, num_classes=3, in_chans=2)
    # VGG's hidden layers meet one side that is too short for them, and one that they slide along.
    x = np.random.RandomState(0).standard_normal((1, 45, 260 if "vgg" in architecture else 70, 2))
    expected = sources.run_in_torch(model, x.astype(np.float32))
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["x", "y", "z"]}, safe_serialization=True)
    trained = jaxcnn.pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert trained.classes == ("x", "y", "z")
    assert_same_logits(trained, x.astype(np.float32), expected)


@pytest.mark.parametrize("source", HUB)
def test_hub_models_and_their_preprocessing(source, tmp_path):
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    photo.resize((1920, 1080)).save(path := tmp_path / "wide.png")  # a crop's margins are odd at this size
    trained = jaxcnn.pretrained(source)
    if source.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open(path))
    else:
        model = transformers.ResNetForImageClassification.from_pretrained(source).eval()
        pixels = transformers.ConvNextImageProcessorPil.from_pretrained(source)(
            Image.open(path)
        ).pixel_values[0]
    ours = trained.preprocessing.normalise(trained.preprocessing.prepare(path))[0]
    np.testing.assert_allclose(ours, np.moveaxis(np.asarray(pixels), 0, -1), atol=1e-5)

    x = np.random.RandomState(0).standard_normal((1, 97, 150, 3)).astype(np.float32)
    with torch.no_grad():
        output = model(torch.from_numpy(x).permute(0, 3, 1, 2))
    assert_same_logits(trained, x, getattr(output, "logits", output).numpy())
