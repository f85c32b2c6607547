"""Training steps and inference of whole networks."""

import copy
import functools
import io
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import torch

from benchmarks import peers
from benchmarks.timing import Contenders, Table, interleave
from jaxcnn import models
from jaxcnn.kernels.host import CORES

# The batch's shape, and the number of classes.
SMALL = {
    "lenet5": ((128, 28, 28, 1), 10),
    "convnet": ((128, 28, 28, 1), 10),
    "resnet20": ((128, 32, 32, 3), 10),
}
LARGE = dict.fromkeys(
    ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny"], ((16, 224, 224, 3), 1000)
)
NETWORKS = SMALL | LARGE | {"unet": ((8, 128, 128, 3), 2)}
OPTIMIZER = optax.sgd(0.01, momentum=0.9)
KEY = jax.random.key(0)
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def batch_for(name: str, size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    shape, classes = NETWORKS[name]
    shape = (size or shape[0], *shape[1:])
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=shape[:-1] if name == "unet" else shape[0], dtype=np.int32)
    return random.standard_normal(shape, np.float32), labels


def own_loop(apply: Callable, params, state, x, y) -> Callable[[], object]:
    """A jitted step as a user writes it, over `apply(params, state, x, key) -> (logits, state)`."""

    def loss(params, state, x, y, key):
        logits, state = apply(params, state, x, key)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y).mean(), state

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, x, y):
        params, state, optimizer, key = carry
        key, step_key = jax.random.split(key)
        gradients, state = jax.grad(loss, has_aux=True)(params, state, x, y, step_key)
        updates, optimizer = OPTIMIZER.update(gradients, optimizer)
        return optax.apply_updates(params, updates), state, optimizer, key

    carry, x, y = (params, state, OPTIMIZER.init(params), jax.random.key(0)), jnp.asarray(x), jnp.asarray(y)

    def run():
        nonlocal carry
        carry = step(carry, x, y)
        carry[-1].block_until_ready()

    return run


def jaxcnn_step(name: str, x, y) -> Callable[[], object]:
    model = models.create(name, num_classes=NETWORKS[name][1])
    return own_loop(lambda p, s, x, key: model.apply(p, s, x, train=True, key=key), *model.init(KEY, x), x, y)


def flax_step(name: str, x, y) -> Callable[[], object]:
    model = peers.InFlax(models.create(name, num_classes=NETWORKS[name][1]))
    state = model.init(KEY, x[:1], False)
    params = state.pop("params")

    def apply(params, state, x, key):
        return model.apply({"params": params, **state}, x, True, rngs=key, mutable=list(state))

    return own_loop(apply, params, state, x, y)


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
        mode: functools.partial(step, model, torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True), x)
        for mode, model, x in torch_modes(name, x, compile)
    }


def training(names: Sequence[str], compile: bool) -> None:
    """One step of SGD with momentum in float32: forward, backward and update."""
    table = Table("training step", ["jaxcnn"], ["PyTorch", "Flax"])
    for name in names or SMALL:
        x, y = batch_for(name)
        contenders = {"jaxcnn": jaxcnn_step(name, x, y), "Flax": flax_step(name, x, y)}
        table.add(name, interleave(contenders | torch_steps(name, x, y, compile)))
    table.close()


def inference(names: Sequence[str], compile: bool) -> None:
    """A forward pass in float32, at batches 1 and 16."""
    table = Table("inference", ["jaxcnn"], ["PyTorch", "ONNX Runtime"])
    for name in names or LARGE:
        for size in (1, 16):
            with torch.no_grad(), torch._inductor.config.patch(freezing=True):
                table.add(f"{name}, batch {size}", interleave(_forward_passes(name, size, compile)))
    table.close()


def _forward_passes(name: str, size: int, compile: bool) -> Contenders:
    x, _ = batch_for(name, size)
    model = models.create(name, num_classes=NETWORKS[name][1])
    apply, arguments = jax.jit(lambda *args: model.apply(*args)[0]), (*model.init(KEY, x), jnp.asarray(x))
    modes = {mode: functools.partial(model.eval(), x) for mode, model, x in torch_modes(name, x, compile)}

    eager, file, options = modes["PyTorch/eager"], io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(eager.func, eager.args, file, input_names=["x"], dynamo=False)
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    onnx = functools.partial(session.run, None, {"x": eager.args[0].numpy()})
    return {"jaxcnn": lambda: apply(*arguments).block_until_ready(), **modes, "ONNX Runtime": onnx}
