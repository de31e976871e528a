"""`serve` and `join` as real processes, each in a network namespace, with secure aggregation. It needs root, on Linux.

overhead: a round with next to no training, beside the same in Flower's deployment runtime.
plant:    the `plant` recipe across the clients of --sites. Other flags are its settings, such as `--rounds 2`.
twenty:   twenty sites, three rounds.
delay:    the federation of `overhead`, with 100 ms of delay in each direction.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

import pytest
import torch
import yaml

from benchmarks.flower_sites import flower_round_ends
from benchmarks.timing import metrics_in
from benchmarks.works import ROOT
from fedlightning import kits
from fedlightning.callbacks import Callback
from fedlightning.display import number, table
from fedlightning.federation.progress import Progress, RoundReport
from tests.deployment.namespaces import machines

# About 100,000 weights, and one step a round on simulated rows.
LIGHT = [
    "--config=rbtnet_table",
    "--data=benchmarks.works.MadeUpRows",
    "--data.rows=100",
    "--model=MLP",
    "--model.hidden=294",
    "--local.epochs=1",
    "--local.drop_last=false",
    "--compile=false",
]
FLOWER_ROUNDS = 3
DELAY_SECONDS = 0.1


class RoundEnds(Callback):
    """Stores the coordinator's clock at the end of each round, from round 0."""

    def __init__(self, path: str) -> None:
        self.path, self.ends = Path(path), list[float]()

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        self.ends.append(perf_counter())

    def on_fit_end(self, metrics: dict) -> None:
        self.path.write_text(json.dumps(self.ends))


class Timing(NamedTuple):
    """The seconds to the exits count from the start of the processes."""

    metrics: dict
    weights: int
    round_ends: list[float]
    coordinator_seconds: float
    last_site_seconds: float


def federate(
    sites: Sequence[str],
    serve_flags: Sequence[str],
    join_flags: Sequence[str],
    limit_seconds: float,
    delay_seconds: float = 0.0,
    cache: Path | None = None,
) -> Timing:
    """Run a federation to its end. Each party has a cache of its own, which begins empty unless `cache` keeps it."""
    with tempfile.TemporaryDirectory() as top, machines(sites, delay_seconds) as network:
        folder = Path(top)
        kits(folder / "kits", sites=sites, coordinator=network.address)

        def start(party: str, command: str, *flags: str) -> subprocess.Popen:
            program = [sys.executable, "-m", "fedlightning", command, "--allow-import=benchmarks"]
            places = [f"--kit={folder / 'kits' / party}", f"--out={folder / 'runs' / party}"]
            variables = os.environ | {"FEDLIGHTNING_CACHE": str((cache or folder / "caches").absolute() / party)}
            with (folder / f"{party}.log").open("w") as log:
                options = {"cwd": ROOT, "env": variables, "stdout": log, "stderr": log}
                return network.start(party, [*program, *places, *flags], **options)

        ends = folder / "round_ends.json"
        callbacks = json.dumps([{"class_path": "benchmarks.sites.RoundEnds", "init_args": {"path": str(ends)}}])
        started = perf_counter()
        processes = {"coordinator": start("coordinator", "serve", *serve_flags, f"--callbacks={callbacks}")}
        processes |= {site: start(site, "join", *join_flags) for site in sites}
        exits = wait_for_exits(processes, folder, started + limit_seconds)
        run = folder / "runs" / "coordinator"
        state = torch.load(run / "checkpoints" / "best.ckpt", weights_only=True)["state_dict"]
        return Timing(
            metrics_in(run),
            sum(tensor.numel() for tensor in state.values()),
            json.loads(ends.read_text()),
            exits["coordinator"] - started,
            max(exits[site] for site in sites) - started,
        )


def wait_for_exits(processes: dict[str, subprocess.Popen], logs: Path, deadline: float) -> dict[str, float]:
    """The clock at each party's exit. The first failure ends the benchmark, as the others would wait for ever."""
    exits: dict[str, float] = {}
    while running := [party for party in processes if party not in exits]:
        sleep(0.1)
        for party in running:
            status = processes[party].poll()
            if status == 0:
                exits[party] = perf_counter()
            elif status is not None or perf_counter() > deadline:
                fault = "was still running at --limit_seconds" if status is None else f"ended with status {status}"
                sys.exit(f"{(logs / f'{party}.log').read_text()}\n{party} {fault}.")
    return exits


def federate_lightly(sites: int, rounds: int, limit_seconds: float, delay_seconds: float = 0.0) -> Timing:
    return federate(
        site_names(sites), [*LIGHT, f"--rounds={rounds}"], ["--disclose=classes"], limit_seconds, delay_seconds
    )


