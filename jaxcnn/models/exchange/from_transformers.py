"""The ResNet of the transformers library."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcnn import nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.exchange.source import Source, class_names
from jaxcnn.models.families.family import number
from jaxcnn.models.families.resnet import resnet

_FIXED = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}
_PILLOW_FILTERS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"


def check(config: Mapping[str, Any]) -> None:
    """Refuse a model that ours would not equal."""
    if config["model_type"] != "resnet":
        raise unknown("transformers architecture", config["model_type"], ["resnet"])
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise JaxcnnError(f"this ResNet has {key}={config[key]!r}, which jaxcnn's does not. Use another.")


def describe(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Source:
    """What `config.json` and `preprocessor_config.json` say, with the library's defaults for the rest."""
    labels = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    unnamed = all(name == f"LABEL_{index}" for index, name in labels.items())
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    model = resnet(
        len(labels),
        depths=config.get("depths", (3, 4, 6, 3)),
        widths=[
            size // (4 if bottleneck else 1) for size in config.get("hidden_sizes", (256, 512, 1024, 2048))
        ],
        bottleneck=bottleneck,
        stem_width=config.get("embedding_size", 64),
    )
    classes = class_names(len(labels), None if unnamed else labels)
    headless = config.get("architectures") == ["ResNetModel"]
    if config.get("problem_type") == "multi_label_classification" and not headless:
        task = Task("multilabel", classes)
    elif headless or len(labels) == 1 or config.get("problem_type") == "regression":
        task = Task("regression")
    else:
        task = Task("classification", classes)
    preprocessing = _preprocessing(processor, config.get("num_channels", 3))
    return Source(model[:-1] if headless else model, _module, task, preprocessing)


def _module(model: nn.Sequential, path: Sequence[str]) -> str:
    match path:
        case ["head"]:
            return "classifier.1"
        case ["stem", _]:
            unit = "embedder.embedder"
        case [stage, block, inner, *_]:
            part = inner if inner == "shortcut" else f"layer.{number(inner) - 1}"
            unit = f"encoder.stages.{number(stage) - 1}.layers.{number(block)}.{part}"
    kind = "convolution" if path[-1].startswith("conv") else "normalization"
    return f"{'resnet.' * ('head' in model.children)}{unit}.{kind}"


def _preprocessing(processor: Mapping[str, Any], channels: int) -> Preprocessing:
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or "ConvNext"
    if not kind.startswith("ConvNext"):
        raise JaxcnnError(f"this ResNet's images go through a {kind}, and jaxcnn follows only ConvNext's.")
    size = processor.get("size", 384)
    size = size["shortest_edge"] if isinstance(size, Mapping) else size
    cropped, normalised = size < 384, processor.get("do_normalize", True)
    return Preprocessing(
        (size, size, channels),
        mean=processor.get("image_mean", (0.5,)) if normalised else (0.0,),
        std=processor.get("image_std", (0.5,)) if normalised else (1.0,),
        white=1 / processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0,
        crop_pct=(processor.get("crop_pct") or 0.875) if cropped else 1.0,
        crop_mode="center" if cropped else "squash",
        interpolation=_PILLOW_FILTERS[processor.get("resample", 3)],
        crop_rounding="floor",
    )
