"""timm's checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxcnn import nn
from jaxcnn.data import Preprocessing, Task
from jaxcnn.errors import JaxcnnError, unknown
from jaxcnn.models.exchange.source import Renames, Source, class_names, next_stage
from jaxcnn.models.registry import create

_RESNET: Renames = (
    (r"^(conv|bn)1\.", r"stem.\1."),
    (r"^layer(\d+)\.", r"stage\1.block"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
    (r"\.bn", ".norm"),
    (r"^fc\.", "head."),
)
_INVERTED_RESIDUAL: Renames = (
    (r"^conv_stem", "stem.conv"),
    (r"^bn1", "stem.norm"),
    (r"^conv_head", "top.conv"),
    (r"^bn2", "top.norm"),
    # The first stage has no expanding convolution, so timm's numbers there are one behind.
    (r"^(blocks\.0\.\d+)\.bn(\d)", lambda match: f"{match[1]}.bn{int(match[2]) + 1}"),
    (r"^(blocks\.0\.\d+)\.conv_pw\.", r"\1.conv3."),
    (r"^blocks\.(\d+)\.(?=\d)", next_stage),
    (r"^(stage\d+)\.", r"\1.block"),
    (r"conv_pw\.", "conv1."),
    (r"conv_dw\.", "conv2."),
    (r"conv_pwl\.", "conv3."),
    (r"\.bn", ".norm"),
    (r"\.se\.conv_", ".excite."),
    (r"^classifier", "head"),
)
_MOBILENET_V3: Renames = (
    (r"^blocks\.5\.0\.conv\.", "top.conv."),
    (r"^blocks\.5\.0\.bn1", "top.norm"),
    (r"^conv_head", "hidden"),
    *_INVERTED_RESIDUAL,
)
_CONVNEXT: Renames = (
    (r"^stem\.0", "stem.conv"),
    (r"^stem\.1", "stem.norm"),
    (r"^stages\.(\d+)\.", next_stage),
    (r"downsample\.0", "norm"),
    (r"downsample\.1", "conv"),
    (r"blocks\.", "block"),
    (r"conv_dw", "conv1"),
    (r"mlp\.fc1", "conv2"),
    (r"mlp\.fc2", "conv3"),
    (r"gamma$", "gain.scale"),
    (r"^head\.norm", "norm"),
    (r"^head\.fc", "head"),
)


def _vgg(*depths: int) -> tuple[str, dict[str, Any], Renames]:
    renames = [(r"^pre_logits\.fc1", "hidden.conv0"), (r"^pre_logits\.fc2", "hidden.conv1"), (r"\.fc\.", ".")]
    for stage, depth in enumerate(depths):
        for conv in range(depth):  # timm counts each convolution, ReLU and pool in one list
            index = 2 * (sum(depths[:stage]) + conv) + stage
            renames.append((rf"^features\.{index}\.", f"stage{stage + 1}.conv{conv}."))
    return "vgg11", {"depths": depths}, renames


# timm's name: our model, its options, and how the weights are renamed.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any], Renames]] = {
    "convnext_tiny": ("convnext_tiny", {}, _CONVNEXT),
    "convnext_small": ("convnext_tiny", {"depths": (3, 3, 27, 3)}, _CONVNEXT),
    "convnext_base": ("convnext_tiny", {"depths": (3, 3, 27, 3), "widths": (128, 256, 512, 1024)}, _CONVNEXT),
    "efficientnet_b0": ("efficientnet_b0", {}, _INVERTED_RESIDUAL),
    "mobilenetv2_050": ("mobilenet_v2", {"width": 0.5}, _INVERTED_RESIDUAL),
    "mobilenetv2_100": ("mobilenet_v2", {}, _INVERTED_RESIDUAL),
    "mobilenetv2_140": ("mobilenet_v2", {"width": 1.4}, _INVERTED_RESIDUAL),
    "mobilenetv3_small_050": ("mobilenet_v3_small", {"width": 0.5}, _MOBILENET_V3),
    "mobilenetv3_small_075": ("mobilenet_v3_small", {"width": 0.75}, _MOBILENET_V3),
    "mobilenetv3_small_100": ("mobilenet_v3_small", {}, _MOBILENET_V3),
    "resnet18": ("resnet18", {"stem_width": 64}, _RESNET),
    "resnet34": ("resnet34", {"stem_width": 64}, _RESNET),
    "resnet50": ("resnet50", {"stem_width": 64}, _RESNET),
    "resnet101": ("resnet50", {"stem_width": 64, "depths": (3, 4, 23, 3)}, _RESNET),
    "resnet152": ("resnet50", {"stem_width": 64, "depths": (3, 8, 36, 3)}, _RESNET),
    "vgg11": _vgg(1, 1, 2, 2, 2),
    "vgg13": _vgg(2, 2, 2, 2, 2),
    "vgg16": _vgg(2, 2, 3, 3, 3),
    "vgg19": _vgg(2, 2, 4, 4, 4),
}
_OPTIONS = {"layers": "depths", "channels": "widths", "depths": "depths", "dims": "widths"}


def describe(config: Mapping[str, Any], weights: Callable[[], Mapping[str, Any]]) -> Source:
    """What a timm `config.json` says. `weights` downloads them, so it is called after the checks."""
    settings = {**config.get("pretrained_cfg", {}), **config}  # older files have one level only
    arguments = settings.get("model_args") or {}
    architecture = config["architecture"].partition(".")[0]
    if architecture not in ARCHITECTURES:
        raise unknown("timm architecture", architecture, ARCHITECTURES)
    name, options, renames = ARCHITECTURES[architecture]
    for key, value in {"global_pool": settings.get("global_pool", "avg"), **arguments}.items():
        if key in _OPTIONS:
            options = {**options, _OPTIONS[key]: value}
        elif not _is_harmless(key, value):  # the weights might still fit, and give wrong answers
            raise JaxcnnError(
                f"this {architecture} has {key}={value!r}, which jaxcnn's does not. Use another."
            )

    count = settings.get("num_classes", 1000)
    model = create(name, count or 1, **options)
    if momentum := arguments.get("bn_momentum"):  # PyTorch's is the share of the new batch
        norm = nn.BatchNorm(decay=1 - momentum)
        model = cast(
            nn.Sequential, nn.map_layers(lambda _, old: norm if old == nn.BatchNorm() else old, model)
        )
    labels = settings.get("label_names") or settings.get("labels")
    descriptions = settings.get("label_descriptions") or {}
    classes = tuple(str(descriptions.get(label, label)) for label in class_names(count, labels))

    # Older timm wrote the original's input size for a fine-tune with other channels, so ask the weights.
    channels, *size = settings.get("input_size", (3, 224, 224))
    first = weights().get(f"{settings.get('first_conv')}.weight")
    channels = arguments.get("in_chans", channels) if first is None else first.shape[1]
    mean, std = settings.get("mean", (0.485, 0.456, 0.406)), settings.get("std", (0.229, 0.224, 0.225))
    mean, std = (v if len(v) == channels else (sum(v) / len(v),) for v in (mean, std))  # as timm does
    preprocessing = Preprocessing(
        (*size, channels),
        mean,
        std,
        crop_pct=settings.get("crop_pct") or 0.875,
        crop_mode=settings.get("crop_mode") or "center",
        interpolation=settings.get("interpolation") or "bicubic",
    )
    # One output is a score: a softmax would turn it into 1 for every image.
    task = Task("classification", classes) if count > 1 else Task("regression")
    return Source(model if count else model[:-1], renames, task, preprocessing)


def _is_harmless(key: str, value: Any) -> bool:
    in_training = key.startswith("drop_") or key in ("bn_momentum", "zero_init_last", "head_init_scale")
    return (
        in_training
        or key in ("num_classes", "in_chans", "img_size")
        or (key, value) == ("global_pool", "avg")
    )
