"""A round of 100 clients out of 1,000 and out of 10,000, on simulated data: its time, and the ranks' memory."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from time import sleep

import psutil

from benchmarks.timing import fit_command, metrics_in, rounds_in
from benchmarks.works import ROOT, crowd
from fedlightning.display import table

ROUNDS = 50
MARKS = (5, 25, 45)


def watch(clients: int, run: Path) -> list[object]:
    command = fit_command(crowd(clients), [f"--rounds={ROUNDS}", "--accelerator=cpu", "--devices=2"], run)
    quiet, memory = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, {}
    with psutil.Popen(list(map(str, command)), cwd=ROOT, **quiet) as process:
        while process.poll() is None:
            sleep(0.1)
            for mark in set(MARKS) - set(memory):
                if len(rounds_in(run)) >= mark:
                    with suppress(psutil.NoSuchProcess, ValueError):
                        # `shared` is the mapped cache, which the system takes back when it needs the room.
                        memory[mark] = max(
                            m.rss - m.shared for m in map(psutil.Process.memory_info, process.children())
                        )
    seconds = metrics_in(run)["seconds"]
    times = [f"{seconds[phase] / ROUNDS * 1000:,.0f}" for phase in ("train", "evaluate")]
    return [
        f"{clients:,}",
        *times,
        *(f"{memory.get(mark, 0) / 2**20:,.0f}" for mark in MARKS),
        f"{seconds['total']:.1f}",
    ]


def main() -> None:
    head = ["clients", "training a round (ms)", "evaluation (ms)", *(f"MiB, round {mark}" for mark in MARKS), "run (s)"]
    with tempfile.TemporaryDirectory() as folder:
        print(table([head, *(watch(clients, Path(folder, str(clients))) for clients in (1000, 10_000))]))


if __name__ == "__main__":
    main()
