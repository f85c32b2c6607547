"""`python -m benchmarks.hosts [NETWORK ...]`: `fit` on two hosts against one. A host has one core."""

import functools
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time

from benchmarks.timing import Table

STEPS = 4


def host(name: str, count: int, index: int, port: int) -> None:
    """Print the milliseconds of a step."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    import jax
    from jaxlib import _jax

    if count > 1:  # JAX has no public way to keep Gloo on the loopback interface
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        address = f"127.0.0.1:{port}"
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, index, **options)
    import jaxcnn
    from benchmarks import steps

    model, (size, *_), classes, _ = steps.network(name)
    labels, ends = [str(label) for label in range(classes)], []
    data = jaxcnn.data.from_arrays(*steps.batch_for(name, size * STEPS), classes=labels, validation=0)
    options = {"epochs": 4, "callback": lambda run: ends.append(time.perf_counter()), "verbose": False}
    jaxcnn.fit(model, data, steps.OPTIMIZER, batch_size=size, **options)
    print("step", 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends)) / STEPS)


def step_on(name: str, count: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    calls = (f"from benchmarks.hosts import host; host({name!r}, {count}, {i}, {port})" for i in range(count))
    hosts = [
        subprocess.Popen([sys.executable, "-c", call], stdout=subprocess.PIPE, text=True) for call in calls
    ]
    return max(float(process.communicate()[0].rsplit("step", 1)[1]) for process in hosts)


if __name__ == "__main__":
    table = Table("step through fit", ["two hosts"], ["one host"])
    for name in sys.argv[1:] or ["resnet20", "resnet18", "mobilenet_v2"]:
        table.add(name, {"two hosts": step_on(name, 2), "one host": step_on(name, 1)})
    table.close()
