"""Training steps of whole networks."""

import copy
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import libraries, peers
from benchmarks.steps import (
    DTYPES,
    IMAGENET,
    NETWORKS,
    batch_for,
    fit_epoch,
    jaxcnn_step,
    network,
    own_loop,
    temporaries,
)
from benchmarks.timing import Contenders, Table, interleave, tabulate

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
# On a CPU without instructions for it, PyTorch emulates bfloat16, which is slower than its float32.
HAS_BFLOAT16 = any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
TORCH_DTYPES = DTYPES if DEVICE == "cuda" or HAS_BFLOAT16 else DTYPES[:1]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # PyTorch has none for signals


def flax_step(name: str, x, y, **options) -> Callable[[], object]:
    init, apply = libraries.translate("Flax", network(name).model, jnp.asarray(x))
    return own_loop(jax.jit(init), functools.partial(apply, train=True), x, y, **options)


def torch_modes(model: torch.nn.Module, x: np.ndarray, compile: bool):
    """For each of PyTorch's modes, its name, a copy of the model and the input."""
    model, x = copy.deepcopy(model).to(DEVICE), peers.channels_first(x).contiguous().to(DEVICE)
    yield "eager", model, x
    if layout := CHANNELS_LAST.get(x.ndim):
        model, x = copy.deepcopy(model).to(memory_format=layout), x.clone(memory_format=layout)
        yield "channels-last", model, x
    if compile:
        torch.compiler.reset()
        yield "compiled", torch.compile(copy.deepcopy(model), dynamic=False), x


def torch_steps(name: str, x, y, compile: bool, dtypes: Sequence[str] = TORCH_DTYPES) -> Contenders:
    """Each mode in each precision. bfloat16 is autocast."""
    labels, twin = torch.from_numpy(y).long().to(DEVICE), peers.in_torch(name)

    def step(model, optimizer, x, dtype):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return {
        f"PyTorch/{dtype}/{mode}": functools.partial(
            step, model, torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True), inputs, dtype
        )
        for dtype in dtypes
        for mode, model, inputs in torch_modes(twin, x, compile)
    }


def training(names: Sequence[str], dtypes: Sequence[str], compile: bool, flax: bool) -> None:
    """One step of SGD with momentum: forward, backward and update."""

    def rows():
        for name in names or NETWORKS:
            (x, y), steps, contenders = (
                batch_for(name),
                {"lenet5": 200, "convnet": 64}.get(name, 4 if network(name).shape == IMAGENET[0] else 8),
                {},
            )
            for dtype in dtypes:
                contenders[f"own loop/{dtype}"] = jaxcnn_step(name, x, y, dtype=dtype)
                contenders[f"fit/{dtype}"] = fit_epoch(name, steps, dtype)
            if flax:
                contenders["Flax"] = flax_step(name, x, y)
            times = interleave(contenders | torch_steps(name, x, y, compile), patience=3)
            yield name, times | {f"fit/{dtype}": times[f"fit/{dtype}"] / steps for dtype in dtypes}

    columns = {"float32": ["PyTorch/float32", "PyTorch", *["Flax"] * flax], "bfloat16": ["PyTorch"]}
    tabulate("training step", rows(), ["own loop", "fit"], {dtype: columns[dtype] for dtype in dtypes})


def activations(names: Sequence[str]) -> None:
    """What the compiled step's temporaries grow by when the batch doubles, which leaves out the weights'."""
    table = Table("activations", ["float32"], ["bfloat16"], "MB")
    for name in names or NETWORKS:
        size = network(name).shape[0]
        grown = {
            dtype: temporaries(name, 2 * size, dtype) - temporaries(name, size, dtype) for dtype in DTYPES
        }
        table.add(name, {dtype: count / 1e6 for dtype, count in grown.items()})
    table.close()
