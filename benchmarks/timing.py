"""Timing whole processes, and single functions."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.works import ROOT, Work

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def time_processes(commands: Sequence[Sequence[object]], **variables: object) -> tuple[float, float]:
    """Run the commands side by side. Gives the seconds, and the peak resident MiB of the largest process."""
    environment = os.environ | LOOPBACK | {name: str(value) for name, value in variables.items()}
    with tempfile.TemporaryFile("w+") as output:
        started, options = perf_counter(), {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output}
        processes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
        ends = [os.wait4(process.pid, 0) for process in processes]
        seconds = perf_counter() - started
        if any(status for _, status, _ in ends):
            output.seek(0)
            sys.exit(f"{output.read()}\nThis failed: {' '.join(map(str, commands[0]))}")
    return seconds, max(usage.ru_maxrss for *_, usage in ends) / (1024 if sys.platform == "linux" else 1024**2)


def least_seconds(
    runs: Mapping[str, Callable[[], object]], clock: Callable[[], float] = process_time, tries: int = 5
) -> dict[str, float]:
    """The least of several tries, in which all take turns."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(tries):
        for name, run in runs.items():
            started = clock()
            run()
            best[name] = min(best[name], clock() - started)
    return best


def fit_command(work: Work, flags: Sequence[str], out: Path) -> list[object]:
    program = [sys.executable, "-m", "fedlightning", "fit", "--allow-import=benchmarks"]
    return [*program, f"--config={work.config}", *work.flags, *flags, f"--out={out}"]


def rounds_in(run: Path) -> list[list[dict]]:
    """For each round so far, the ranks' entries in the log of devices."""
    path = run / "devices.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["ranks"] for line in lines]


def metrics_in(run: Path) -> dict:
    return json.loads((run / "metrics.json").read_text())
