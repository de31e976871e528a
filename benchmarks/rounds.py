"""fedlightning beside pfl-research and a stock Lightning Trainer for each client, on simulated data.

All get the same scaled samples, client draws, batch size and epochs, FedAvg, and workers of one thread. Other flags
are settings of our runs, such as `--rounds 5`. `make benchmark` installs the peers in an environment of their own.
A cold run has no compiled code in the cache. Against bfloat16, a peer runs in both precisions.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import fit_command, metrics_in, time_processes
from benchmarks.works import WORKS, Work
from fedlightning.display import table
from fedlightning.runs.cache import cache_root

WARM, COLD = "fedlightning", "fedlightning, cold"
PEERS = {"pfl": "pfl-research", "pfl-ours": "pfl-research, our network", "trainer": "a Trainer for each client"}


class Timing(NamedTuple):
    steps: int
    rounds_seconds: float
    process_seconds: float
    peak_mib: float
    accuracy: float


def export_work(work: Work, flags: list[str], device: str, path: Path) -> str:
    """Store the samples, draws and model that our run will use, for the peers. Gives its precision."""
    import torch

    from fedlightning.config.reading import load_config
    from fedlightning.dataset import Split
    from fedlightning.simulation.run import Simulation

    settings, _ = load_config(work.config, work.flags + flags, ["benchmarks"])
    run = Simulation.build(settings, settings.deal(settings.data.load(settings.seed)))
    shards = [client.shard for client in run.backend.host.clients]
    model, draws = run.agreement.model, run.server.plan.clients
    tests = [shard.tensors(run.clients.test_split) for shard in shards]
    stored = {
        "samples": {client: shards[client].tensors(Split.TRAIN) for client in set().union(*draws)},
        "test": [torch.cat(parts) for parts in zip(*tests, strict=True)],
        "draws": draws,
        "model": type(model).__name__,
        "settings": dict(model.hparams),
        "state": model.state_dict(),
        "static_graph": model.heat_maps().get("static graph"),
        "local": asdict(settings.local),
        "device": device,
    }
    torch.save(stored, path)
    return settings.local.precision


def time_ours(work: Work, flags: list[str], run: Path, **variables: object) -> Timing:
    seconds, peak_mib = time_processes([fit_command(work, flags, run)], **variables)
    metrics = metrics_in(run)
    return Timing(metrics["steps"], metrics["seconds"]["train"], seconds, peak_mib, metrics["test"]["accuracy"])


def time_peer(python: Path, peer: str, precision: str, workers: int, folder: Path) -> Timing:
    commands = [[python, "-m", "benchmarks.peer", folder, peer, rank, workers, precision] for rank in range(workers)]
    seconds, peak_mib = time_processes(commands, OMP_NUM_THREADS=1)
    results = [json.loads((folder / f"{peer}.{rank}.json").read_text()) for rank in range(workers)]
    steps, rounds_seconds = sum(result["steps"] for result in results), max(result["seconds"] for result in results)
    return Timing(steps, rounds_seconds, seconds, peak_mib, results[0]["accuracy"])


def time_all(work: Work, arguments: argparse.Namespace, flags: list[str], folder: Path) -> dict[str, Timing]:
    device, workers = arguments.accelerator, arguments.workers
    flags = [*flags, f"--accelerator={device}", f"--devices={workers if device == 'cpu' else 1}"]
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # a child's peak memory starts from its parent's
        precision = apart.submit(export_work, work, flags, device, folder / "work.pt").result()
    timings = {}
    if arguments.cold:  # the samples stay cached, as the peers are given theirs
        for kind in ("steps", "inductor"):
            shutil.rmtree(cache_root() / kind, ignore_errors=True)
        timings[COLD] = time_ours(work, flags, folder / "cold")
    if work.compile_when_warm:
        flags = ["--compile=true", *flags]
        if arguments.cold:
            timings["fedlightning, compiling by request"] = time_ours(work, flags, folder / "compiling")
    timings[WARM] = time_ours(work, flags, folder / "warm")
    for peer in arguments.peers:
        for each in sorted({"float32", precision}):
            timings[f"{PEERS[peer]}, {each}"] = time_peer(arguments.peer_python.absolute(), peer, each, workers, folder)
    for name, timing in timings.items():
        if timing.steps != timings[WARM].steps:
            sys.exit(f"Not the same work: {timings[WARM].steps:,} steps here, and {timing.steps:,} in {name}.")
    return timings


def in_detail(work: Work, timings: dict[str, Timing], metrics: dict) -> str:
    ours = timings[WARM]
    rows: list[list[object]] = [["", "rounds (s)", "× ours", "process (s)", "× ours", "peak MiB", "accuracy"]]
    for name, (_, rounds, process, peak_mib, accuracy) in timings.items():
        figures = rounds, rounds / ours.rounds_seconds, process, process / ours.process_seconds
        rows.append([name, *(f"{figure:.2f}" for figure in figures), f"{peak_mib:,.0f}", f"{accuracy:.3f}"])
    phases = ", ".join(f"{name} {value:.2f}" for name, value in metrics["seconds"].items())
    title = f"{work.title}, simulated: {metrics['rounds']} rounds and {ours.steps:,} steps each"
    return f"{title}\n{table(rows)}\nOur seconds: {phases}\n"


def multiples_of_pfl(timings: dict[str, Timing]) -> list[str]:
    """Our speed in the rounds, and in the whole process warm and cold. pfl has the plain network, at its best."""
    names = [f"{PEERS['pfl']}, {precision}" for precision in ("float32", "bfloat16")]
    pfl = min((timings[name] for name in names if name in timings), key=lambda timing: timing.rounds_seconds)
    whole = [
        f"{pfl.process_seconds / timings[run].process_seconds:.2f}" if run in timings else "" for run in (WARM, COLD)
    ]
    return [f"{pfl.rounds_seconds / timings[WARM].rounds_seconds:.2f}", *whole]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--peer-python", type=Path, default=Path(sys.executable), help="one with pfl and lightning")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workers", type=int, default=2, help="processes; on a GPU, the peers' share it")
    parser.add_argument("--cold", action=argparse.BooleanOptionalAction, default=True, help="also run with no cache")
    arguments, flags = parser.parse_known_args()
    os.environ["FEDLIGHTNING_CACHE"] = str(cache_root() / "benchmark")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, as the peers have
    summary = [[f"× pfl's speed, on {arguments.accelerator}", "rounds", "whole process, warm", "cold"]]
    for work in (WORKS[name] for name in arguments.works):
        with tempfile.TemporaryDirectory() as folder:
            timings = time_all(work, arguments, flags, Path(folder))
            print(in_detail(work, timings, metrics_in(Path(folder, "warm"))), flush=True)
        if "pfl" in arguments.peers:
            summary.append([work.title, *multiples_of_pfl(timings)])
    print("The accuracy is of the best round here, and of the last round in the peers.")
    if summary[1:]:
        print(f"\n{table(summary)}")


if __name__ == "__main__":
    main()
