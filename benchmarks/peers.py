"""The same networks in PyTorch."""

import jax
import timm
import torch

from jaxcnn import models, nn
from jaxcnn.models.families.unet import Skip

TIMM_NAMES = {"mobilenet_v2": "mobilenetv2_100"}


def in_torch(name: str, classes: int, shape: tuple[int, ...]) -> torch.nn.Module:
    """timm's own model where it has one, else a translation. Either has our number of parameters."""
    ours = models.create(name, num_classes=classes)
    if timm.is_model(TIMM_NAMES.get(name, name)):
        dropout = getattr(ours.children.get("dropout"), "rate", 0)
        model = timm.create_model(TIMM_NAMES.get(name, name), num_classes=classes, drop_rate=dropout)
    else:
        model = _translate(ours)
        model(torch.zeros(2, shape[-1], *shape[1:-1]))  # lazy layers find their sizes
    params, _ = jax.eval_shape(lambda: ours.init(jax.random.key(0), shape))
    assert sum(p.numel() for p in model.parameters()) == sum(p.size for p in jax.tree.leaves(params))
    return model


class _Join(torch.nn.Module):
    def __init__(self, join, body, shortcut):
        super().__init__()
        self.join, self.body, self.shortcut = join, body, shortcut

    def forward(self, x):
        return self.join(self.body(x), self.shortcut(x))


def _translate(layer: nn.Layer | None) -> torch.nn.Module:
    match layer:
        case None:
            return torch.nn.Identity()
        case nn.Sequential():
            return torch.nn.Sequential(*map(_translate, layer.children.values()))
        case nn.Residual():
            return _Join(torch.add, _translate(layer.body), _translate(layer.shortcut))
        case Skip():
            return _Join(lambda y, x: torch.cat([x, y], 1), _translate(layer.body), _translate(None))
        case nn.ConvTranspose():
            return torch.nn.LazyConvTranspose2d(layer.features, layer.window, layer.stride)
        case nn.Conv():
            padding = {"same": layer.window // 2, "valid": 0}.get(layer.padding, layer.padding)
            return torch.nn.LazyConv2d(
                layer.features, layer.window, layer.stride, padding, bias=layer.use_bias
            )
        case nn.Dense():
            return torch.nn.LazyLinear(layer.features)
        case nn.BatchNorm():
            return torch.nn.LazyBatchNorm2d()
        case nn.MaxPool():
            return torch.nn.MaxPool2d(layer.window, layer.stride, ceil_mode=layer.ceil_mode)
        case nn.GlobalAvgPool():
            return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        case nn.Dropout():
            return torch.nn.Dropout(layer.rate)
        case nn.ReLU():
            return torch.nn.ReLU(inplace=True)
        case nn.Flatten():
            return torch.nn.Flatten()
    raise NotImplementedError(layer)
