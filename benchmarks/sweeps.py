"""Many models at once: a vmapped step, a whole sweep, and the suite for a GPU."""

import copy
import functools
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
import torch

import jaxcnn
from benchmarks import peers
from benchmarks.networks import DEVICE, TORCH_DTYPES, flax_step, torch_modes, torch_steps
from benchmarks.steps import DTYPES, batch_for, jaxcnn_step
from benchmarks.timing import Contenders, Table, interleave

NAMES = ["lenet5", "convnet"]
MEMBERS, EPOCHS, BATCH = 16, 3, 128


def torch_vmap(name: str, x, y, members: int, bfloat16: bool = False) -> Callable[[], object]:
    """A step of `members` models through `torch.func.vmap`."""
    _, model, x = next(torch_modes(peers.in_torch(name), x, compile=False))
    params, buffers = torch.func.stack_module_state([copy.deepcopy(model) for _ in range(members)])
    optimizer, labels = torch.optim.SGD(params.values(), 0.001, 0.9), torch.from_numpy(y).long().to(DEVICE)

    def loss(params, buffers):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            logits = torch.func.functional_call(model, (params, buffers), x)
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    def step():
        optimizer.zero_grad()
        total = torch.func.vmap(loss, randomness="different")(params, buffers).sum()
        total.backward()
        optimizer.step()
        total.item()

    return step


def peer_steps(
    name: str, members: int, contenders: Contenders, compile: bool, dtype: str
) -> dict[str, float]:
    """The milliseconds that the contenders and each peer take to step this many members once."""
    x, y = batch_for(name)
    loops = torch_steps(name, x, y, compile)
    mapped = {
        f"PyTorch/{each}/vmap": torch_vmap(name, x, y, members, each == "bfloat16") for each in TORCH_DTYPES
    }
    flax = {"Flax/vmap": flax_step(name, x, y, dtype=dtype, members=members)}
    times = interleave({**contenders, **loops, **mapped, **flax}, rounds=3)
    return times | {mode: times[mode] * members for mode in loops}


def vmapped(names: Sequence[str], dtype: str) -> None:
    """A vmapped step per member, beside a solo step."""
    table = Table(f"step per member, {dtype}", ["solo"], ["shared batch", "separate batches"])
    for name in names or NAMES:
        step = functools.partial(jaxcnn_step, name, *batch_for(name), dtype=dtype)
        solo = step()
        for members in (4, 16, 64):
            shared, separate = (step(members=members, shared=s) for s in (True, False))
            times = interleave({"solo": solo, "shared batch": shared, "separate batches": separate}, rounds=3)
            per_member = {key: value / members for key, value in times.items()}
            table.add(f"{name}, {members} members", per_member | {"solo": times["solo"]})
    table.close()


def sweeps(names: Sequence[str], dtype: str, compile: bool, fashion_mnist: str) -> None:
    """A whole sweep, compilation and validation included.

    The peers would take hours. Each is credited with its time for a step, times the number of steps.
    """
    table = Table(f"sweep, {dtype}", ["jaxcnn"], [f"PyTorch/{dtype}", "PyTorch", "Flax"], "s")
    data = jaxcnn.data.load(fashion_mnist)
    steps, grid = EPOCHS * data.train.steps(BATCH), {"rate": jnp.geomspace(1e-3, 0.05, MEMBERS).tolist()}
    for name in names or NAMES:
        model, start = jaxcnn.models.create(name, num_classes=10), time.perf_counter()

        def build(hp, model=model):
            return model, optax.sgd(hp["rate"], momentum=0.9)

        jaxcnn.sweep(build, data, grid=grid, epochs=EPOCHS, batch_size=BATCH, dtype=dtype, verbose=False)
        ours, theirs = time.perf_counter() - start, peer_steps(name, MEMBERS, {}, compile, dtype)
        table.add(name, {"jaxcnn": ours} | {peer: steps * ms / 1000 for peer, ms in theirs.items()})
    table.close()


def gpu(compile: bool) -> None:
    """ResNet-50 at batch 64 and a step of a 64-member sweep. A CPU runs 2, as a check."""
    table = Table(f"step on {jax.devices()[0].device_kind}", ["jaxcnn"], ["PyTorch", "Flax"])
    size = 64 if DEVICE == "cuda" else 2
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too
    for dtype in DTYPES:
        x, y = batch_for("resnet50", size)
        in_jax = {"jaxcnn": jaxcnn_step, "Flax": flax_step}
        contenders = {key: step("resnet50", x, y, dtype=dtype) for key, step in in_jax.items()}
        contenders |= torch_steps("resnet50", x, y, compile)
        table.add(f"resnet50, batch {size}, {dtype}", interleave(contenders, rounds=3))
        x, y = batch_for("convnet")
        ours = {"jaxcnn": jaxcnn_step("convnet", x, y, dtype=dtype, members=size)}
        table.add(f"convnet, {size} members, {dtype}", peer_steps("convnet", size, ours, compile, dtype))
    table.close()
