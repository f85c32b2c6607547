"""Side-by-side timing, and the table that reports it."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

Contenders = Mapping[str, Callable[[], object]]


def interleave(
    contenders: Contenders, rounds: int = 5, turn: float = 0.3, patience: float = 4
) -> dict[str, float]:
    """Each contender's median milliseconds per call. They take turns, so that noise hits all alike.

    The first call of a turn is not counted: it compiles, or finds its memory cold after the others' turns.
    After `patience` seconds of samples, a slow contender gets no more turns.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if sum(samples[name]) > patience:
                continue
            time.sleep(turn / 6)  # the previous contender's threads stop spinning
            run()
            end = time.perf_counter() + turn
            while (start := time.perf_counter()) < end:
                run()
                samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def seconds(*command: object, **environment: str) -> float:
    """How long Python takes with these arguments, from a new process. Its last lines are shown."""
    start = time.perf_counter()
    output = python(*command, **environment)
    print(*output.splitlines()[-2:], sep="\n", file=sys.stderr)
    return time.perf_counter() - start


def python(*command: object, **environment: str) -> str:
    """What Python prints with these arguments."""
    return subprocess.check_output(
        [sys.executable, *map(str, command)], env=os.environ | environment, text=True
    )


class Table:
    """Prints a Markdown row per case: our times, and each peer's best mode with its ratio to our first."""

    def __init__(self, title: str, ours: list[str], peers: list[str], unit: str = "ms") -> None:
        self.ours, self.ratios = ours, {peer: [] for peer in peers}
        columns = [title, *(f"{name}, {unit}" for name in (*ours, *peers))]
        print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)

    def add(self, case: str, times: Mapping[str, float]) -> None:
        """A peer's modes are named "peer/mode"."""
        cells = [case, *(_round(times[name]) for name in self.ours)]
        for peer, ratios in self.ratios.items():
            best = min((name for name in times if name.split("/")[0] == peer), key=times.__getitem__)
            ratios.append(times[best] / times[self.ours[0]])
            mode = best.partition("/")[2]
            cells.append(f"{_round(times[best])} ({ratios[-1]:.2f}×{mode and ', '}{mode})")
        print("| " + " | ".join(cells) + " |", flush=True)

    def close(self) -> None:
        cells = [f"{statistics.geometric_mean(r):.2f}× (least {min(r):.2f}×)" for r in self.ratios.values()]
        print("| " + " | ".join(["geometric mean", *[""] * len(self.ours), *cells]) + " |", flush=True)


def _round(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
