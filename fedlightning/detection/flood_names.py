"""What a flood is called."""

from collections import Counter

import numpy as np

from fedlightning.detection.answers import ACK, FIN, REQUEST, RST, SYN
from fedlightning.detection.services import INDUSTRIAL_PORTS, WEB_PORTS
from fedlightning.detection.verdicts import Cause, Verdicts
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, TCP, TCP_FLAGS, UDP, protocol_name

HELD_OPEN, FRAGMENTS = "held-open connections", "fragment flood"
REFLECTORS = {
    17: "QOTD",
    19: "chargen",
    53: "DNS",
    69: "TFTP",
    111: "portmap",
    123: "NTP",
    137: "NetBIOS",
    161: "SNMP",
    389: "CLDAP",
    500: "ISAKMP",
    520: "RIP",
    1194: "OpenVPN",
    1434: "MSSQL",
    1900: "SSDP",
    3283: "ARD",
    3702: "WS-Discovery",
    4500: "ISAKMP",
    5353: "mDNS",
    5683: "CoAP",
    10001: "Ubiquiti",
    11211: "memcached",
    37810: "DHDiscover",
    47808: "BACnet",
}
_SERVICES = INDUSTRIAL_PORTS | dict.fromkeys(WEB_PORTS, "HTTP") | {53: "DNS", 5060: "SIP"}
_SAMPLE = 200
_TELLING = (
    "protocol",
    "tcp_flags",
    "flags_seen",
    "src_port",
    "dst_port",
    "sends",
    "role",
    "fragment",
    "cause",
    "functions_low",
)


def flood_names(windows: Verdicts) -> Counter[str]:
    """The packets that these windows have under each name, by an even sample of the packets."""
    ends = np.cumsum(windows["packets"])
    drawn = Groups(np.searchsorted(ends, (np.arange(_SAMPLE) + 0.5) * ends[-1] / _SAMPLE))
    sample, found = windows.take(drawn.keys.astype(np.int64)), Counter[str]()
    for count, *values in zip(drawn.sums().tolist(), *(sample[name].tolist() for name in _TELLING), strict=True):
        found[_name(dict(zip(_TELLING, values, strict=True)))] += count * int(ends[-1])
    return found


def _name(window: dict[str, int]) -> str:
    protocol, flags, port = window["protocol"], window["tcp_flags"], window["dst_port"]
    service = "Modbus" if window["functions_low"] else _SERVICES.get(port)
    if protocol == UDP and window["src_port"] in REFLECTORS and window["src_port"] != port:
        return f"{REFLECTORS[window['src_port']]} reflection"
    if protocol in (ICMP, ICMPV6):
        return "ICMP flood" if window["role"] == REQUEST else "ICMP reflection"
    if window["fragment"]:
        return FRAGMENTS
    if protocol == UDP:
        return "DNS flood" if port == 53 else "UDP flood"
    if protocol != TCP:
        return f"{protocol_name(protocol).upper()} flood" if protocol_name(protocol).isalpha() else "IP flood"
    if window["cause"] == Cause.HELD:
        return HELD_OPEN
    carries_data = window["sends"] and (window["flags_seen"] & TCP_FLAGS["psh"] or not flags & SYN)  # not in its SYN
    if carries_data and service:
        return f"{service} flood"
    if flags & SYN:
        return "SYN-ACK reflection" if flags & ACK else "TCP connection flood" if carries_data else "SYN flood"
    if flags & (RST | FIN):
        return "RST flood" if flags & RST else "FIN flood"
    return "ACK flood" if flags & ACK and not window["sends"] else "TCP flood"
