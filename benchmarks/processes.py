"""What needs a process of its own: whole commands, memory, start-up and instruction sets."""

import functools
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.steps import network
from benchmarks.timing import Table, python, seconds

CONFIGS = Path(__file__).parent.parent / "configs"
FLAGS = {"segmentation": ("--set", "data.ignore=11")}  # CamVid's void
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
SOME = ["resnet20", "resnet18", "mobilenet_v2"]


def probe(
    library: str, name: str, size: int | str | None = None, dtype: str = "float32", **environment: str
) -> dict[str, float]:
    arguments = library, name, size or network(name).shape[0], dtype
    return json.loads(python("-m", "benchmarks.probe", *arguments, **environment))


def commands(data: dict[str, str | None], compile: bool) -> None:
    """`jaxcnn train` with each recipe whose data is given, beside the same recipe in PyTorch."""
    table = Table("command", ["jaxcnn"], ["PyTorch"], "s")
    for recipe, path in data.items():
        if path:
            with tempfile.TemporaryDirectory() as out:
                flags = "--set", f"data.path={path}", "--out", out, *FLAGS.get(recipe, ())
                ours = seconds("-m", "jaxcnn", "train", CONFIGS / f"{recipe}.toml", *flags)
            theirs = {
                f"PyTorch/{mode}": seconds("-m", "benchmarks.torch_recipes", recipe, path, mode)
                for mode in ["channels-last", *["compiled"] * compile]
            }
            table.add(recipe, {"jaxcnn": ours} | theirs)
    table.close()


def memory(names: Sequence[str], dtype: str) -> None:
    """How far a process's peak rises past its imports; and that less the fixed costs, found at batch 2."""
    table = Table(f"peak memory, {dtype}", ["jaxcnn"], ["PyTorch"], "MB")
    measure = functools.partial(probe, dtype=dtype)
    for name in names or [*SOME, "resnet50"]:
        whole = {library: measure(library, name)["memory"] for library in ("jaxcnn", "PyTorch")}
        table.add(name, whole)
        table.add(
            f"{name}, less batch 2", {key: whole[key] - measure(key, name, 2)["memory"] for key in whole}
        )
    for name, sizes in {"resnet20": (128, 640, 1280), "sweep": (16, 256)}.items():
        print(name, {size: f"{probe('jaxcnn', name, size)['memory']:.0f} MB" for size in sizes})


def compilation(names: Sequence[str], dtype: str) -> None:
    """A first training step with no kernel cached, and in the next process. They differ by compiling."""
    table = Table(f"first step, {dtype}", ["compiling the kernels", "empty cache", "full cache"], [], "s")
    for name in names or ["lenet5", "resnet18", "mobilenet_v2", "convnext_tiny"]:
        with tempfile.TemporaryDirectory() as cache:
            empty, full = (probe("jaxcnn", name, 2, dtype, NUMBA_CACHE_DIR=cache)["ready"] for _ in range(2))
        table.add(name, {"compiling the kernels": empty - full, "empty cache": empty, "full cache": full})


def startup() -> None:
    """Imports, and the first ResNet-50 step less a later one."""
    code = "import time, jax, optax; t = time.perf_counter(); import jaxcnn; print(time.perf_counter() - t)"
    imports = [float(python("-c", code)) for _ in range(3)]
    print(f"import jaxcnn, after jax and optax: {statistics.median(imports):.2f} s")
    table = Table("compile time", ["jaxcnn"], ["Flax"], "s")
    table.add(
        "resnet50", {library: probe(library, "resnet50", 2)["compile"] for library in ("jaxcnn", "Flax")}
    )


def hardware(names: Sequence[str], dtype: str) -> None:
    """A training step built for AVX2, and on stock JAX, each in a process of its own."""
    table = Table(f"training step, {dtype}", ["this CPU's own"], ["AVX2", "stock JAX"])
    builds = {"this CPU's own": {}, "AVX2": AVX2, "stock JAX": {"JAXCNN_BACKEND": "xla"}}
    for name in names or SOME:
        table.add(
            name, {key: probe("jaxcnn", name, None, dtype, **each)["step"] for key, each in builds.items()}
        )
