"""Small checkpoints of timm and transformers, and the logits that those libraries give for them.

The weights follow from their names, so `sources.json.gz` holds only configs, shapes and logits.
`python -m tests.models.sources` records it again, and needs torch, timm and transformers.
"""

import gzip
import json
import math
import tempfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

RECORD = Path(__file__).with_name("sources.json.gz")
TIMM = {
    "resnet18": {"layers": (1, 2, 1, 1), "channels": (8, 8, 16, 16), "in_chans": 1},
    "resnet50": {"layers": (2, 1, 1, 1), "channels": (4, 4, 8, 8)},
    "mobilenetv2_050": {},
    "mobilenetv3_small_050": {"in_chans": 4},
    "efficientnet_b0": {},
    "convnext_tiny": {"depths": (1, 1, 2, 1), "dims": (8, 8, 16, 16)},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
    "densenetblur121d": {"block_config": (2, 1), "growth_rate": 4},
    "ecaresnet26t": {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8)},
    "tf_mobilenetv3_small_minimal_100": {},
    "mobilenetv4_conv_small_050": {},
    "regnety_002": {},
}
SMALL_VGG = {"widths": (4, 8, 8, 8, 8), "hidden": 16}


def images(channels):
    noise = np.random.RandomState(0).standard_normal((2, 34, 67, channels))
    return (noise * np.reshape([1, 3], (2, 1, 1, 1))).astype(np.float32)


def tensor(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    if len(shape) > 1:
        return random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
    low, high = (-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.6, 1.2)
    if name.endswith("se.conv_expand.bias"):  # sixteen half-shut gates would let no signal through
        low, high = 0.5, 2.5
    return random.uniform(low, high, shape).astype(np.float32)


def recorded():
    return json.loads(gzip.decompress(RECORD.read_bytes()))


def write(folder, case, tensors=None):
    """Write a recorded case as its library would."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in case["files"].items():
        (folder / name).write_text(json.dumps(content))
    tensors = tensors or {name: tensor(name, shape) for name, shape in case["shapes"].items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def run_in_torch(model, x):
    """Give a PyTorch model the weights that follow from their names, and return its logits."""
    import torch

    weights = model.state_dict()
    model.load_state_dict({name: torch.from_numpy(tensor(name, w.shape)) for name, w in weights.items()})
    with torch.no_grad():
        output = model.eval()(torch.from_numpy(x).permute(0, 3, 1, 2))
    return getattr(output, "logits", output).numpy()


def record():
    import timm
    import transformers
    from timm.models._hub import save_for_hf

    def case(model, channels=3):
        logits = run_in_torch(model, images(channels))
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(model, transformers.PreTrainedModel):
                model.save_pretrained(folder)
                transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)
            else:
                save_for_hf(model, folder, safe_serialization=True)
            files = {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}
        shapes = {name: list(weights.shape) for name, weights in model.state_dict().items()}
        return {"files": files, "shapes": shapes, "logits": logits.tolist()}

    cases = {
        name: case(timm.create_model(name, num_classes=5, **options), options.get("in_chans", 3))
        for name, options in TIMM.items()
    }
    vgg = timm.create_model("vgg11", num_classes=5)
    vgg.features = timm.models.vgg.VGG([4, "M", 8, "M", *[8, 8, "M"] * 3]).features
    vgg.pre_logits, vgg.head = timm.models.vgg.ConvMlp(8, 16), timm.layers.ClassifierHead(16, 5)
    cases["vgg11"] = case(vgg)
    for kind in ("basic", "bottleneck"):
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type=kind, num_labels=5
        )
        cases[f"transformers_{kind}"] = case(transformers.ResNetForImageClassification(config))
    RECORD.write_bytes(gzip.compress(json.dumps(cases).encode(), mtime=0))


if __name__ == "__main__":
    record()
