"""A simulated plant and four floods against it, written as ordinary pcap files."""

from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedlightning.dataset import BENIGN
from fedlightning.runs.cache import cached_folder, code_digest
from fedlightning.synthetic import plant_messages as messages
from fedlightning.synthetic.plant_flows import (
    CLIENT,
    NO_OPTIONS,
    SCALING,
    SEGMENT_SIZE,
    SERVER,
    TIMESTAMPS,
    Flows,
    Hosts,
    Stack,
)
from fedlightning.synthetic.plant_frames import ACK, ECHO_REPLY, ECHO_REQUEST, ICMP, PSH, RST, SYN, TCP, UDP, write_pcap

SEED = 0
SECONDS = 200  # how long the plant is watched

LINUX = Stack(64, True, TIMESTAMPS, 64240, 502)
OLD_LINUX = Stack(64, True, TIMESTAMPS, 29200, 229)
WINDOWS = Stack(128, True, SCALING, 64240, 1026)
EMBEDDED = Stack(255, False, SEGMENT_SIZE, 5840)
CONTROLLER = Stack(30, False, SEGMENT_SIZE, 8192)
# Tools that craft packets send bare headers, or copy those of an operating system.
CRAFTED = (
    Stack(64, False, NO_OPTIONS, 512),
    Stack(48, False, SEGMENT_SIZE, 1024),
    Stack(255, False, SCALING, 65535),
    LINUX,
    OLD_LINUX,
    WINDOWS,
)

SERVERS = Hosts(int(IPv4Address("10.20.0.1")), 6, (LINUX, WINDOWS, OLD_LINUX))
STATIONS = Hosts(int(IPv4Address("10.20.1.1")), 40, (WINDOWS, LINUX))
CONTROLLERS = Hosts(int(IPv4Address("10.20.2.1")), 120, (CONTROLLER, EMBEDDED, OLD_LINUX))
SENSORS = Hosts(int(IPv4Address("10.20.3.1")), 250, (EMBEDDED, LINUX, OLD_LINUX))
BOTS = Hosts(int(IPv4Address("198.18.0.1")), 65000, (LINUX, OLD_LINUX, WINDOWS, EMBEDDED))
FORGED = Hosts(int(IPv4Address("198.19.0.1")), 65000, CRAFTED)


def _modbus(rng: Generator) -> Iterator[Flows]:
    """Stations poll controllers over lasting connections, and a historian reads in fast bursts."""
    polling = Flows(rng, TCP, STATIONS, CONTROLLERS, 502, rng.uniform(0, 10, 200))
    _poll(polling, rng.choice([1, 2, 5, 5, 10], len(polling)), polls=np.full(len(polling), SECONDS))
    historian = Flows(rng, TCP, SERVERS, CONTROLLERS, 502, rng.uniform(0, SECONDS, 400))
    _poll(historian, historian.spread(0.0005, 0.02), polls=rng.integers(1, 12, len(historian)))
    historian.close()
    yield from (polling, historian)


def _poll(flows: Flows, period_seconds: np.ndarray, polls: np.ndarray) -> None:
    functions = flows.rng.choice([1, 3, 3, 3, 4, 6], len(flows))
    points = np.stack([flows.rng.integers(1, 17, len(flows)), functions, flows.spread(1, 120).astype(int)], axis=1)
    transactions = flows.rng.integers(2**16, size=len(flows)) * flows.chance(0.5)  # half start from zero
    flows.connect()
    for poll in range(polls.max()):
        active = (poll < polls) & (flows.seconds < SECONDS)
        asked = np.column_stack([transactions + poll, points]).tolist()
        requests = [messages.modbus_request(*fields) for fields in asked]
        flows.exchange(requests, [messages.modbus_response(*fields) for fields in asked], active)
        flows.answer(CLIENT, flags=ACK, where=active & (period_seconds > 0.2))  # else the next request carries it
        flows.wait(period_seconds, active)


