"""A recipe on sites that it has never seen: `python -m benchmarks.unseen SITES.yaml [--seeds 0 1] [settings of fit]`.

Each client in turn is left out of everything. Its captures are then scored whole, at the threshold 0.5, and its benign
ones again without their replies. Last comes the ordinary test split.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

import fedlightning
from benchmarks.works import ROOT
from fedlightning.datamodules.sources import SitesFile
from fedlightning.dataset import BENIGN
from fedlightning.detection.drill import drill
from fedlightning.detection.inputs import batches_of
from fedlightning.runs.trained import TrainedRun
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.extract import Capture

SLOW_CAPTURES = "WebDDoS|optionallyACK"  # about one packet a second
LARGE = 200  # benign windows


def without_replies(capture: Capture, reader: CaptureReader) -> Iterator[np.ndarray]:
    """Only the packets from the end that a flow is first seen from."""
    first: dict[int, int] = {}
    for packets in batches_of(capture, reader):
        sides = zip(packets["flow"].tolist(), packets["side"].tolist(), strict=True)
        yield packets[[first.setdefault(flow, side) == side for flow, side in sides]]


def windows_of(found: dict) -> pd.DataFrame:
    rows = [{"name": c["name"], "label": label, **n} for c in found["captures"] for label, n in c["windows"].items()]
    return pd.DataFrame(rows).assign(share=lambda table: table["flagged"] / table["all"])


def judge(config: Path, sites: str, flags: list[str], folder: Path) -> tuple[dict[str, float], pd.DataFrame]:
    """The figures of one seed, and the windows flagged in each capture."""
    flags, entries = [f"--data.path={sites}", *flags], SitesFile(sites).entries()
    whole, stripped, false_alerts, hours = [], [], 0, 0.0
    for number, client in enumerate(dict.fromkeys(entry.client for entry in entries)):
        fedlightning.fit(config, [*flags, f"--control.unseen_client={client}"], out=folder / str(number), quiet=True)
        detector = TrainedRun.open(folder / str(number)).detector()
        captures = [capture for entry in entries if entry.client == client for capture in entry.captures]
        found = drill(detector, captures)
        whole.append(windows_of(found))
        false_alerts, hours = false_alerts + found["false_alerts"], hours + found["hours"]
        clean = [capture for capture in captures if capture.labels == (BENIGN,)]
        stripped.append(windows_of(drill(detector, clean, without_replies)))
    table, one_way = pd.concat(whole), pd.concat(stripped)
    benign, attacks = table[table["label"] == BENIGN], table[table["label"] != BENIGN]
    slow = attacks["name"].str.contains(SLOW_CAPTURES)
    figures = {
        "recall": attacks["share"][~slow].mean(),
        "false positives, pooled": benign["flagged"].sum() / benign["all"].sum(),
        "false positives, large captures": benign["share"][benign["all"] >= LARGE].mean(),
        "false positives, no replies": one_way["flagged"].sum() / one_way["all"].sum(),
        **{f"recall, {Path(name).name}": share for name, share in attacks[slow][["name", "share"]].to_numpy()},
        f"false alerts in {hours:.1f} hours": false_alerts,
        "accuracy, ordinary split": fedlightning.fit(config, flags, out=folder / "all", quiet=True)["test"]["accuracy"],
    }
    return figures, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sites")
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "plant.yaml")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments, flags = parser.parse_known_args()
    figures, tables = {}, []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            figures[seed], table = judge(arguments.config, arguments.sites, [*flags, f"--seed={seed}"], Path(folder))
        tables.append(table)
    by_capture = pd.concat(tables).groupby(["name", "label"], sort=False).agg({"all": "max", "share": fmean})
    print(by_capture.query("share > 0 or label != @BENIGN").round(4).to_string(), end="\n\n")
    print(pd.DataFrame(figures).assign(mean=lambda table: table.mean(axis="columns")).round(4).to_string())


if __name__ == "__main__":
    main()
