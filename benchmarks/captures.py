"""Captures to windows on one core, beside dpkt's decoding of the same files: `python -m benchmarks.captures`.

Two made-up captures at 20,000 packets a second: Modbus polling on 200 connections, and a SYN flood in which every
packet is a new flow. Each is read at two sizes, in a fresh process with an empty window cache, to show peak memory.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import dpkt
import numpy as np

from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract
from fedlightning.traffic.windows.rules import Rule

PACKET_GAP_US = 50
CONNECTIONS = 200
BLOCK_PACKETS = 100_000
DPKT_PACKETS = 200_000
START_US = 1_700_000_000 * 10**6
CLIENTS, SERVER, MODBUS_PORT = 0x0A000100, 0x0A000001, 502
SYN, PUSH_ACK = 0x02, 0x18

RECORD = np.dtype(
    [
        *[(name, "<u4") for name in ("seconds", "microseconds", "captured", "wire")],
        ("macs", "V12"),
        *[(name, ">u2") for name in ("ethertype", "version", "length", "id", "fragment", "ttl_protocol", "checksum")],
        *[("src", ">u4"), ("dst", ">u4"), ("src_port", ">u2"), ("dst_port", ">u2"), ("seq", ">u4"), ("ack", ">u4")],
        *[("header_length", "u1"), ("flags", "u1"), ("window", ">u2"), ("checksum_urgent", ">u4")],
        *[("transaction", ">u2"), ("protocol", ">u2"), ("modbus_length", ">u2"), ("unit", "u1"), ("function", "u1")],
        ("registers", ">u4"),
    ]
)
FRAME_BYTES = RECORD.itemsize - RECORD.fields["macs"][1]
IP_BYTES = RECORD.itemsize - RECORD.fields["version"][1]
SYN_IP_BYTES = RECORD.fields["transaction"][1] - RECORD.fields["version"][1]

Result = TypeVar("Result")


def polling(records: np.ndarray, number: np.ndarray) -> None:
    client, reply, poll = CLIENTS + number // 2 % CONNECTIONS, number % 2 == 1, number // (2 * CONNECTIONS)
    records["src"], records["dst"] = np.where(reply, SERVER, client), np.where(reply, client, SERVER)
    records["src_port"], records["dst_port"] = (
        np.where(reply, MODBUS_PORT, 40_000),
        np.where(reply, 40_000, MODBUS_PORT),
    )
    records["length"], records["flags"], records["seq"], records["ack"] = IP_BYTES, PUSH_ACK, 12 * poll, 12 * poll
    records["transaction"], records["modbus_length"], records["unit"], records["function"] = poll, 6, 1, 3


def flood(records: np.ndarray, number: np.ndarray) -> None:
    records["src"], records["dst"] = number * 2_654_435_761, SERVER  # an odd factor repeats no address
    records["src_port"], records["dst_port"] = 1024 + number % 60_000, MODBUS_PORT
    records["length"], records["flags"], records["seq"] = SYN_IP_BYTES, SYN, number


def write_capture(path: Path, fill: Callable[[np.ndarray, np.ndarray], None], packets: int) -> None:
    with path.open("wb") as file:
        dpkt.pcap.Writer(file)  # writes the file's header
        for first in range(0, packets, BLOCK_PACKETS):
            number = np.arange(first, min(first + BLOCK_PACKETS, packets))
            records = np.zeros(len(number), RECORD)
            records["seconds"], records["microseconds"] = np.divmod(START_US + number * PACKET_GAP_US, 10**6)
            records["captured"] = records["wire"] = FRAME_BYTES
            records["ethertype"], records["version"], records["ttl_protocol"] = 0x0800, 0x4500, 0x4006
            records["id"], records["header_length"], records["window"] = number, 0x50, 8192
            fill(records, number)
            file.write(records.tobytes())


def ours(path: Path, warm_up: Path) -> tuple[float, float]:
    """Seconds from the file to cached windows under one labelling rule, and the process's peak memory in MiB."""
    rules = (Rule("attack", port=1024),)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDLIGHTNING_CACHE"] = cache
        extract(Capture((warm_up,), "benign", rules), WindowSettings(), Caps(), seed=0)  # loads the machine code
        start = time.perf_counter()
        extract(Capture((path,), "benign", rules), WindowSettings(), Caps(), seed=0)
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def dpkt_packets_per_second(path: Path) -> float:
    """Decoding alone, down to TCP: no flows, labels or features."""
    with path.open("rb") as file:
        start = time.perf_counter()
        frames = islice(dpkt.pcap.Reader(file), DPKT_PACKETS)
        decoded = sum(isinstance(dpkt.ethernet.Ethernet(frame).data.data, dpkt.tcp.TCP) for _, frame in frames)
        return decoded / (time.perf_counter() - start)


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packets", type=int, nargs="+", default=[1_000_000, 10_000_000], help="the captures' sizes")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    options = parser.parse_args()
    print("| Traffic | Packets | To windows, packets/s | dpkt decoding, packets/s | Ratio | Peak memory, MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path, warm_up = Path(folder, "capture.pcap"), Path(folder, "warm-up.pcap")
        write_capture(warm_up, polling, 100)
        in_fresh_process(ours, warm_up, warm_up)  # compiles, if need be
        for fill in polling, flood:
            for packets in options.packets:
                write_capture(path, fill, packets)
                runs = [
                    (*in_fresh_process(ours, path, warm_up), in_fresh_process(dpkt_packets_per_second, path))
                    for _ in range(options.repeats)
                ]
                seconds, peak_mib, dpkt_rate = map(statistics.median, zip(*runs, strict=True))
                rate = packets / seconds
                cells = f"{packets:,} | {rate:,.0f} | {dpkt_rate:,.0f} | {rate / dpkt_rate:.1f}× | {peak_mib:.0f}"
                print(f"| {fill.__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
