"""The command line of `test`, `predict` and `importance`. Each imports what it needs when it runs."""

import argparse
import json
from pathlib import Path
from typing import Any

from fedlightning import display

_FEATURES_SHOWN = 50


def run_test(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.detection.detector import MANIFEST

    if Path(arguments.run, MANIFEST).is_file() and not arguments.benign:  # spares the import of torch
        from fedlightning.detection.drill import drill_detector

        metrics = drill_detector(arguments.run, flags)
    else:
        from fedlightning.api import test

        metrics = test(arguments.run, flags, **_options(arguments, "benign"))
    if metrics.get("drill", {}).get("failures"):
        arguments.status = 2
    if arguments.json:
        return json.dumps(metrics, indent=2)
    parts = []
    if "test" in metrics:
        parts.append(display.other_data_table(metrics) if "samples" in metrics else display.scores_table(metrics))
    return "\n\n".join(parts + ([display.drill_table(metrics["drill"])] if "drill" in metrics else []))


def run_predict(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.api import predict

    predict(arguments.run, flags, **_options(arguments, "out split client details"))
    return "" if Path(arguments.out) == Path("/dev/stdout") else str(arguments.out)


def run_importance(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.api import importance

    found = importance(arguments.run, flags, **_options(arguments, "out split client benign score repeats max_samples"))
    title = "The {score} is {baseline:.4f} on {samples}. With one feature shuffled, it is worse by:"
    shown = found.head(_FEATURES_SHOWN)
    rows = zip(shown.feature, map(display.number, shown.importance), map(display.number, shown.deviation), strict=True)
    lines = [
        title.format_map(found.attrs),
        display.table([["feature", f"mean of {arguments.repeats}", "deviation"], *rows]),
    ]
    if len(found) > len(shown):
        lines.append(f"and {len(found) - len(shown):,} more features, which --out lists")
    return "\n".join(lines)


def add_arguments(
    test: argparse.ArgumentParser, predict: argparse.ArgumentParser, importance: argparse.ArgumentParser
) -> None:
    test.add_argument("run", metavar="RUN", help="a run folder, or a detector to test on the drill in --data.path")
    test.add_argument("--json", action="store_true", help="print JSON")
    predict.add_argument("--out", required=True, metavar="OUT.csv", help="a row for each sample")
    predict.add_argument("--details", action="store_true", help="add each sample's number, file and label as read")
    importance.add_argument("--out", metavar="OUT.csv", help="also write a row for each feature")
    importance.add_argument("--score", choices=display.CHOOSABLE_SCORES, default="f1", help="what is measured (f1)")
    importance.add_argument("--repeats", type=int, default=5, metavar="N", help="shuffles of each feature (5)")
    importance.add_argument("--max_samples", type=int, default=5000, metavar="N", help="draw so many at most (5000)")
    for command, default in ((predict, "test"), (importance, "validation")):
        command.add_argument("run", metavar="RUN", help="a run folder")
        command.add_argument(
            "--split", choices=("test", "validation", "train", "all"), help=f"which of the run's samples ({default})"
        )
        command.add_argument("--client", metavar="NAME", help="take this client's own model, from a personalised run")
    for command in (test, importance):
        command.add_argument(
            "--benign",
            action="append",
            default=[],
            metavar="CLASS",
            help="a label of the data, or the class of the model, that is no attack, if not benign, normal or 0",
        )


def _options(arguments: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in [*names.split(), "allow_import"]}
