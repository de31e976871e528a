"""Damages pieces of the simulated plant's captures, and reads them into windows.

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.traffic.fuzz --seconds 3600

A case follows from its number, which a failure prints: `--first NUMBER --cases 1` repeats it.
"""

import argparse
import faulthandler
import itertools
import random
import time
import tracemalloc
from collections import Counter

import dpkt
import numba
import numpy as np

from fedlightning.errors import UserError
from fedlightning.synthetic.plant import plant_folder
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import FlowTable
from tests.traffic import wire
from tests.traffic.capture import test_containers

MOST_BYTES, MOST_SECONDS = 2**28, 120  # for one case; the first also compiles
TUNNELS = [
    lambda frame: wire.frame(wire.erspan2(frame)),
    lambda frame: wire.frame(wire.erspan3(frame, extra=bytes(8))),
    lambda frame: wire.frame(wire.vxlan(frame)),
    lambda frame: wire.ethernet(wire.mpls(bytes(4) + frame, 7, 8)),
    lambda frame: wire.ethernet(wire.vlan((0x0800, frame[14:]), 5)),
    lambda frame: wire.ethernet(wire.ipv6(wire.options6(wire.fragment6(wire.gre((0x6558, frame)), more=1)))),
]


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.choice([1, 1, 2, 4])] = draw.choice([b"", b"\0", b"\xff", b"\xff" * 4, draw.randbytes(1)])
    return bytes(data[: draw.randint(0, 3 * len(data))])


def read_to_windows(data, chunk, slot_ns=wire.SECOND, max_flows=1 << 20):
    """The frames read, after checking that every used one is in a window or counted as overflow."""
    reader, table, given = CaptureReader(), FlowTable(3, slot_ns, max_flows, context=True), []
    for packets in reader.read(wire.Trickle(data, chunk), "damaged"):
        given.append(table.add(packets, np.zeros(len(packets), np.int32)))
    given.append(table.flush())
    assert sum(windows.rows["packets"].sum() for windows in given) + table.overflow == reader.tally.used
    assert all(np.isfinite(window_features(windows, 3)).all() for windows in given if len(windows.rows))
    return reader.tally.packets


def simulated_records():
    captures = []
    for path in sorted(plant_folder().rglob("*.pcap")):
        with path.open("rb") as file:
            captures.append(
                [(int(t * wire.SECOND), frame) for t, frame in itertools.islice(dpkt.pcap.Reader(file), 20_000)]
            )
    return captures


def make_case(captures, draw):
    records = draw.choice(captures)
    start = draw.randrange(len(records))
    records = records[start : start + draw.choice([1, 5, 50, 500])]
    for tunnel in draw.choices(TUNNELS, k=draw.choice([0, 0, 1, 2, 6])):
        records = [(moment, tunnel(frame)) for moment, frame in records]
    share = draw.choice([0, 0.1, 1])
    records = [(moment, damaged(frame, draw) if draw.random() < share else frame) for moment, frame in records]
    jumps = [0] * 20 + [wire.MILLISECOND, wire.SECOND, 10**8 * wire.SECOND]
    records = [(moment + draw.choice([-1, 1]) * draw.choice(jumps), frame) for moment, frame in records]
    order, link_type = draw.choice("<>"), draw.choice([1] * 20 + [0, 9, 101, 108, 113, 228, 229, 239, 276])
    data = wire.pcapng(records, order) if draw.random() < 0.4 else wire.pcap(records, link_type, order)
    if draw.random() < 0.3:
        data = damaged(data[:80], draw) + data[80:]
    if draw.random() < 0.5:
        data = damaged(data, draw)
    if draw.random() < 0.15:
        data = draw.choice(test_containers.PACKERS)(data)
        data = damaged(data, draw) if draw.random() < 0.5 else data
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--cases", type=int, default=2**62)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    assert numba.config.BOUNDSCHECK, "Set NUMBA_BOUNDSCHECK=1, and NUMBA_CACHE_DIR to an empty folder."
    captures, counts, peak = simulated_records(), Counter(), 0
    read_to_windows(wire.pcap(captures[0][:9]), 1 << 20), read_to_windows(wire.pcapng(captures[0][:9]), 1 << 20)
    started = time.monotonic()
    for case in range(arguments.first, arguments.first + arguments.cases):
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        draw = random.Random(case)
        data, slot_ns = make_case(captures, draw), draw.choice([wire.MILLISECOND, wire.SECOND, 10 * wire.SECOND])
        tracemalloc.start()
        try:
            chunk = draw.choice([1 << 20, 1 + len(data) // 7])
            counts["frames"] += read_to_windows(data, chunk, slot_ns, draw.choice([2, 1 << 20]))
        except UserError:
            counts["refused"] += 1
        except BaseException as error:
            error.add_note(f"in case {case}")
            raise
        counts["cases"], peak = counts["cases"] + 1, max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert peak < MOST_BYTES, f"case {case} took {peak:,} bytes"
        if time.monotonic() - started > arguments.seconds:
            break
    print(dict(counts), f"in {time.monotonic() - started:.0f} s; the largest took {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
