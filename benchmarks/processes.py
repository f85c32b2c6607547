"""What needs a process of its own: whole commands, memory, start-up, cores and instruction sets."""

import collections
import json
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from benchmarks.steps import NETWORKS, batch_for, jaxcnn_step
from benchmarks.timing import Table, interleave, python, seconds

CONFIGS = Path(__file__).parent.parent / "configs"
FLAGS = {"segmentation": ("--set", "data.ignore=11")}  # CamVid's void
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
SOME = ["resnet20", "resnet18", "mobilenet_v2"]


def probe(library: str, name: str, size: int | str | None = None, **environment: str) -> dict[str, float]:
    return json.loads(
        python("-m", "benchmarks.probe", library, name, size or NETWORKS[name][0][0], **environment)
    )


def commands(data: dict[str, str | None]) -> None:
    """`jaxcnn train` with each recipe whose data is given, beside the same recipe in PyTorch."""
    table = Table("command", ["jaxcnn"], ["PyTorch"], "s")
    for recipe, path in data.items():
        if path:
            with tempfile.TemporaryDirectory() as out:
                flags = "--set", f"data.path={path}", "--out", out, *FLAGS.get(recipe, ())
                ours = seconds("-m", "jaxcnn", "train", CONFIGS / f"{recipe}.toml", *flags)
            table.add(
                recipe, {"jaxcnn": ours, "PyTorch": seconds("-m", "benchmarks.torch_recipes", recipe, path)}
            )
    table.close()


def memory(names: Sequence[str]) -> None:
    """How far a process's peak rises past its imports; and that less the fixed costs, found at batch 2."""
    table = Table("peak memory", ["jaxcnn"], ["PyTorch"], "MB")
    for name in names or [*SOME, "resnet50"]:
        whole = {library: probe(library, name)["memory"] for library in ("jaxcnn", "PyTorch")}
        table.add(name, whole)
        table.add(f"{name}, less batch 2", {key: whole[key] - probe(key, name, 2)["memory"] for key in whole})
    for name, sizes in {"resnet20": (128, 640, 1280), "sweep": (16, 256)}.items():
        print(name, {size: f"{probe('jaxcnn', name, size)['memory']:.0f} MB" for size in sizes})


def startup() -> None:
    """Imports, the kernels' compilation and loading, and the first ResNet-50 step less a later one."""

    def took(before: str, statement: str, **environment: str) -> float:
        code = f"import time; {before}; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(python("-c", code, **environment))

    load = "import jaxcnn.kernels", "jaxcnn.kernels.load()"
    with tempfile.TemporaryDirectory() as cache:
        print(f"compiling the kernels: {took(*load, NUMBA_CACHE_DIR=cache):.1f} s")
        print(f"loading them: {took(*load, NUMBA_CACHE_DIR=cache):.2f} s")
    imports = [took("import jax, optax", "import jaxcnn") for _ in range(3)]
    print(f"import jaxcnn, after jax and optax: {statistics.median(imports):.2f} s")
    table = Table("compile time", ["jaxcnn"], ["Flax"], "s")
    table.add(
        "resnet50", {library: probe(library, "resnet50", 2)["compile"] for library in ("jaxcnn", "Flax")}
    )


def hardware(names: Sequence[str]) -> None:
    """A training step in bfloat16; and on one core, and built for AVX2, each in a process of its own."""
    table, cores = Table("training step", ["float32"], ["bfloat16"]), os.sched_getaffinity(0)
    for name in names or SOME:
        x, y = batch_for(name)
        table.add(
            name, interleave({t: jaxcnn_step(name, jnp.asarray(x, t), y) for t in ("float32", "bfloat16")})
        )
    table = Table("training step", ["all cores"], ["one core", "AVX2", "stock JAX"])
    for name in names or SOME:
        samples = collections.defaultdict(list)
        for _ in range(3):
            samples["all cores"].append(probe("jaxcnn", name)["step"])
            os.sched_setaffinity(0, {min(cores)})  # which the child inherits
            samples["one core"].append(probe("jaxcnn", name)["step"])
            os.sched_setaffinity(0, cores)
        times = {key: statistics.median(values) for key, values in samples.items()}
        times["AVX2"] = probe("jaxcnn", name, **AVX2)["step"]
        table.add(name, times | {"stock JAX": probe("jaxcnn", name, JAXCNN_BACKEND="xla")["step"]})
