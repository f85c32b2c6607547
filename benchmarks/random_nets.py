"""Whole networks drawn from a seed, so that nothing can have been tuned for them."""

import random

from jaxcnn import nn
from jaxcnn.models.families.unet import Skip

KINDS = ["plain", "separable", "grouped", "dense", "decoder", "1d", "3d"]
WIDTHS = [16, 20, 24, 32, 40, 50]
SIDES = {1: [256, 500, 1000, 2048], 2: [28, 32, 48, 64, 96], 3: [16, 20, 24]}
CELLS = 2**16  # in a batch, at most


def names(seed: int, count: int) -> list[str]:
    """Names such as "grouped-17", each of which `draw` turns into the same net every time."""
    return [f"{KINDS[i % len(KINDS)]}-{seed + i // len(KINDS)}" for i in range(count)]


def draw(name: str) -> tuple[nn.Sequential, tuple[int, ...], int]:
    """The model, its batch's shape and the number of classes."""
    kind, chance = name.partition("-")[0], random.Random(name)
    rank = {"1d": 1, "3d": 3}.get(kind, 2)
    side, classes = chance.choice(SIDES[rank]), chance.choice([2, 5, 10, 37])
    batch = max(size for size in (4, 8, 16, 32, 64, 128) if size * side**rank <= CELLS)
    shape = batch, *[side] * rank, chance.choice([1, 3, 4])
    activation = chance.choice([nn.ReLU, nn.ReLU, nn.SiLU, nn.LeakyReLU])()
    window = chance.choice({1: [3, 5, 9], 2: [3, 3, 3, 5], 3: [3]}[rank])
    has_norm = kind != "plain" or chance.random() < 0.7
    first, growth, repeats = chance.choice(WIDTHS), chance.choice([1.5, 2]), chance.randint(1, 3)
    widths = [2 * round(first * growth**level / 2) for level in range(3)]

    def conv(width: int, window: int, **settings: int) -> nn.Sequential:
        layer = nn.Conv(width, window, padding=window // 2, use_bias=not has_norm, **settings)
        return nn.Sequential(layer, *[nn.BatchNorm()] * has_norm, activation)

    def block(width: int) -> nn.Layer:
        match kind:
            case "separable":
                return nn.Sequential(conv(width, window, groups=width), conv(width, 1))
            case "grouped":
                groups = chance.choice([groups for groups in range(2, 11) if width % groups == 0])
                return nn.Residual(nn.Sequential(conv(width, window, groups=groups), conv(width, 1)))
            case "dense":
                return nn.Concat(nn.Identity(), nn.Sequential(conv(2 * first, 1), conv(first // 2, window)))
        return conv(width, window)

    def stage(width: int) -> list[nn.Layer]:
        return [block(width) for _ in range(repeats)]

    def halve(width: int) -> list[nn.Layer]:
        if chance.random() < 0.3:
            return [conv(width, 3, stride=2)]
        pool = chance.choice([nn.MaxPool, nn.AvgPool])(2)
        return [pool, conv(width, 1 if kind in ("separable", "grouped", "dense") else window)]

    def decode(width: int, *deeper: int) -> list[nn.Layer]:
        if not deeper:
            return stage(width)
        double = chance.choice([[nn.ConvTranspose(width, 2, stride=2)], [nn.Upsample(2), conv(width, 3)]])
        inner = nn.Sequential(*halve(deeper[0]), *decode(*deeper), *double)
        return [*stage(width), Skip(inner), conv(width, 3)]

    if kind == "decoder":
        layers = [*decode(*widths), nn.Conv(classes, 1)]
    else:
        deeper = [layer for width in widths[1:] for layer in (*halve(width), *stage(width))]
        layers = [*stage(first), *deeper, nn.GlobalAvgPool(), nn.Dense(classes)]
    return nn.Sequential(conv(first, window), *layers), shape, classes
