"""Single convolutions and pools of random, realistic shapes: forward and backward."""

import functools
import inspect
import math
import random
from collections.abc import Iterable

import jax
import numpy as np
import torch
from jax import lax

from benchmarks.timing import Contenders, Table, interleave
from jaxcnn import ops

KINDS = ["3×3"] * 4 + ["1×1", "depthwise"] * 2
KINDS += [
    "first",
    "strided",
    "large",
    "dilated",
    "grouped",
    "transposed",
    "1-D",
    "3-D",
    "max pool",
    "avg pool",
]
WIDTHS = [16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512]
# Cases that suit PyTorch, as the arguments of `contenders`.
HARD = [
    ("depthwise forward", (1, 124, 124, 256), 256, 3, 1, 1, 256),
    ("dilated", (4, 65, 65, 256), 128, 3, 1, 36, 1),
    ("transposed", (64, 16, 16, 128), 64, 4, 2, 1, 1),
    ("large", (8, 19, 19, 128), 16, 7, 1, 1, 1),
    ("avg pool", (16, 7, 7, 512), 512, 2, 2, 1, 512),
    ("depthwise", (8, 16, 16, 384), 384, 3, 1, 1, 384),
]


def draw(kind: str, chance: random.Random) -> dict:
    """Settings of this kind that hold a layer's usual amount of work and memory."""
    while True:
        rank = {"1-D": 1, "3-D": 3}.get(kind, 2)
        side = chance.choice(
            [[128, 500, 1024, 4000], [7, 8, 14, 16, 19, 28, 32, 38, 56, 64, 112], [8, 16, 24]][rank - 1]
        )
        inputs, outputs = chance.choices(WIDTHS, k=2)
        case = {"window": 3, "stride": 1, "dilation": 1, "groups": 1}
        case |= {
            "1×1": {"window": 1},
            "depthwise": {
                "window": chance.choice([3, 3, 5, 7]),
                "stride": chance.choice([1, 1, 2]),
                "groups": inputs,
            },
            "first": {"window": chance.choice([3, 5, 7]), "stride": chance.choice([1, 2])},
            "strided": {"stride": 2},
            "large": {"window": chance.choice([5, 7])},
            "dilated": {"dilation": chance.choice([2, 4])},
            "grouped": {"groups": chance.choice([2, 4, 8])},
            "transposed": {"window": chance.choice([2, 3, 4]), "stride": 2},
            "1-D": {"window": chance.choice([3, 5, 9])},
        }.get(kind, {})
        if "pool" in kind:
            case |= {"window": chance.choice([2, 3]), "stride": 2, "groups": inputs}
        if kind == "first":
            inputs, outputs, side = chance.choice([1, 3]), min(outputs, 64), 2 * side
        outputs = inputs if case["groups"] == inputs > 1 else outputs
        shape = (chance.choice([1, 8, 16, 32, 64, 128]), *[side] * rank, inputs)
        work = math.prod(shape) * outputs * case["window"] ** rank / case["groups"]
        if 1e6 < work < 3e9 and math.prod(shape[:-1]) * max(inputs, outputs) < 8e6:
            return case | {"kind": kind, "shape": shape, "outputs": outputs}


def contenders(kind, shape, outputs, window, stride, dilation, groups) -> Contenders:
    is_forward = kind.endswith("forward")
    rank, padding = len(shape) - 2, (window - 1) * dilation // 2
    channels = (outputs, shape[-1]) if kind == "transposed" else (shape[-1] // groups, outputs)
    x, w = (
        np.random.default_rng(0).standard_normal(s, np.float32) for s in (shape, (window,) * rank + channels)
    )
    functional, settings = torch.nn.functional, {"stride": stride, "padding": padding}
    layout = lax.ConvDimensionNumbers(
        *[
            (0, rank + 1, *range(1, rank + 1)),
            (rank + 1, rank, *range(rank)),
            (0, rank + 1, *range(1, rank + 1)),
        ]
    )
    if "pool" in kind:
        name, start, reduce = (
            ("max_pool", -np.inf, lax.max) if kind == "max pool" else ("avg_pool", 0.0, lax.add)
        )
        extra = {} if kind == "max pool" else {"count_include_pad": True}
        ours = functools.partial(getattr(ops, name), window=window, **settings, **extra)
        theirs = functools.partial(getattr(functional, f"{name}2d"), kernel_size=window, **settings)
        geometry = (1, window, window, 1), (1, stride, stride, 1), [(0, 0), *[(padding, padding)] * 2, (0, 0)]
        stock, arrays = lambda x: lax.reduce_window(x, start, reduce, *geometry), [x]
    elif kind == "transposed":
        ours, theirs = (
            functools.partial(f, **settings) for f in (ops.conv_transpose, functional.conv_transpose2d)
        )
        pairs = [(window - 1 - padding,) * 2] * 2
        stock, arrays = (
            functools.partial(lax.conv_transpose, strides=(2, 2), padding=pairs, transpose_kernel=True),
            [x, w],
        )
    else:
        settings |= {"dilation": dilation, "groups": groups}
        ours, theirs = (
            functools.partial(f, **settings) for f in (ops.conv, getattr(functional, f"conv{rank}d"))
        )
        geometry = (stride,) * rank, [(padding, padding)] * rank, None, (dilation,) * rank, layout, groups
        stock, arrays = lambda x, w: lax.conv_general_dilated(x, w, *geometry), [x, w]
    cotangent = np.ones(jax.eval_shape(ours, *arrays).shape, np.float32)

    def in_jax(function):
        @jax.jit
        def both_ways(cotangent, *arrays):
            y, pull_back = jax.vjp(function, *arrays)
            return y if is_forward else (y, pull_back(cotangent))

        arguments = jax.device_put([cotangent, *arrays])
        return lambda: jax.block_until_ready(both_ways(*arguments))

    def in_torch(memory_format):
        dy, *leaves = (
            torch.from_numpy(array).permute(*order).clone(memory_format=memory_format)
            for array, order in zip([cotangent, *arrays], [layout[0], layout[0], layout[1]], strict=False)
        )
        if is_forward:
            return lambda: theirs(*leaves)
        leaves = [leaf.requires_grad_() for leaf in leaves]
        return lambda: torch.autograd.grad(theirs(*leaves), leaves, dy)

    last = [torch.preserve_format, torch.channels_last, torch.channels_last_3d][rank - 1]
    modes = {"PyTorch/eager": in_torch(torch.contiguous_format), "PyTorch/channels-last": in_torch(last)}
    return {"jaxcnn": in_jax(ours), **modes, "stock JAX": in_jax(stock)}


def describe(kind, shape, outputs, **settings) -> str:
    unusual = "".join(f", {name} {value}" for name, value in settings.items() if value > 1)
    return f"{kind}, {'×'.join(map(str, shape))} → {outputs}{unusual}"


def compare(title: str, cases: Iterable[dict]) -> None:
    """torch.compile is left out: for a lone convolution or pool it calls the same library."""
    table = Table(title, ["jaxcnn"], ["PyTorch", "stock JAX"])
    for case in cases:
        table.add(describe(**case), interleave(contenders(**case), rounds=3, turn=0.08))
    table.close()


def operators(seed: int, count: int) -> None:
    chance, names = random.Random(seed), inspect.signature(contenders).parameters
    compare(f"operator (seed {seed})", (draw(KINDS[index % len(KINDS)], chance) for index in range(count)))
    compare("hard operator", (dict(zip(names, case, strict=True)) for case in HARD))
