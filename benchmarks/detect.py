"""`detect` as a whole process, beside nfdump's `nfpcapd`: `python -m benchmarks.detect DETECTOR…`.

The made-up captures are those of `benchmarks.captures`, and others for the memory. Each detector is first calibrated
on the polling, so that every monitor is on. nfpcapd only collects flows.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.captures import CLIENTS, SERVER, START_US, flood, polling, write_capture
from benchmarks.timing import time_processes
from fedlightning.display import table

DAY_PACKETS = 4 * 86_400


def varied_flood(records: np.ndarray, number: np.ndarray) -> None:
    """No two windows are the same."""
    flood(records, number)
    records["window"], records["length"] = number * 40_503, records["length"] + number // 65_536 % 1000


def flood_in_one_slot(records: np.ndarray, number: np.ndarray) -> None:
    flood(records, number)
    records["seconds"], records["microseconds"] = np.divmod(START_US + number // 2, 10**6)


def slow_polling(records: np.ndarray, number: np.ndarray) -> None:
    """A thousand packets a second, so that slots are many."""
    polling(records, number)
    records["seconds"], records["microseconds"] = np.divmod(START_US + number * 1000, 10**6)


def subnet_flood(records: np.ndarray, number: np.ndarray) -> None:
    flood(records, number)
    records["dst"] = SERVER + number * 40_503 % 65_000


def days(records: np.ndarray, number: np.ndarray) -> None:
    """Four packets a second of polling on new connections and of new clients, and a flood in every hour."""
    polling(records, number)
    end = np.where(number % 2 == 0, "src", "dst")
    for name in ("src", "dst"):
        records[f"{name}_port"] = np.where(end == name, 32_768 + number // 400 % 28_000, records[f"{name}_port"])
        records[name] = np.where((end == name) & (number % 1000 < 2), CLIENTS + 256 + number // 1000, records[name])
    flooded = records[number % 14_400 < 1000].copy()
    flood(flooded, number[number % 14_400 < 1000])
    records[number % 14_400 < 1000] = flooded
    records["seconds"], records["microseconds"] = np.divmod(START_US + number * 250_000, 10**6)


SPEED = [(polling, 100), (polling, 10**7), (slow_polling, 10**7)]
SPEED += [(each, 2 * 10**6) for each in (flood, varied_flood, subnet_flood)]
MEMORY = [(flood, 10**7), (flood_in_one_slot, 10**7), (days, 3 * DAY_PACKETS), (days, 30 * DAY_PACKETS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    options, program = parser.parse_args(), [sys.executable, "-m", "fedlightning"]
    rows: list[list[object]] = [["traffic", "packets", "program", "seconds", "peak MiB"]]
    with tempfile.TemporaryDirectory() as folder:
        path, copies = Path(folder, "capture.pcap"), {}
        write_capture(path, polling, 10**6)
        for number, detector in enumerate(options.detectors):
            copies[detector.name] = copy = shutil.copytree(detector, Path(folder, str(number)))
            time_processes([[*program, "calibrate", copy, path, "--all-normal"]])
        for fill, packets in SPEED + MEMORY:
            write_capture(path, fill, packets)
            commands = {name: [*program, "detect", copy, path] for name, copy in copies.items()}
            if (fill, packets) in SPEED and shutil.which("nfpcapd"):
                commands["nfpcapd"] = ["nfpcapd", "-r", path, "-w", tempfile.mkdtemp(dir=folder)]
            for name, command in commands.items():
                runs = [time_processes([command]) for _ in range(options.repeats if (fill, packets) in SPEED else 1)]
                seconds, peak_mib = map(statistics.median, zip(*runs, strict=True))
                rows.append([fill.__name__, packets, name, f"{seconds:.2f}", round(peak_mib)])
                print(*rows[-1], file=sys.stderr)
    print(table(rows))


if __name__ == "__main__":
    main()
