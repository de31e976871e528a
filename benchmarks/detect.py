"""`detect` as a whole process, beside tshark: `python -m benchmarks.detect DETECTOR…`.

The made-up captures are those of `benchmarks.captures`, and a flood of 10 million flows in one slot.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.captures import START_US, flood, polling, write_capture
from benchmarks.timing import time_processes
from fedlightning.display import table

TSHARK_PACKETS = 200_000


def varied_flood(records: np.ndarray, number: np.ndarray) -> None:
    """No two windows are the same."""
    flood(records, number)
    records["window"], records["length"] = number * 40_503, records["length"] + number // 65_536 % 1000


def flood_in_one_slot(records: np.ndarray, number: np.ndarray) -> None:
    flood(records, number)
    records["seconds"], records["microseconds"] = np.divmod(START_US + number // 2, 10**6)


WORKS = [(polling, 100), (polling, 10**7), (flood, 2 * 10**6), (varied_flood, 2 * 10**6), (flood_in_one_slot, 10**7)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="+", type=Path)
    detectors = parser.parse_args().detectors
    rows: list[list[object]] = [["traffic", "packets", "program", "seconds", "packets/s", "peak MiB"]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.pcap")
        for fill, packets in WORKS:
            write_capture(path, fill, packets)
            detect = [sys.executable, "-m", "fedlightning", "detect"]
            commands = {each.name: ([*detect, each.resolve(), path], packets) for each in detectors}
            if fill in (polling, flood) and packets > TSHARK_PACKETS:
                fields = ["-T", "fields", "-e", "ip.src", "-e", "tcp.flags"]
                commands["tshark"] = ["tshark", "-n", "-r", path, "-c", TSHARK_PACKETS, *fields], TSHARK_PACKETS
            for name, (command, count) in commands.items():
                seconds, peak_mib = time_processes([command])
                rows.append([fill.__name__, count, name, f"{seconds:.2f}", round(count / seconds), round(peak_mib)])
    print(table(rows))


if __name__ == "__main__":
    main()
