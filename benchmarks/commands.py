"""Every command as a whole process, on made-up inputs of three sizes. Compiled code is cached, and data are not."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.captures import polling, write_capture
from benchmarks.timing import time_processes
from fedlightning.display import table

SIZES = [
    (50_000, 5_000),
    (2_000, 5_000),
    (50_000, 500_000),
    (500_000, 5_000_000),
]  # rows and packets; the first warms up
TABLE = "--config rbtnet_table --model MLP --rounds 2 --data.label y --data.path {0}/rows.csv"
COMMANDS = {
    "--help": "--help",
    "inspect": "inspect {0}/a.pcap",
    "inspect --packets": "inspect {0}/a.pcap --packets {0}/packets.csv",
    "fit, plant": "fit --config plant --data.path {0}/sites.yaml --out {0}/plant",
    "export, plant": "export {0}/plant --out {0}/detector",
    "calibrate": "calibrate {0}/detector {0}/a.pcap",
    "detect": "detect {0}/detector {0}/a.pcap",
    "test, a drill": "test {0}/detector --data.path {0}/sites.yaml",
    "prepare, a table": f"prepare {TABLE}",
    "fit, a table, MLP, 2 rounds": f"fit {TABLE} --out {{0}}/table",
    "test": "test {0}/table",
    "report": "report {0}/table",
    "export": "export {0}/table --out {0}/rows --benign a",
    "detect, a table": "detect {0}/rows {0}/rows.csv --scores {0}/scores.csv",
}
PYTHON = "import fedlightning, sys; fedlightning.fit(sys.argv[2], sys.argv[3:-2], out=sys.argv[-1])"


def write_inputs(rows: int, packets: int, folder: Path) -> None:
    rng = np.random.default_rng()
    attack = rng.random(rows) < 0.5  # easy to tell, as export refuses a model that has learned nothing
    cells = {f"c{n}": rng.normal(3 * attack).round(3) for n in range(19)} | {"kind": rng.choice(["tcp", "udp"], rows)}
    pd.DataFrame(cells | {"y": np.where(attack, "b", "a")}).to_csv(folder / "rows.csv", index=False)
    write_capture(folder / "a.pcap", polling, packets)
    (folder / "sites.yaml").write_text("clients: {site: [{files: a.pcap, label: benign}]}")


def measure(rows: int, packets: int, folder: Path) -> list[str]:
    write_inputs(rows, packets, folder)
    commands = [["-m", "fedlightning", *line.format(folder).split()] for line in COMMANDS.values()]
    commands.append(["-c", PYTHON, *TABLE.format(folder).split(), "--out", str(folder / "python")])
    timings = (time_processes([[sys.executable, *command]]) for command in commands)
    return [f"{seconds:.2f}" for seconds, _ in timings]


def main() -> None:
    columns = []
    with tempfile.TemporaryDirectory() as top:
        os.environ["FEDLIGHTNING_CACHE"] = str(Path(top, "cache"))
        for number, (rows, packets) in enumerate(SIZES):
            (folder := Path(top, str(number))).mkdir()
            columns.append([f"{rows:,} rows, {packets:,} packets", *measure(rows, packets, folder)])
    print(table(list(zip(["", *COMMANDS, "fedlightning.fit, the same table"], *columns[1:], strict=True))))


if __name__ == "__main__":
    main()
