"""Events in the form of Suricata's EVE log, which SIEMs already read."""

import hashlib
import re
from datetime import UTC, datetime
from ipaddress import ip_network
from typing import Any

from fedlightning.detection.severity import FINDINGS, SEVERITIES, Event, severity_of

OWN_KEY = "fedlightning"
# The upper half of the signature ids that are reserved for local rules. A site's own start at 1,000,000.
_SIGNATURE_IDS = range(1_500_000, 2_000_000)
_FLOW_IDS = 1 << 51  # as Suricata's, so that JavaScript reads them exactly
_DENIAL = "Detection of a Denial of Service Attack"
_CATEGORIES = {"flood": _DENIAL, "storm": _DENIAL, "scan": "Detection of a Network Scan"}
_OTHER_CATEGORY = "Potentially Bad Traffic"
_PROTOCOLS = {"icmpv6": "IPv6-ICMP"}
_MAC = re.compile(r"([0-9a-f]{2}:){5}[0-9a-f]{2}", re.IGNORECASE)


def as_eve(event: Event) -> dict[str, Any]:
    """An EVE record, with the whole event under `OWN_KEY`.

    Only what reports something new is an `alert`, so an incident counts once. Its `close`, like health and any unknown
    event, has our own `event_type`, and shares the `flow_id` of its `open`.
    """
    is_finding = event.get("event") in FINDINGS
    record = {
        "timestamp": _timestamp(event.get("time")),
        "flow_id": _hashed(f"{event.get('sensor')} {event['id']}") % _FLOW_IDS if "id" in event else None,
        "event_type": "alert" if is_finding else OWN_KEY,
        "vlan": None if event.get("vlan") is None else [event["vlan"]],
        **_ends(event),
        "alert": _alert(event) if is_finding else None,
        "host": event.get("sensor"),
        OWN_KEY: event,
    }
    return {key: value for key, value in record.items() if value is not None}


def _timestamp(time: str | None) -> str:
    """Always with microseconds, and with no colon in the offset."""
    moment = datetime.fromisoformat(time) if time else datetime.now(UTC)
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def _ends(event: Event) -> dict[str, Any]:
    """An incident's source is its busiest. A port or protocol is given if it has just one."""
    source = event.get("source") or next(iter(event.get("top_sources") or ()), None)
    destination = event.get("destination") or event.get("victim")
    macs = {key: end for key, end in (("src_mac", source), ("dest_mac", destination)) if _MAC.fullmatch(str(end))}
    addresses = {"src_ip": _address(source), "dest_ip": _address(destination)}
    protocol = event.get("protocol") or _only(event.get("protocols"))
    has_protocol = protocol and any(addresses.values())
    return {
        **addresses,
        "src_port": _only(event.get("source_ports")),
        "dest_port": event.get("port", _only(event.get("ports"))),
        "proto": _PROTOCOLS.get(protocol, str(protocol).upper()) if has_protocol else None,
        "ether": macs or None,
    }


def _address(text: object) -> str | None:
    """SIEMs refuse a record whose address is anything else, so a subnet is given by its first address."""
    try:
        return str(ip_network(str(text), strict=False).network_address)
    except ValueError:
        return None


def _only(values: list[Any] | None) -> Any:
    return values[0] if values and len(values) == 1 else None


def _alert(event: Event) -> dict[str, Any]:
    notice = str(event.get("notice", "")).replace("_", " ")
    name = event.get("attack") or notice or event.get("class") or event.get("kind") or "attack"
    return {
        "action": "allowed",
        "gid": 1,
        "signature_id": _SIGNATURE_IDS[_hashed(str(name)) % len(_SIGNATURE_IDS)],
        "rev": 1,
        "signature": f"FEDLIGHTNING {name}",
        "category": _CATEGORIES.get(event.get("kind", ""), _OTHER_CATEGORY),
        "severity": SEVERITIES.index(severity_of(event)) + 1,
    }


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8])
