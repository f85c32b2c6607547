"""Training steps and inference of whole networks."""

import copy
import functools
import io
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch

from benchmarks import libraries, peers
from benchmarks.steps import KEY, LARGE, NETWORKS, batch_for, fit_epoch, jaxcnn_step, own_loop
from benchmarks.timing import Contenders, Table, interleave
from jaxcnn import models
from jaxcnn.cores import CORES

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def flax_step(name: str, x, y, **mapping) -> Callable[[], object]:
    model = models.create(name, num_classes=NETWORKS[name][1])
    init, apply = libraries.translate("Flax", model, jnp.asarray(x))
    return own_loop(jax.jit(init), functools.partial(apply, train=True), x, y, **mapping)


def torch_modes(name: str, x: np.ndarray, compile: bool):
    """For each of PyTorch's modes, its name, a model and the input."""
    model = peers.in_torch(name, NETWORKS[name][1], x.shape).to(DEVICE)
    last = torch.from_numpy(x).to(DEVICE).permute(0, 3, 1, 2)
    yield "PyTorch/eager", model, last.contiguous()
    yield "PyTorch/channels-last", copy.deepcopy(model).to(memory_format=torch.channels_last), last
    if compile:
        torch.compiler.reset()
        compiled = torch.compile(copy.deepcopy(model).to(memory_format=torch.channels_last), dynamic=False)
        yield "PyTorch/compiled", compiled, last


def torch_steps(name: str, x, y, compile: bool, bfloat16: bool = False) -> Contenders:
    labels = torch.from_numpy(y).long().to(DEVICE)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return {
        mode: functools.partial(step, model, torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True), x)
        for mode, model, x in torch_modes(name, x, compile)
    }


def training(names: Sequence[str], compile: bool) -> None:
    """One step of SGD with momentum in float32: forward, backward and update."""
    table = Table("training step", ["own loop", "fit"], ["PyTorch", "Flax"])
    for name in names or NETWORKS:
        (x, y), steps = batch_for(name), {"lenet5": 200, "convnet": 64}.get(name, 8)
        ours = {"own loop": jaxcnn_step(name, x, y), "fit": fit_epoch(name, steps)}
        times = interleave(ours | torch_steps(name, x, y, compile) | {"Flax": flax_step(name, x, y)})
        table.add(name, times | {"fit": times["fit"] / steps})
    table.close()


def inference(names: Sequence[str], compile: bool) -> None:
    """A forward pass in float32, at batches 1 and 16. Like the peers, jit takes the weights as constants."""
    table = Table("inference", ["jaxcnn", "weights as arguments"], ["PyTorch", "ONNX Runtime"])
    for name in names or LARGE:
        for size in (1, 16):
            with torch.no_grad(), torch._inductor.config.patch(freezing=True):
                table.add(f"{name}, batch {size}", interleave(_forward_passes(name, size, compile), rounds=4))
    table.close()


def _forward_passes(name: str, size: int, compile: bool) -> Contenders:
    x, _ = batch_for(name, size)
    model = models.create(name, num_classes=NETWORKS[name][1])
    weights, batch = model.init(KEY, x), jnp.asarray(x)
    frozen, apply = (
        jax.jit(lambda x: model.apply(*weights, x)[0]),
        jax.jit(lambda *args: model.apply(*args)[0]),
    )
    ours = {
        "jaxcnn": lambda: frozen(batch).block_until_ready(),
        "weights as arguments": lambda: apply(*weights, batch).block_until_ready(),
    }
    modes = {mode: functools.partial(model.eval(), x) for mode, model, x in torch_modes(name, x, compile)}

    eager, file, options = modes["PyTorch/eager"], io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(eager.func, eager.args, file, input_names=["x"], dynamo=False)
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    onnx = functools.partial(session.run, None, {"x": eager.args[0].numpy()})
    return {**ours, **modes, "ONNX Runtime": onnx}
