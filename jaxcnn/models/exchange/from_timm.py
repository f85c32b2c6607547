"""timm's checkpoints."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxcnn import nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.channels import for_channels
from jaxcnn.models.exchange.source import Source, class_names
from jaxcnn.models.families import FAMILIES
from jaxcnn.models.registry import LISTING, create

ARCHITECTURES = {
    name: family.timm for family in FAMILIES.values() if family.timm for name in family.timm.variants
}
# What sets apart the architectures of these families that jaxcnn leaves out, by a part of their names.
_LEFT_OUT = {
    "_pruned": "is pruned to irregular widths",
    "efficientnet_cc_": "has conditional convolutions",
    "mobilenetv4_hybrid": "has attention blocks",
    "gc_efficientnet": "has global context blocks",
    "mixnet_": "mixes windows within a convolution",
    "efficientnet_x_": "has space-to-depth blocks",
    "efficientnet_h_": "has space-to-depth blocks",
    "mobilenet_edgetpu": "has grouped fused blocks",
    "_rms": "has RMS norms",
    "test_": "exists for timm's own tests",
}


def describe(
    config: Mapping[str, Any], weights: Callable[[], Mapping[str, Any]], test_size: bool = False
) -> Source:
    """What a timm `config.json` says. `weights` downloads them, so it is called after the checks."""
    settings = {**config.get("pretrained_cfg", {}), **config}  # older files have one level only
    arguments = settings.get("model_args") or {}
    architecture = config["architecture"].partition(".")[0]
    if architecture not in ARCHITECTURES:
        raise _refusal(architecture)
    timm = ARCHITECTURES[architecture]
    options = dict(timm.options)
    for key, value in {"global_pool": settings.get("global_pool", "avg"), **arguments}.items():
        if key in timm.arguments:
            options[timm.arguments[key]] = value
        elif not _is_harmless(key, value):  # the weights might still fit, and give wrong answers
            raise JaxcnnError(
                f"this {architecture} has {key}={value!r}, which jaxcnn's does not. Use another."
            )

    count = settings.get("num_classes", 1000)
    model = create(architecture, count or 1, **options)
    if momentum := arguments.get("bn_momentum"):  # PyTorch's is the share of the new batch

        def with_decay(_: str, layer: nn.Layer) -> nn.Layer:
            return (
                dataclasses.replace(layer, decay=1 - momentum) if isinstance(layer, nn.BatchNorm) else layer
            )

        model = cast(nn.Sequential, nn.map_layers(with_decay, model))
    labels = settings.get("label_names") or settings.get("labels")
    descriptions = settings.get("label_descriptions") or {}
    classes = tuple(str(descriptions.get(label, label)) for label in class_names(count, labels))

    if test_size:
        settings |= {
            key: settings[f"test_{key}"] for key in ("input_size", "crop_pct") if settings.get(f"test_{key}")
        }
    # Older timm wrote the original's input size for a fine-tune with other channels, so ask the weights.
    channels, *size = settings.get("input_size", (3, 224, 224))
    first = weights().get(f"{settings.get('first_conv')}.weight")
    channels = arguments.get("in_chans", channels) if first is None else first.shape[1]
    mean, std = settings.get("mean", (0.485, 0.456, 0.406)), settings.get("std", (0.229, 0.224, 0.225))
    preprocessing = Preprocessing(
        (*size, channels),
        for_channels(mean, channels),
        for_channels(std, channels),
        crop_pct=settings.get("crop_pct") or 0.875,
        crop_mode=settings.get("crop_mode") or "center",
        interpolation=settings.get("interpolation") or "bicubic",
    )
    # One output is a score: a softmax would turn it into 1 for every image.
    kind = settings.get("jaxcnn_task", "classification" if count > 1 else "regression")
    task = Task("regression") if kind == "regression" or not count else Task(kind, classes)
    return Source(model if count else model[:-1], timm.module, task, preprocessing, timm.unused)


def _refusal(architecture: str) -> JaxcnnError:
    for part, reason in _LEFT_OUT.items():
        if part in architecture:
            return JaxcnnError(
                f"timm's {architecture} {reason}, and jaxcnn does not build it. "
                "Use another; `jaxcnn models` and models.names() list them."
            )
    return unknown("timm architecture", architecture, ARCHITECTURES, LISTING)


def _is_harmless(key: str, value: Any) -> bool:
    in_training = key.startswith("drop_") or key in ("bn_momentum", "zero_init_last", "head_init_scale")
    return (
        in_training
        or key in ("num_classes", "in_chans", "img_size", "aux_logits")
        or (key, value) == ("global_pool", "avg")
    )