def _mqtt(rng: Generator) -> Iterator[Flows]:
    """Sensors publish readings to a broker; some ask it to confirm them."""
    flows = Flows(rng, TCP, SENSORS, SERVERS, 1883, rng.uniform(0, 10, 220))
    period_seconds, confirmed = rng.choice([2, 5, 10, 10, 30], len(flows)), flows.chance(0.4)
    sizes = flows.spread(4, 90).astype(int)
    flows.connect()
    flows.exchange([messages.mqtt_connect(i) for i in range(len(flows))], [messages.MQTT_ACCEPTED] * len(flows))
    for number in range(1, SECONDS // period_seconds.min()):
        flows.wait(period_seconds)
        active = flows.seconds < SECONDS
        readings = zip((sizes + rng.integers(3, size=len(flows))).tolist(), (confirmed * number).tolist(), strict=True)
        flows.send(CLIENT, [messages.mqtt_publish(i, *r) for i, r in enumerate(readings)], PSH | ACK, active)
        flows.answer(SERVER, [messages.mqtt_confirmation(number)] * len(flows), PSH | ACK, active & confirmed)
        flows.answer(CLIENT, flags=ACK, where=active & confirmed)
        flows.answer(SERVER, flags=ACK, where=active & ~confirmed)
    yield flows


def _services(rng: Generator) -> Iterator[Flows]:
    """DNS and NTP look-ups, a few of them lost, and one-way syslog messages, alone or in bursts."""
    dns = Flows(rng, UDP, STATIONS, SERVERS, 53, rng.uniform(0, SECONDS, 2000))
    names = list(enumerate(rng.integers(3, 30, len(dns)).tolist()))
    dns.send(CLIENT, [messages.dns(*name, 0) for name in names])
    dns.answer(SERVER, [messages.dns(*name, int(rng.integers(1, 5))) for name in names], where=dns.chance(0.98))
    ntp = Flows(rng, UDP, SENSORS, SERVERS, 123, rng.uniform(0, SECONDS, 700))
    ntp.send(CLIENT, [messages.NTP_REQUEST] * len(ntp))
    ntp.answer(SERVER, [messages.NTP_RESPONSE] * len(ntp), where=ntp.chance(0.98))
    logs = Flows(rng, UDP, SENSORS, SERVERS, 514, rng.uniform(0, SECONDS, 1700))
    lines, gap_seconds = np.where(logs.chance(0.3), rng.integers(2, 15, len(logs)), 1), logs.spread(0.01, 0.5)
    for line in range(lines.max()):
        logs.send(CLIENT, [messages.syslog(size) for size in rng.integers(30, 150, len(logs))], where=line < lines)
        logs.wait(gap_seconds)
    yield from (dns, ntp, logs, _streams(rng))


def _streams(rng: Generator) -> Flows:
    """Vibration sensors stream blocks of readings at a steady pace, and nobody answers."""
    flows = Flows(rng, UDP, SENSORS, SERVERS, 5140, rng.uniform(0, 1, 80))
    blocks = [messages.filler(size) for size in rng.choice([16, 64, 256, 512, 1024, 1400], len(flows))]
    period_seconds = rng.choice([0.5, 1, 2], len(flows))
    while (active := flows.seconds < SECONDS).any():
        flows.send(CLIENT, blocks, where=active)
        flows.wait(period_seconds)
    return flows


def _pings(rng: Generator) -> Iterator[Flows]:
    """Monitoring checks that devices are alive, now and then with full-size pings; a few are switched off."""
    flows = Flows(rng, ICMP, STATIONS, SENSORS, 0, rng.uniform(0, SECONDS, 2200))
    sizes, echoes = rng.choice([32, 56], len(flows)), rng.choice([1, 1, 3, 4, 5], len(flows))
    sizes[(echoes > 1) & flows.chance(0.05)] = 1472
    _ping(flows, sizes, echoes, rng.choice([0.2, 1, 1], len(flows)), answered=flows.chance(0.97))
    yield flows


def _ping(flows: Flows, sizes: np.ndarray, echoes: np.ndarray, gap_seconds: np.ndarray, answered: np.ndarray) -> None:
    payloads = [messages.filler(size) for size in sizes]
    for echo in range(echoes.max()):
        flows.send(CLIENT, payloads, ECHO_REQUEST, echo < echoes)
        flows.answer(SERVER, payloads, ECHO_REPLY, (echo < echoes) & answered)
        flows.wait(gap_seconds)


def _web(rng: Generator) -> Iterator[Flows]:
    """Short HTTP connections from dashboards, and the odd connection that is refused or never answered."""
    flows = Flows(rng, TCP, STATIONS, SERVERS, 80, rng.uniform(0, SECONDS, 1800))
    fetches, agent_bytes = rng.choice([1, 1, 1, 2, 4], len(flows)), flows.spread(10, 400).astype(int)
    requests = [messages.http_request(size) for size in agent_bytes]
    flows.connect()
    for fetch in range(fetches.max()):
        pages = [messages.http_response(size) for size in flows.spread(20, 1300).astype(int)]
        flows.exchange(requests, pages, fetch < fetches)
        flows.answer(CLIENT, flags=ACK, where=fetch < fetches)
        flows.wait(flows.spread(0.005, 1), fetch + 1 < fetches)
    flows.close()
    failing = Flows(rng, TCP, STATIONS, CONTROLLERS, 80, rng.uniform(0, SECONDS, 150))
    refused = failing.chance(0.4)
    failing.send(CLIENT, flags=SYN)
    failing.answer(SERVER, flags=RST | ACK, where=refused)
    for seconds in (1, 2):
        failing.repeat_syn(CLIENT, seconds, ~refused)
    yield from (flows, failing)


def _waves(rng: Generator, waves: int, flows_each: int) -> np.ndarray:
    """Start times [waves × flows_each] of a flood that comes in waves of 30 to 30,000 new flows a second."""
    gaps = rng.exponential(1 / 30, (waves, flows_each)) / 1000 ** rng.random((waves, 1))
    return (rng.uniform(0, SECONDS, (waves, 1)) + gaps.cumsum(axis=1)).ravel()


def _flood_sizes(flows: Flows, usual: list[int]) -> np.ndarray:
    """Payload bytes: one of the sizes that flooding tools default to, or any that fits a frame."""
    return np.where(flows.chance(0.7), flows.rng.choice(usual, len(flows)), flows.rng.integers(1473, size=len(flows)))


def _http_flood(rng: Generator) -> Iterator[Flows]:
    """Bots request a page back to back from a server that is ever less able to give it, then drop the connection."""
    flows = Flows(rng, TCP, BOTS, SERVERS, 80, _waves(rng, 10, 100))
    fetches, overloaded = rng.integers(3, 9, len(flows)), flows.chance(0.5)
    requests = [messages.http_request(size) for size in flows.spread(10, 400).astype(int)]
    refusal = messages.http_response(0, b"503 Service Unavailable")
    pages = [messages.http_response(size) for size in flows.spread(20, 1300).astype(int)]
    responses = [refusal if busy else page for busy, page in zip(overloaded, pages, strict=True)]
    flows.connect()
    for fetch in range(fetches.max()):
        flows.exchange(requests, responses, fetch < fetches)
        flows.wait(flows.spread(0.0001, 0.005), fetch < fetches)
    flows.send(CLIENT, flags=RST | ACK)
    yield flows


def _icmp_flood(rng: Generator) -> Iterator[Flows]:
    """Single echoes from forged addresses, and bots that ping as fast as they can. The victim answers some."""
    forged = Flows(rng, ICMP, FORGED, CONTROLLERS, 0, _waves(rng, 12, 200))
    once = np.ones(len(forged), int)
    _ping(forged, _flood_sizes(forged, [0, 512, 1024, 1400, 1472]), once, once, answered=forged.chance(0.6))
    bots = Flows(rng, ICMP, BOTS, CONTROLLERS, 0, _waves(rng, 16, 100))
    sizes, echoes = _flood_sizes(bots, [56, 512, 1024, 1400, 1472]), rng.integers(6, 14, len(bots))
    _ping(bots, sizes, echoes, bots.spread(0.0001, 0.01), answered=bots.chance(0.7))
    yield from (forged, bots)


def _syn_flood(rng: Generator) -> Iterator[Flows]:
    """Forged SYNs. While its queue has room the victim answers, then gets a reset or repeats itself in vain."""
    flows = Flows(rng, TCP, FORGED, SERVERS, 80, _waves(rng, 20, 325))
    answered, reset = flows.chance(0.7), flows.chance(0.4)
    flows.send(CLIENT, flags=SYN)
    flows.answer(SERVER, flags=SYN | ACK, where=answered)
    flows.answer(CLIENT, flags=RST, where=answered & reset)
    for seconds in (1, 2):
        flows.repeat_syn(SERVER, seconds, answered & ~reset)
    yield flows


def _udp_flood(rng: Generator) -> Iterator[Flows]:
    """Single datagrams from forged addresses, and runs of them from bots at an echo service, which answers some."""
    forged = Flows(rng, UDP, FORGED, SERVERS, 9, _waves(rng, 14, 250))
    forged.send(CLIENT, [messages.filler(size) for size in _flood_sizes(forged, [0, 1, 18, 512, 1024, 1472])])
    bots = Flows(rng, UDP, BOTS, SERVERS, 7, _waves(rng, 26, 100))
    payloads = [messages.filler(size) for size in _flood_sizes(bots, [18, 32, 64, 512, 1024, 1472])]
    datagrams, gap_seconds = rng.integers(4, 14, len(bots)), bots.spread(0.00005, 0.005)
    answered = bots.chance(0.25)
    for datagram in range(datagrams.max()):
        bots.send(CLIENT, payloads, where=datagram < datagrams)
        bots.answer(SERVER, payloads, where=(datagram < datagrams) & answered)
        bots.wait(gap_seconds)
    yield from (forged, bots)


class Recording(NamedTuple):
    """One file of the simulated plant, all of whose packets have one label."""

    file: str
    label: str
    traffic: Callable[[Generator], Iterator[Flows]]


RECORDINGS = (
    Recording("simulated-modbus.pcap", BENIGN, _modbus),
    Recording("simulated-mqtt.pcap", BENIGN, _mqtt),
    Recording("simulated-services.pcap", BENIGN, _services),
    Recording("simulated-pings.pcap", BENIGN, _pings),
    Recording("simulated-web.pcap", BENIGN, _web),
    Recording("simulated-http-flood.pcap", "HTTP", _http_flood),
    Recording("simulated-icmp-flood.pcap", "ICMP", _icmp_flood),
    Recording("simulated-syn-flood.pcap", "TCP", _syn_flood),
    Recording("simulated-udp-flood.pcap", "UDP", _udp_flood),
)


def write_plant(folder: Path, seed: int = SEED) -> None:
    """Write the files of `RECORDINGS` into an existing folder. The same seed gives the same bytes."""
    for number, recording in enumerate(RECORDINGS):
        traffic = recording.traffic(np.random.default_rng([seed, number]))
        write_pcap(folder / recording.file, (flows.packets() for flows in traffic))


def plant_folder() -> Path:
    """The cached folder that holds the files of `RECORDINGS`, written on first use."""
    code = code_digest(*(f"synthetic/{file.name}" for file in sorted(Path(__file__).parent.glob("plant*.py"))))
    return cached_folder("simulated-plant", [SEED, SECONDS, code, np.__version__], write_plant)
