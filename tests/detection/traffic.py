"""Made-up captures, built packet by packet and apart from the product's simulator."""

import struct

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
