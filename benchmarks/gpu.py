"""20 rounds of each work on one GPU, on simulated data, and the gain that more GPUs are predicted to give.

The prediction: on N GPUs a round takes 1/N of its time on one, but no less than its largest client takes alone. It
leaves out the exchange between the ranks, so it is an upper bound.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import fedlightning
from benchmarks.timing import rounds_in
from benchmarks.works import WORKS, Work
from fedlightning.config.reading import load_config
from fedlightning.display import table

GPUS = (2, 4, 8)


def measure(work: Work, folder: Path) -> list[object]:
    flags, options = [*work.flags, "--accelerator=cuda", "--devices=1", "--rounds=20"], {"allow_import": ["benchmarks"]}

    def fit(name: str, *more: str) -> dict:
        return fedlightning.fit(work.config, [*flags, *more], out=folder / name, quiet=True, **options)

    full, halved = fit("full"), fit("halved", "--local.precision=bfloat16")
    fit("alone", "--participation=1e-9", "--rounds=5", "--compile=true", f"--stack={full['stack']}")
    local = load_config(work.config, flags, **options)[0].local
    steps = fedlightning.prepare(work.config, flags, **options).split_counts()["train"].map(local.steps)
    step_seconds = median(rank["busy_seconds"] / steps[rank["clients"][0]] for (rank,) in rounds_in(folder / "alone"))

    rounds = [
        (rank["busy_seconds"], steps[rank["clients"]].max() * step_seconds) for (rank,) in rounds_in(folder / "full")
    ]
    server = full["seconds"]["train"] - sum(busy for busy, _ in rounds)
    predicted = [server + sum(min(busy, max(busy / gpus, least)) for busy, least in rounds) for gpus in GPUS]
    return [
        work.title,
        full["steps"],
        f"{step_seconds * 1000:.3f}",
        *(f"{run['seconds']['train']:.1f} ({run['test']['accuracy']:.3f})" for run in (full, halved)),
        *(f"{full['seconds']['train'] / seconds:.2f}" for seconds in predicted),
    ]


def main() -> None:
    head = ["", "steps", "lone step (ms)", "float32, s (accuracy)", "bfloat16", *(f"predicted, {n} GPUs" for n in GPUS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=["edge", "cic", "crowd", "rbtnet"])
    with tempfile.TemporaryDirectory() as folder:
        print(table([head, *(measure(WORKS[name], Path(folder, name)) for name in parser.parse_args().works)]))


if __name__ == "__main__":
    main()
