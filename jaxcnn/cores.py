"""How many cores this process may use."""

import math
import os
from pathlib import Path


def count_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the process may run on, or fewer if its container has a quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        try:
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
        except OSError, ValueError:  # no such file, or a quota of "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


CORES = count_cores()
