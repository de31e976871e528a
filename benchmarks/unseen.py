"""A recipe on networks that it has never seen: `python -m benchmarks.unseen SITES.yaml [--benign FOLDER] [settings]`.

Each client in turn is left out of everything. Its captures are then scored whole, at the threshold 0.5, and its benign
ones again without their replies. Last, a model of all clients is scored on the ordinary test split, and on the captures
of ordinary traffic in FOLDER. Every third of those by name is reported apart: keep it out of any tuning.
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
from fedlightning.detection.detector import Detector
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


def share_flagged(table: pd.DataFrame) -> float:
    return table["flagged"].sum() / table["all"].sum()


def detector_of(run: Path) -> Detector:
    return TrainedRun.open(run).detector()


def on_folds(config: Path, sites: str, flags: list[str], folder: Path) -> tuple[dict[str, float], pd.DataFrame]:
    """The figures of one seed, and the windows flagged in each capture."""
    entries = SitesFile(sites).entries()
    whole, stripped, false_alerts, hours = [], [], 0, 0.0
    for number, client in enumerate(dict.fromkeys(entry.client for entry in entries)):
        unseen = [*flags, f"--control.unseen_client={client}"]
        detector = detector_of(fedlightning.fit(config, unseen, out=folder / str(number), quiet=True).path)
        captures = [capture for entry in entries if entry.client == client for capture in entry.captures]
        found = drill(detector, captures)
        whole.append(windows_of(found))
        false_alerts, hours = false_alerts + found["false_alerts"], hours + found["hours"]
        clean = [capture for capture in captures if capture.labels == (BENIGN,)]
        stripped.append(windows_of(drill(detector, clean, without_replies)))
    table = pd.concat(whole)
    benign, attacks = table[table["label"] == BENIGN], table[table["label"] != BENIGN]
    slow = attacks["name"].str.contains(SLOW_CAPTURES)
    figures = {
        "recall": attacks["share"][~slow].mean(),
        "false positives, pooled": share_flagged(benign),
        "false positives, large captures": benign["share"][benign["all"] >= LARGE].mean(),
        "false positives, no replies": share_flagged(pd.concat(stripped)),
        **{f"recall, {Path(name).name}": share for name, share in attacks[slow][["name", "share"]].to_numpy()},
        f"false alerts in {hours:.1f} hours": false_alerts,
    }
    return figures, table


def on_ordinary_traffic(detector: Detector, folder: Path) -> tuple[dict[str, float], pd.DataFrame]:
    """As `on_folds`. The incidents are those of every monitor, and not only of the model."""
    captures = [Capture((file,), BENIGN) for file in sorted(folder.iterdir())]
    found = drill(detector, captures)
    table = windows_of(found)
    table["incidents"] = table["name"].map({each["name"]: each["false_alerts"] for each in found["captures"]})
    set_aside, figures = table[table["name"].isin([capture.name for capture in captures[2::3]])], {}
    for name, part in {folder.name: table, "every third": set_aside}.items():
        figures[f"{name}: false positives in {part['all'].sum():,} windows"] = share_flagged(part)
        figures[f"{name}: incidents in {len(part)} captures"] = part["incidents"].sum()
    one_way = drill(detector, captures, without_replies)
    figures[f"{folder.name}, no replies: false positives"] = share_flagged(windows_of(one_way))
    figures[f"{folder.name}, no replies: incidents"] = one_way["false_alerts"]
    return figures, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sites")
    parser.add_argument("--benign", type=Path, metavar="FOLDER", help="captures of ordinary traffic, from elsewhere")
    parser.add_argument("--folds", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "plant.yaml")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments, given = parser.parse_known_args()
    figures, tables = {}, []
    for seed in arguments.seeds:
        flags, results = [f"--data.path={arguments.sites}", *given, f"--seed={seed}"], []
        with tempfile.TemporaryDirectory() as folder:
            if arguments.folds:
                results.append(on_folds(arguments.config, arguments.sites, flags, Path(folder)))
            run = fedlightning.fit(arguments.config, flags, out=Path(folder, "all"), quiet=True)
            if arguments.benign:
                results.append(on_ordinary_traffic(detector_of(run.path), arguments.benign))
        figures[seed] = {name: value for found, _ in results for name, value in found.items()}
        figures[seed]["accuracy, ordinary split"] = run["test"]["accuracy"]
        tables += [table for _, table in results]
    if tables:
        by_capture = pd.concat(tables).groupby(["name", "label"], sort=False).agg({"all": "max", "share": fmean})
        print(by_capture.query("share > 0 or label != @BENIGN").round(4).to_string(), end="\n\n")
    print(pd.DataFrame(figures).assign(mean=lambda table: table.mean(axis="columns")).round(4).to_string())


if __name__ == "__main__":
    main()