def site_names(count: int) -> list[str]:
    return [f"site-{index}" for index in range(count)]


def seconds_a_round(ends: Sequence[float]) -> float:
    """The mean time between the ends of rounds. It leaves out round 1, which holds start-up."""
    return (ends[-1] - ends[1]) / (len(ends) - 2)


def our_seconds_a_round(timing: Timing) -> float:
    """Sites train ahead as they evaluate, so the last round holds no training. It is left out too."""
    return seconds_a_round(timing.round_ends[:-1])


def overhead(options: argparse.Namespace) -> str:
    sites = options.site_count or 4
    timing = federate_lightly(sites, 30, options.limit_seconds)
    ends = flower_round_ends(options.flower, site_names(sites), timing.weights, FLOWER_ROUNDS, options.limit_seconds)
    ours, flower = our_seconds_a_round(timing), seconds_a_round(ends)
    rows = [
        ["", "TLS", "secure aggregation", "rounds", "seconds a round", "share of Flower's"],
        ["fedlightning", "mutual", "on", timing.metrics["rounds"], f"{ours:.3f}", f"{ours / flower:.3f}"],
        ["Flower, NumPy only", "on", "off", FLOWER_ROUNDS, f"{flower:.3f}", "1"],
        ["our target", "", "", "", "0.5", "0.1"],
    ]
    return f"{sites} sites, {timing.weights:,} weights, next to no training on simulated data:\n{table(rows)}"


def plant(options: argparse.Namespace) -> str:
    if options.sites is None:
        return "plant was not run: it needs --sites FILE."
    sites = list(yaml.safe_load(options.sites.read_text())["clients"])
    join_flags = [f"--data.path={options.sites.absolute()}"]
    serve_flags = ["--config=plant", *options.settings]
    timing = federate(sites, serve_flags, join_flags, options.limit_seconds, cache=options.cache)
    rows = [*exit_rows(timing), ["test accuracy", number(timing.metrics["test"]["accuracy"])]]
    caches = f"the caches in {options.cache}" if options.cache else "empty caches"
    data = "captures and simulated episodes" if timing.metrics["simulated_added"] else "captures"
    return f"plant on {data}, with {caches} (target: 60 rounds in 180 seconds):\n{table(rows)}"


def twenty(options: argparse.Namespace) -> str:
    timing = federate_lightly(options.site_count or 20, 3, options.limit_seconds)
    return f"Many sites, {timing.weights:,} weights, simulated data:\n{table(exit_rows(timing))}"


def delay(options: argparse.Namespace) -> str:
    timing = federate_lightly(options.site_count or 4, 10, options.limit_seconds, DELAY_SECONDS)
    title = f"{DELAY_SECONDS * 1000:g} ms of delay in each direction, {timing.weights:,} weights, simulated data"
    return f"{title}:\n{table(exit_rows(timing))}"


def exit_rows(timing: Timing) -> list[list[object]]:
    rounds = timing.metrics["rounds"]
    return [
        ["sites", len(timing.metrics["sites"])],
        ["rounds", rounds],
        ["seconds a round", f"{our_seconds_a_round(timing):.3f}" if rounds >= 3 else "-"],
        ["seconds to the coordinator's exit", f"{timing.coordinator_seconds:.1f}"],
        ["seconds to the last site's, which also trains alone", f"{timing.last_site_seconds:.1f}"],
    ]


PARTS = {part.__name__: part for part in (overhead, plant, twenty, delay)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--flower", type=Path, default=ROOT / ".venv-flower", help="an environment that holds Flower")
    parser.add_argument("--sites", type=Path, metavar="FILE", help="plant's sites file, with a client for each site")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep plant's caches here, for a second run")
    parser.add_argument("--site_count", type=int, metavar="N", help="so many sites in every part but plant")
    parser.add_argument("--limit_seconds", type=float, default=900, help="give a federation up after so long")
    options, settings = parser.parse_known_args()
    if settings and not ("plant" in options.parts and options.sites):
        parser.error(f"only plant, with --sites, takes settings such as {settings[0]}")
    if "overhead" in options.parts and not (options.flower / "bin" / "flwr").exists():
        parser.error(f"{options.flower} does not hold Flower. Run `make .venv-flower/installed`.")
    options.settings = settings
    for name in options.parts:
        try:
            print(PARTS[name](options), end="\n\n", flush=True)
        except pytest.skip.Exception as error:  # how the tests' namespaces say that they cannot be made
            sys.exit(f"This benchmark cannot run here: {error}.")


if __name__ == "__main__":
    main()
