"""FedDynST's 20 rounds at the Edge-IIoTset client sizes, on simulated data: fedlightning beside pfl-research.

Both get the same scaled windows, client draws, batch size and epochs, FedAvg, and two workers of one thread each.
Run it with `make benchmark`, which installs pfl in an environment of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

import fedlightning
from fedlightning.config import load_config
from fedlightning.dataset import Split
from fedlightning.display import table
from fedlightning.job import Job

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs" / "feddynst_edge.yaml"
WORKERS = 2


class Timing(NamedTuple):
    rounds_seconds: float
    process_seconds: float
    steps: int
    accuracy: float


def export_work(flags: list[str], path: Path) -> None:
    """Store the samples, draws and static graph that our run will use, for pfl."""
    settings, _ = load_config(CONFIG, flags)
    job = Job.build(settings, fedlightning.prepare(CONFIG, flags), perf_counter())
    tests = [shard.tensors(Split.GLOBAL_TEST) for shard in job.shards]
    work = {
        "samples": [shard.tensors(Split.TRAIN) for shard in job.shards],
        "test": [torch.cat(parts) for parts in zip(*tests, strict=True)],
        "draws": job.federation.plan.clients,
        "static_graph": job.federation.model.heat_maps()["static graph"],
        "local": asdict(settings.local),
    }
    torch.save(work, path)


def time_ours(flags: list[str], folder: Path) -> Timing:
    command = [sys.executable, "-m", "fedlightning", "fit", f"--config={CONFIG}", *flags, f"--out={folder / 'run'}"]
    started = perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    seconds, metrics = perf_counter() - started, json.loads((folder / "run" / "metrics.json").read_text())
    return Timing(metrics["seconds"]["train"], seconds, metrics["steps"], metrics["test"]["accuracy"])


def time_pfl(python: Path, folder: Path) -> Timing:
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
        "PFL_PYTORCH_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    started = perf_counter()
    commands = [[python, "-m", "benchmarks.pfl_worker", folder, str(rank), str(WORKERS)] for rank in range(WORKERS)]
    workers = [subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) for command in commands]
    if any([worker.wait() for worker in workers]):  # noqa: C419 - wait for all
        sys.exit("A pfl worker failed.")
    seconds = perf_counter() - started
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(WORKERS)]
    steps = sum(result["steps"] for result in results)
    return Timing(max(result["seconds"] for result in results), seconds, steps, results[0]["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl-python", type=Path, required=True, help="a Python that has pfl and torch")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs, each with another seed")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()

    rows: list[list[object]] = [["", "steps", "rounds (s)", "process (s)", "simulated test accuracy"]]
    ratios = []
    for seed in range(arguments.repeats):
        flags = [f"--seed={seed}", f"--rounds={arguments.rounds}", f"--devices={WORKERS}"]
        flags += ["--strategy=FedAvg", "--accelerator=cpu", "--compile=true"]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            export_work(flags, folder / "work.pt")
            ours, pfl = time_ours(flags, folder), time_pfl(arguments.pfl_python.absolute(), folder)
        if ours.steps != pfl.steps:
            sys.exit(f"Not the same work: {ours.steps} steps here, {pfl.steps} in pfl.")
        for label, run in (("fedlightning", ours), ("pfl-research", pfl)):
            figures = f"{run.rounds_seconds:.1f}", f"{run.process_seconds:.1f}", f"{run.accuracy:.3f}"
            rows.append([f"seed {seed}, {label}", run.steps, *figures])
        ratios.append((pfl.rounds_seconds / ours.rounds_seconds, pfl.process_seconds / ours.process_seconds))
    rounds, process = map(median, zip(*ratios, strict=True))
    print(f"{table(rows)}\n\nMedian ratio: rounds {rounds:.2f}×, whole process {process:.2f}×")
    print("The accuracy is of the best round here, and of the last round in pfl.")


if __name__ == "__main__":
    main()
