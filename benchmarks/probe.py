"""`python -m benchmarks.probe LIBRARY NETWORK BATCH`: what training costs in a new process, as JSON."""

import json
import resource
import sys
import time

from benchmarks import steps


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 976.56)


def sweep_of(members: int) -> None:
    import optax

    import jaxcnn

    model, grid = jaxcnn.models.create("lenet5"), {"rate": [1e-4 * (1 + i) for i in range(members)]}
    data = jaxcnn.data.from_arrays(*steps.batch_for("lenet5", 640))
    jaxcnn.sweep(lambda hp: (model, optax.adam(hp["rate"])), data, grid=grid, verbose=False)


def main(library: str, name: str, size: str) -> dict[str, float]:
    if name == "sweep":
        sweep_of(int(size))
        return {"memory": peak_megabytes()}
    if library != "jaxcnn":
        from benchmarks import networks
    x, y = steps.batch_for(name, int(size))
    imported = peak_megabytes()
    if library == "PyTorch":
        run = networks.torch_steps(name, x, y, compile=False)["PyTorch/channels-last"]
    else:
        run = (steps.jaxcnn_step if library == "jaxcnn" else networks.flax_step)(name, x, y)
    times = []
    while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    step = sorted(times[1:])[(len(times) - 2) // 2]
    return {"memory": peak_megabytes() - imported, "compile": times[0] - step, "step": 1000 * step}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
