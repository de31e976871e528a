"""Made-up floods of the usual kinds, and harmless traffic that resembles them. None comes from the simulator."""

import random

from tests.detection.traffic import PLC, packet
from tests.traffic import wire

SYN, RST, PSH, ACK = 0x02, 0x04, 0x08, 0x10
SECONDS, PEER = 20, "198.18.0.1"


def sent(rate, request, reply=None, sources=1, seconds=SECONDS, replies_every=1):
    """`request` and `reply` make a packet's content from its number."""
    for number in range(int(rate * seconds)):
        time, source = 1 + number / rate, 0xC6120001 + number % sources * 7
        yield packet(time, request(number), source, PLC, number)
        if reply and number % replies_every == 0:
            yield packet(time + 0.5 / rate, reply(number), PLC, source, number)


def crafted(flags, ports=60_000):
    rng = random.Random(0)
    return lambda n: wire.tcp(2000 + n % ports, 80, rng.getrandbits(32), rng.getrandbits(32), flags, 512)


def answer(flags, ports=60_000):
    return lambda n: wire.tcp(80, 2000 + n % ports, 0, 0, flags, 0)


def datagram(size, ports=1):
    return lambda n: wire.udp(2000 + n % ports, 9999, bytes(size))


def segment(size, reply_size, back=False, flags=PSH | ACK):
    """One end's segments of a connection."""
    ports = (80, 2000) if back else (2000, 80)
    return lambda n: wire.tcp(*ports, n * size, (n + back) * reply_size, flags, 8192, payload=bytes(size))


def fragments(rate):
    for number in range(rate * SECONDS):
        time, _ = packet(1 + number / rate, wire.udp(), PEER, PLC)
        content = wire.udp(payload=bytes(1472)) if number % 3 == 0 else (17, bytes(1480))
        ip = {"ident": number // 3 % 65536, "flags": int(number % 3 < 2), "offset": number % 3 * 1480}
        yield time, wire.frame(content, src=PEER, dst=PLC, **ip)


def floods(rate):
    many = 1 << 20
    return {
        "SYN, spoofed": sent(rate, crafted(SYN), sources=many),
        "SYN, spoofed and answered": sent(rate, crafted(SYN), answer(SYN | ACK), many),
        "SYN, one source": sent(rate, crafted(SYN)),
        "SYN, one source, refused": sent(rate, crafted(SYN), answer(RST | ACK)),
        "SYN, one flow": sent(rate, crafted(SYN, 1)),
        "SYN, one flow, answered": sent(rate, crafted(SYN, 1), answer(SYN | ACK, 1)),
        "ACK, spoofed": sent(rate, crafted(ACK), sources=many),
        "ACK, one source": sent(rate, crafted(ACK), answer(RST)),
        "ACK, one flow": sent(rate, crafted(ACK, 1)),
        "ACK, one flow, reset": sent(rate, crafted(ACK, 1), answer(RST, 1)),
        "RST, spoofed": sent(rate, crafted(RST), sources=many),
        "RST, one source": sent(rate, crafted(RST)),
        "RST, one flow": sent(rate, crafted(RST, 1)),
        "UDP, spoofed": sent(rate, datagram(100, 60_000), sources=many),
        "UDP, one source": sent(rate, datagram(512, 60_000)),
        "UDP, one flow, empty": sent(rate, datagram(0)),
        "UDP, one flow": sent(max(rate, 500), datagram(1000)),
        "ICMP, spoofed": sent(rate, lambda n: wire.icmp(), sources=many),
        "ICMP, one source": sent(rate, lambda n: wire.icmp(payload=bytes(56)), lambda n: wire.icmp(0, 0, bytes(56))),
        "fragments": fragments(rate),
        "reflection": sent(rate, datagram(440), sources=80),
        "SYN-ACK reflection": sent(rate, crafted(SYN | ACK), sources=300),
    }


def harmless():
    return {
        "fast polling": sent(1000, segment(12, 30), segment(30, 12, back=True)),
        "cyclic I/O": sent(500, datagram(24), lambda n: wire.udp(9999, 2000, bytes(24))),
        "download": sent(5000, segment(1460, 0, flags=ACK), segment(0, 1460, True, ACK), seconds=3, replies_every=2),
        "one side of a download": sent(3000, segment(1460, 0, flags=ACK), seconds=3),
        "its other side": sent(1500, segment(0, 2920, flags=ACK), seconds=3),
        "phasors over TCP": sent(60, segment(74, 0), segment(0, 74, True, ACK), replies_every=2),
        "phasors to a concentrator": sent(300, datagram(48), sources=6),
        "voice": sent(100, datagram(172)),
        "video": sent(200, datagram(1200)),
        "tunnel": sent(400, lambda n: (50, bytes(120))),
        "refused connections": sent(100, crafted(SYN), answer(RST | ACK), seconds=1),
        "lookups at start-up": sent(100, datagram(40, 100), lambda n: wire.udp(9999, 2000 + n, bytes(120)), seconds=1),
        "swarm": sent(7, datagram(100), sources=1000),
        "a monitor's pings": sent(20, lambda n: wire.icmp(payload=bytes(56)), lambda n: wire.icmp(0, 0, bytes(56))),
    }
