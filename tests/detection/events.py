"""Made-up events, for the tests of the outputs."""

from fedlightning.traffic.capture.packets import SECOND_NS, iso_time

START_NS = 1_700_000_000 * SECOND_NS  # 2023-11-14 22:13:20 UTC


def at(seconds):
    return iso_time(START_NS + int(seconds * SECOND_NS))


def event(name, seconds=0, **fields):
    return {"event": name, "time": at(seconds), "sensor": "pumps", "model": "1a2b", "capture": "a.pcap", **fields}


def incident(name="open", start=40, end=60, **fields):
    usual = {
        "id": "first",
        "kind": "flood",
        "attack": "SYN flood",
        "severity": "high",
        "victim": "10.0.0.2",
        "start": at(start),
        "end": at(end),
        "ports": [502],
        "vlan": None,
        "sources": 900,
        "top_sources": ["198.51.100.7", "198.51.100.8"],
        "top_source_packets": {"198.51.100.7": 30, "198.51.100.8": 20},
        "protocols": ["tcp"],
        "protocol_packets": {"tcp": 20_000},
        "packets": 20_000,
        "packets_per_second": 1000.0,
        "bits_per_second": 480_000,
        "score": None,
        "filter": "ip.addr == 10.0.0.2 && tcp.port == 502",
    }
    return event(name, start + 1, **usual | fields)


def notice(**fields):
    ends = {"source": "10.0.0.9", "destination": "10.0.0.2", "protocol": "tcp", "port": 502}
    usual = {"id": "n", "notice": "first_write", "message": "10.0.0.9 writes to 10.0.0.2.", "severity": "medium"}
    return event("notice", **ends | usual | fields)


def health(status, **fields):
    return event("health", **{"status": status, "message": f"The input is {status}."} | fields)
