"""`python -m benchmarks.probe LIBRARY NETWORK BATCH DTYPE`: what training costs in a new process, as JSON."""

import json
import sys
import time
from pathlib import Path

from benchmarks import steps


def peak_megabytes() -> float:
    """On Linux. `getrusage` would start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def stream(folder: str) -> dict[str, float]:
    import jaxcnn

    train = jaxcnn.data.load(folder, size=224, memory_limit=0).train
    start = time.perf_counter()
    images = sum(len(targets) for _, targets in train.batches(32, seed=0, epoch=0))
    return {"memory": peak_megabytes(), "image": 1000 * (time.perf_counter() - start) / images}


def sweep_of(members: int) -> None:
    import optax

    import jaxcnn

    model, grid = jaxcnn.models.create("lenet5"), {"rate": [1e-4 * (1 + i) for i in range(members)]}
    data = jaxcnn.data.from_arrays(*steps.batch_for("lenet5", 640))
    jaxcnn.sweep(lambda hp: (model, optax.adam(hp["rate"])), data, grid=grid, verbose=False)


def main(library: str, name: str, size: str, dtype: str) -> dict[str, float]:
    if name == "stream":
        return stream(size)
    if name == "sweep":
        sweep_of(int(size))
        return {"memory": peak_megabytes()}
    if library != "jaxcnn":
        from benchmarks import networks
    x, y = steps.batch_for(name, int(size))
    imported, began = peak_megabytes(), time.perf_counter()
    if library == "PyTorch":
        run = networks.torch_steps(name, x, y, False, [dtype])[f"PyTorch/{dtype}/channels-last"]
    else:
        run = (steps.jaxcnn_step if library == "jaxcnn" else networks.flax_step)(name, x, y, dtype=dtype)
    times = []
    while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    step = sorted(times[1:])[(len(times) - 2) // 2]
    ready, memory = time.perf_counter() - began - sum(times[1:]), peak_megabytes() - imported
    return {"memory": memory, "compile": times[0] - step, "ready": ready, "step": 1000 * step}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
