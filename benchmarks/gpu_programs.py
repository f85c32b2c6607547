"""Training steps compiled for an H100, beside Flax's.

`make test-gpu-programs` installs XLA's CUDA compiler for it. It needs no GPU. Nothing runs, so these are no
timings. It fails if a program of ours moves more bytes than Flax's, calls cuDNN otherwise or has more
all-reduces, by more than the margins below.
"""

import collections
import functools
import math
import os
import re
import sys
from typing import NamedTuple
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", TF_CPP_MIN_LOG_LEVEL="3")

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcnn
from benchmarks import libraries
from benchmarks.steps import KEY, OPTIMIZER, step_of
from jaxcnn import models, nn

TRAFFIC, ALL_REDUCES = 1.05, 1.5  # the most, as a multiple of Flax's
PHOTOS = (32, 224, 224, 3)
SMALL = nn.Sequential(
    *(nn.Conv(32, 3, stride=2), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2)),
    *(nn.Conv(64, 3, stride=2), nn.BatchNorm(), nn.ReLU(), nn.AvgPool(2)),
    *(nn.ConvTranspose(32, 2, stride=2), nn.BatchNorm(), nn.ReLU(), nn.GlobalAvgPool(), nn.Dense(10)),
)
# A batch's shape, and options that leave out repeated blocks, which would only take time to compile.
NETWORKS = {
    "small": ((64, 64, 64, 3), {}),
    "lenet5": ((128, 28, 28, 1), {}),
    "convnet": ((128, 28, 28, 1), {}),
    "alexnet": (PHOTOS, {}),
    "vgg11": (PHOTOS, {"depths": (1, 2), "widths": (64, 128), "hidden": 256}),
    "googlenet": (PHOTOS, {"stages": [[(64, 96, 128, 16, 32, 32)]]}),
    "resnet18": (PHOTOS, {"depths": (2, 1), "widths": (64, 128)}),
    "resnet50": (PHOTOS, {"depths": (2, 1), "widths": (64, 128)}),
    "mobilenet_v2": (PHOTOS, {"stages": [(1, 16, 1, 3, 1), (6, 24, 2, 3, 2)]}),
    "mobilenet_v3_small": (PHOTOS, {"stages": [((4, 6), 40, 5, 2, True, True)]}),
    "efficientnet_b0": (PHOTOS, {"stages": [(1, 16, 1, 3, 1), (6, 24, 2, 3, 2)]}),
    "convnext_tiny": (PHOTOS, {"depths": (1, 1), "widths": (96, 192)}),
    "unet": ((8, 128, 128, 3), {"widths": (32, 64, 128)}),
    "cnn_lstm": ((128, 50, 8), {}),
}
# NVIDIA's figures for the H100 SXM, under the names of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


class Program(NamedTuple):
    traffic: int  # the bytes of every kernel's operands and results
    convolutions: collections.Counter[str]
    all_reduces: int

    def __str__(self) -> str:
        kinds = "/".join(str(self.convolutions[kind]) for kind in ("fprop", "dgrad", "wgrad"))
        return f"{self.traffic / 1e6:,.0f} MB, {kinds}, {self.all_reduces}"


def compiled(step, carry, x, y, gpus: int) -> str:
    """The optimised program, with the batch split over this many GPUs."""
    device = " ".join(f"{name}: {value}" for name, value in H100.items())
    versions = "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }"
    target = f'platform_name: "CUDA" {versions} gpu_device_info {{ {device} }}'
    topology = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{gpus}")
    mesh = Mesh(np.array(topology.devices), "batch")
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
    lowered = jax.jit(lambda *args: step(*args), in_shardings=(whole, split, split)).lower(carry, x, y)
    return lowered.compile({"xla_gpu_autotune_level": "0"}).as_text()


def traffic(text: str, computation: str = "ENTRY", trips: int = 1) -> int:
    """That of a computation that runs this often. An array with a row for each trip counts once."""

    def size(bits: str, shape: str) -> int:
        sides = [int(side) for side in re.findall(r"\d+", shape)]
        return int(bits or 8) // 8 * math.prod(sides) * (1 if sides[:1] == [trips] else trips)

    sizes, total = {}, 0
    for line in text.partition(f"\n{computation} ")[2].partition("\n}")[0].splitlines():
        if found := re.search(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)", line):
            name, types, operation, operands = found.groups()
            sizes[name] = sum(size(*array) for array in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types))
            if operation in ("fusion", "custom-call", "copy"):
                total += sizes[name] + sum(
                    sizes.get(other, 0) for other in re.findall(r"%([\w.-]+)", operands)
                )
            elif loop := re.search(r'body=(%[\w.-]+).*"known_trip_count":{"n":"(\d+)"', line):
                total += traffic(text, loop[1], trips * int(loop[2]))
    return total


def measure(init, apply, shape) -> Program:
    def start():
        params, state = init(KEY)
        return params, state, OPTIMIZER.init(params), KEY

    carry, x = jax.eval_shape(start), jax.ShapeDtypeStruct(shape, jnp.float32)
    logits, _ = jax.eval_shape(apply, *carry[:2], x, KEY)
    args = step_of(apply), carry, x, jax.ShapeDtypeStruct(logits.shape[:-1], jnp.int32)
    text = compiled(*args, gpus=2)
    convolutions = collections.Counter(re.findall(r"convolution_kind=(\w+)", text))
    assert convolutions, "this XLA names its cuDNN calls otherwise than that of JAX 0.12"
    return Program(traffic(text), convolutions, len(re.findall(r" all-reduce(?:-start)?\(", text)))


def compare(name: str) -> list[str]:
    """Print a network's row, and return its faults."""
    shape, options = NETWORKS[name]
    model = SMALL if name == "small" else models.create(name, num_classes=10, **options)
    flax_init, flax_apply = libraries.translate("Flax", model, jnp.zeros((1, *shape[1:])))
    flax_apply, init = functools.partial(flax_apply, train=True), functools.partial(model.init, x=shape)

    def apply(params, state, x, key):
        return model.apply(params, state, x, train=True, key=key)

    flax = measure(flax_init, flax_apply, shape)
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        ours = {"nn": measure(init, functools.partial(apply), shape)}
    ours["nn, traced on a CPU"] = measure(init, apply, shape)
    ours["accelerate, traced on a CPU"] = measure(flax_init, jaxcnn.accelerate(flax_apply), shape)
    cells = (f"{program} ({program.traffic / flax.traffic:.2f}×)" for program in ours.values())
    print(f"| {name} | {flax} |", " | ".join(cells), "|", flush=True)
    return [
        f"{name}, {way}: {fault}"
        for way, program in ours.items()
        for fault, found in {
            "more traffic": program.traffic > TRAFFIC * flax.traffic,
            "other kinds of cuDNN call": program.convolutions["fprop"] > flax.convolutions["fprop"]
            or program.convolutions.keys() != flax.convolutions.keys(),
            "more all-reduces": program.all_reduces > ALL_REDUCES * flax.all_reduces,
        }.items()
        if found
    ]


if __name__ == "__main__":
    print("On each of two GPUs: traffic; cuDNN's forward, backward-input and -filter calls; all-reduces.\n")
    print("| network | Flax | nn | nn, traced on a CPU | accelerate, traced on a CPU |\n" + "|---" * 5 + "|")
    sys.exit("\n".join(fault for name in sys.argv[1:] or NETWORKS for fault in compare(name)) or None)
