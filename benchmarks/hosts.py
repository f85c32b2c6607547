"""`python -m benchmarks.hosts [NETWORK ...]`: `fit` on two cores, devices or hosts, against one core."""

import itertools
import os
import statistics
import subprocess
import sys
import time

from benchmarks import loopback
from benchmarks.timing import Table

STEPS = 4
CORES = sorted(os.sched_getaffinity(0))[:2]


def train(name: str, port: int, index: int) -> None:
    """Print the milliseconds of a step. Without a port, there is one host."""
    if port:
        loopback.join(port, index)
    import jaxcnn
    from benchmarks import steps

    model, (size, *_), classes, _ = steps.network(name)
    labels, ends = [str(label) for label in range(classes)], []
    data = jaxcnn.data.from_arrays(*steps.batch_for(name, size * STEPS), classes=labels, validation=0)
    options = {"epochs": 4, "callback": lambda run: ends.append(time.perf_counter()), "verbose": False}
    jaxcnn.fit(model, data, steps.OPTIMIZER, batch_size=size, **options)
    print("step", 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends)) / STEPS)


def step_on(name: str, *hosts: list[int], devices: int = 1, policy: str = "--other") -> float:
    """Each host is a list of cores."""
    port, processes = loopback.free_port() if len(hosts) > 1 else 0, []
    for index, cores in enumerate(hosts):
        call = f"from benchmarks.hosts import train; train({name!r}, {port}, {index})"
        command = [
            "chrt",
            policy,
            "0",
            "taskset",
            "-c",
            ",".join(map(str, cores)),
            sys.executable,
            "-c",
            call,
        ]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
    return max(float(process.communicate()[0].rsplit("step", 1)[1]) for process in processes)


if __name__ == "__main__":
    table = Table(
        "step through fit", ["two cores", "two devices", "two hosts", "two hosts, batch policy"], ["one core"]
    )
    for name in sys.argv[1:] or ["resnet20", "resnet18", "mobilenet_v2"]:
        first, second = CORES[:1], CORES[1:]
        times = {
            "two cores": step_on(name, CORES),
            "two devices": step_on(name, CORES, devices=2),
            "two hosts": step_on(name, first, second),
            "two hosts, batch policy": step_on(name, first, second, policy="--batch"),
            "one core": step_on(name, first),
        }
        table.add(name, times)
    table.close()
