"""Side-by-side timing, and the table that reports it."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping

Contenders = Mapping[str, Callable[[], object]]


def interleave(
    contenders: Contenders, rounds: int = 5, turn: float = 0.3, patience: float = 4
) -> dict[str, float]:
    """Each contender's median milliseconds per call. They take turns, so that noise hits all alike.

    The first call of a turn is not counted: it compiles, or finds its memory cold.
    After two turns and `patience` seconds of samples, a slow one gets no more.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name, run in contenders.items():
            if index >= 2 and sum(samples[name]) > patience:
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
    """Prints a Markdown row per case: our times, and each peer's best mode with its ratio to each of ours.

    A peer's modes are named like "PyTorch/float32/eager". Its column is any start of that, such as "PyTorch"
    or "PyTorch/float32", or several joined by " or ".
    """

    def __init__(self, title: str, ours: list[str], peers: list[str], unit: str = "ms") -> None:
        self.ours, self.ratios = ours, {peer: [] for peer in peers}
        columns = [title, *(f"{name.replace('/', ' ')}, {unit}" for name in (*ours, *peers))]
        print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)

    def add(self, case: str, times: Mapping[str, float]) -> None:
        cells = [case, *(_round(times[name]) for name in self.ours)]
        for peer, ratios in self.ratios.items():
            starts = tuple(f"{start}/" for start in peer.split(" or "))
            best = min((name for name in times if f"{name}/".startswith(starts)), key=times.__getitem__)
            ratios.append([times[best] / times[name] for name in self.ours])
            mode = best.removeprefix(peer).replace("/", " ").strip()
            cells.append(f"{_round(times[best])} ({_ratios(ratios[-1])}{mode and ', '}{mode})")
        print("| " + " | ".join(cells) + " |", flush=True)

    def close(self) -> None:
        columns = [list(zip(*ratios, strict=True)) for ratios in self.ratios.values()]
        cells = [
            f"{_ratios(map(statistics.geometric_mean, c))} (least {_ratios(map(min, c))})" for c in columns
        ]
        print("| " + " | ".join(["geometric mean", *[""] * len(self.ours), *cells]) + " |", flush=True)


def tabulate(
    title: str, rows: Iterable[tuple[str, dict[str, float]]], ours: list[str], peers: Mapping[str, list[str]]
) -> None:
    """A table for each dtype in `peers`, all from one set of measurements. Ours are named "name/dtype"."""
    for (dtype, columns), cases in zip(peers.items(), itertools.tee(rows, len(peers)), strict=True):
        table = Table(f"{title}, {dtype}", ours, columns)
        for case, times in cases:
            table.add(case, times | {name: times[f"{name}/{dtype}"] for name in ours})
        table.close()


def _ratios(ratios: Iterable[float]) -> str:
    return " and ".join(f"{ratio:.2f}×" for ratio in ratios)


def _round(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
