"""Each strategy's defaults beside FedAvg, on each shipped model: python -m benchmarks.defaults GAS.arff SITES.yaml

Prints the best round's validation accuracy less FedAvg's, in points. Ten IID clients train four rounds of one epoch.
"""

import argparse
import inspect
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import fedlightning
from fedlightning import strategies

STRATEGIES = [
    name
    for name, found in inspect.getmembers(strategies, inspect.isclass)
    if issubclass(found, strategies.FedAvg) and found is not strategies.FedAvg
]
SHORT_RUN = {"rounds": 4, "local.epochs": 1, "participation": 1, "best_by": "accuracy", "devices": 1, "compile": False}
SHORT_RUN |= {"partition": "IID", "partition.clients": 10}


def runs(table: str, sites: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A config and its settings, for each model."""
    for model in ("FedDynST", "LucidCNN", "MLP", "FedDDoS"):
        yield "feddynst_sites", {"model": model, "data.path": sites}
    yield "plant", {"model": "FloodNet", "data.path": sites, "data.simulated_episodes": 0, "local.schedule": "constant"}
    for model in ("RNN", "LSTM", "CNNGRU", "RBTNet"):
        yield "rbtnet_scada", {"model": model, "data.path": table}


def validation_accuracy(config: str, settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics = fedlightning.fit(config, SHORT_RUN | settings, out=folder, quiet=True)
    return metrics["history"][metrics["best_round"] - 1]["validation"]["accuracy"]


def print_gaps(config: str, settings: dict[str, Any], names: Sequence[str]) -> None:
    baseline = validation_accuracy(config, settings | {"strategy": "FedAvg"})
    gaps = (
        f"{name} {100 * (validation_accuracy(config, settings | {'strategy': name}) - baseline):+.1f}" for name in names
    )
    print(f"{settings['model']}: FedAvg {baseline:.3f}; {', '.join(gaps)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="SCADA2014's gas pipeline")
    parser.add_argument("sites", help="a sites file with attacks")
    parser.add_argument("--seed", type=int, default=10, help="results are reported on the seeds below 10")
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, choices=STRATEGIES)
    parser.add_argument("--rounds", type=int, default=SHORT_RUN["rounds"])
    arguments = parser.parse_args()
    for config, settings in runs(arguments.table, arguments.sites):
        print_gaps(config, settings | {"seed": arguments.seed, "rounds": arguments.rounds}, arguments.strategies)


if __name__ == "__main__":
    main()
