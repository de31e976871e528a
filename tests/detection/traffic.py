"""Made-up captures, built packet by packet and apart from the product's simulator."""

import shutil
import struct
import subprocess
from datetime import datetime

import pytest

import fedlightning
from tests.traffic import wire
from tests.traffic.wire import SECOND

START = 1_700_000_000 * SECOND
PLC = "10.0.0.5"


def packet(seconds, carried, src, dst, number=0):
    return START + round(seconds * SECOND), wire.frame(
        carried, src=address(src), dst=address(dst), ident=number % 65536
    )


def address(host):
    return struct.pack(">I", host) if isinstance(host, int) else bytes(map(int, host.split(".")))


def polling(seconds, stations=3, start=0, rate=1):
    for station in range(stations):
        for poll in range(int(seconds * rate)):
            time, host, message = start + (poll + 0.01) / rate, f"10.0.1.{station + 1}", wire.modbus(poll % 65536)
            yield packet(time, wire.tcp(40000, 502, poll * 12, poll * 12, 0x18, payload=message), host, PLC, poll)
            yield packet(
                time + 0.4 / rate, wire.tcp(502, 40000, poll * 12, poll * 12, 0x18, payload=message), PLC, host, poll
            )


def spoofed(count, start, seconds, victim=PLC):
    for number in range(count):
        syn = wire.tcp(2000 + number % 60000, 80, number, flags=0x02, window=512)
        yield packet(start + seconds * number / count, syn, 0xC6120000 + number * 7, victim, number)


def one_flow(carried, count, start, seconds, reply=None):
    for number in range(count):
        time = start + seconds * number / count
        yield packet(time, carried, "198.18.0.1", PLC, number)
        if reply:
            yield packet(time + 1.5 * seconds / count, reply, PLC, "198.18.0.1", number)


def as_bytes(*parts):
    return wire.pcap(sorted(record for part in parts for record in part))


def write(path, *parts):
    path.write_bytes(as_bytes(*parts))
    return path


def session(client, server, port, start, requests, gap=1.0, client_port=50000, request=b"GET / HTTP/1.1", ends=True):
    """A TCP connection with so many requests, each answered."""
    script = [(0, True, 0x02, b""), (0.001, False, 0x12, b""), (0.002, True, 0x10, b"")]
    for number in range(requests):
        script += [(0.003 + number * gap, True, 0x18, request), (0.003 + (number + 0.4) * gap, False, 0x18, request)]
    if ends:
        script += [(script[-1][0] + 0.001, True, 0x11, b""), (script[-1][0] + 0.002, False, 0x11, b"")]
    for number, (time, asks, flags, payload) in enumerate(script):
        ports, hosts = ((client_port, port), (client, server)) if asks else ((port, client_port), (server, client))
        yield packet(start + time, wire.tcp(*ports, number, number, flags, payload=payload), *hosts, number)


def frames(ether_type, rate, start, seconds, src=1, dst=0x010CCD010001, payload=lambda number: b"\x40\0" + bytes(44)):
    """Frames without IP. `src` is a MAC address as a number, or gives one for each frame."""
    for number in range(round(rate * seconds)):
        ends = dst.to_bytes(6) + (src(number) if callable(src) else src).to_bytes(6)
        yield START + round((start + number / rate) * SECOND), ends + struct.pack(">H", ether_type) + payload(number)


def tagged(records, vlan):
    return [(time, frame[:12] + struct.pack(">HH", 0x8100, vlan) + frame[12:]) for time, frame in records]


def events(detector, path, *kinds):
    return [alert for alert in fedlightning.detect(detector, [path]) if alert["event"] in kinds]


def seconds_of(alert, key="time"):
    return datetime.fromisoformat(alert[key]).timestamp() - START / SECOND


def assert_filter_parts(alert, attack, process, folder):
    """By tshark, the alert's filter takes 95% of the attack and at most 1% of the process traffic."""
    if not shutil.which("tshark"):
        pytest.skip("tshark is not installed")
    path = folder / "filtered.pcap"
    path.write_bytes(wire.pcap([*attack, *process]))
    command = ["tshark", "-nr", path, "-Y", alert["filter"], "-T", "fields", "-e", "frame.number"]
    taken = list(map(int, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()))
    beside = [time for time, _ in process if min(attack)[0] <= time <= max(attack)[0]]
    of_attack = sum(number <= len(attack) for number in taken)
    assert of_attack >= 0.95 * len(attack) and len(taken) - of_attack <= 0.01 * len(beside), alert["filter"]
