"""The same networks in PyTorch."""

import jax
import numpy as np
import timm
import torch

from benchmarks.steps import KEY, batch_for, network
from jaxcnn import models, nn
from jaxcnn.models.families.unet import Skip

TIMM_NAMES = {"mobilenet_v2": "mobilenetv2_100", "mobilenet_v3_small": "mobilenetv3_small_100"}


def in_timm() -> list[str]:
    """Our models that timm has too."""
    return [name for name in models.names() if timm.is_model(TIMM_NAMES.get(name, name))]


def channels_first(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x).movedim(-1, 1)


def in_torch(name: str) -> torch.nn.Module:
    """timm's own model where it has one, else a translation. Either has our number of parameters."""
    ours, shape, classes, _ = network(name)
    if name in in_timm():
        dropout = getattr(ours.children.get("dropout"), "rate", 0)
        model = timm.create_model(TIMM_NAMES.get(name, name), num_classes=classes, drop_rate=dropout)
    else:
        model = _translate(ours, len(shape) - 2)
        model(channels_first(batch_for(name, 2)[0]))  # lazy layers find their sizes
    params, _ = jax.eval_shape(lambda: ours.init(KEY, shape))
    assert sum(p.numel() for p in model.parameters()) == sum(p.size for p in jax.tree.leaves(params))
    return model


class _Join(torch.nn.Module):
    def __init__(self, join, branches):
        super().__init__()
        self.join, self.branches = join, torch.nn.ModuleList(branches)

    def forward(self, x):
        return self.join(*[branch(x) for branch in self.branches])


def _concatenate(*parts):
    return torch.cat(parts, 1)


def _translate(layer: nn.Layer | None, rank: int) -> torch.nn.Module:
    def each(*layers):
        return [_translate(layer, rank) for layer in layers]

    def spatial(name):
        return getattr(torch.nn, f"{name}{rank}d")

    match layer:
        case None | nn.Identity():
            return torch.nn.Identity()
        case nn.Sequential():
            return torch.nn.Sequential(*each(*layer.children.values()))
        case nn.Residual():
            return _Join(torch.add, each(layer.body, layer.shortcut))
        case Skip():
            return _Join(_concatenate, each(None, layer.body))
        case nn.Concat():
            return _Join(_concatenate, each(*layer.children.values()))
        case nn.ConvTranspose():
            return spatial("LazyConvTranspose")(layer.features, layer.window, layer.stride)
        case nn.Conv():
            padding = {"same": layer.window // 2, "valid": 0}.get(layer.padding, layer.padding)
            return spatial("LazyConv")(
                layer.features, layer.window, layer.stride, padding, groups=layer.groups, bias=layer.use_bias
            )
        case nn.Dense():
            return torch.nn.LazyLinear(layer.features)
        case nn.BatchNorm():
            return spatial("LazyBatchNorm")()
        case nn.MaxPool() | nn.AvgPool():
            return spatial(type(layer).__name__)(layer.window, layer.stride, ceil_mode=layer.ceil_mode)
        case nn.GlobalAvgPool():
            return torch.nn.Sequential(spatial("AdaptiveAvgPool")(1), torch.nn.Flatten())
        case nn.Upsample():
            return torch.nn.Upsample(scale_factor=layer.factor)
        case nn.Dropout():
            return torch.nn.Dropout(layer.rate)
        case nn.ReLU() | nn.SiLU() | nn.LeakyReLU():
            return getattr(torch.nn, type(layer).__name__)(inplace=True)
        case nn.Flatten():
            return torch.nn.Flatten()
    raise NotImplementedError(f"timm has no such model, and {type(layer).__name__} has no translation")
