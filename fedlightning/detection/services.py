"""Which end of a window is the server, what its service is called, and which subnet an address is in."""

import numpy as np

from fedlightning.detection.answers import REQUEST
from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture import links
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.packets import NO_PORT, PROTOCOLS, protocol_name
from fedlightning.traffic.capture.transport import PORTS

INDUSTRIAL_PORTS = {
    102: "S7/MMS",
    502: "Modbus",
    1911: "Niagara Fox",
    1962: "PCWorx",
    2222: "EtherNet/IP",
    2404: "IEC 104",
    4712: "C37.118",
    4713: "C37.118",
    4840: "OPC UA",
    5007: "MELSEC",
    5094: "HART-IP",
    9600: "FINS",
    18245: "SRTP",
    20000: "DNP3",
    34962: "PROFINET",
    34964: "PROFINET",
    44818: "EtherNet/IP",
    47808: "BACnet",
    48898: "ADS",
}
WEB_PORTS = (80, 443, 8000, 8080, 8443)
FRAME_NAMES = {
    links.LLC: "LLC",
    links.ARP: "ARP",
    links.GOOSE: "GOOSE",
    links.SAMPLED_VALUES: "sampled values",
    links.PROFINET: "PROFINET",
    links.ETHERCAT: "EtherCAT",
    links.POWERLINK: "POWERLINK",
    0x88CC: "LLDP",
    0x88F7: "PTP",
}
_COMMON_PORTS = (*WEB_PORTS, 1433, 1521, 1883, 1900, 3128, 3306, 3389, 5060, 5353, 5355, 5432, 5900, 5985, 8883, 9100)

# Of a window's two ports, the one of the lower rank is the server's. `NO_PORT` indexes the last entry.
_WELL_KNOWN, _INDUSTRIAL, _COMMON, _REGISTERED, _EPHEMERAL = range(5)
_RANKS = np.full(PORTS + 1, _EPHEMERAL, np.uint8)
_RANKS[:32768], _RANKS[list(_COMMON_PORTS)], _RANKS[list(INDUSTRIAL_PORTS)] = _REGISTERED, _COMMON, _INDUSTRIAL
_RANKS[:1024] = _WELL_KNOWN
IS_INDUSTRIAL, IS_WEB = (np.isin(np.arange(PORTS + 1), list(ports)) for ports in (INDUSTRIAL_PORTS, WEB_PORTS))

# A service is `protocol << 17 | port`. Its port is `_NO_SERVICE_PORT` if the protocol has none, or neither port tells.
_PORT_BITS, _NO_SERVICE_PORT, _FRAMES = 17, PORTS, 256
_PRIVATE_IPV4 = ((10 << 24, 8), (0xAC10 << 16, 12), (0xC0A8 << 16, 16), (0xA9FE << 16, 16), (0x6440 << 16, 10))


def serves(port: np.ndarray, other_port: np.ndarray) -> np.ndarray:
    """Whether the first port is plainly the server's."""
    rank, other_rank = _RANKS[port], _RANKS[other_port]
    return (rank < other_rank) | ((rank == other_rank) & (rank <= _COMMON) & (port < other_port))


def find_services(windows: Verdicts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each window's service, whether its `src` is the server, and whether the ports leave that open.

    Ports alone decide, and not who sent the SYN, so that all windows of a connection agree.
    """
    src_port, dst_port, is_frame = windows["src_port"], windows["dst_port"], windows["ip_version"] == 0
    from_server, to_server = serves(src_port, dst_port) & ~is_frame, serves(dst_port, src_port) | is_frame
    either_way = ~from_server & ~to_server
    unnamed = either_way & ((src_port != dst_port) | (dst_port == NO_PORT))
    port = np.where(unnamed, _NO_SERVICE_PORT, np.where(from_server, src_port, dst_port))
    service = np.where(is_frame, _FRAMES, windows["protocol"].astype(np.int64)) << _PORT_BITS | port
    return service, from_server | (either_way & (windows["role"] != REQUEST)), either_way


def port_of(service: np.ndarray) -> np.ndarray:
    """An index for `IS_INDUSTRIAL` and `IS_WEB`."""
    return np.where(service >> _PORT_BITS == _FRAMES, _NO_SERVICE_PORT, service & (1 << _PORT_BITS) - 1)


def service_name(service: int) -> str:
    """Such as `tcp/502`, `icmp`, `udp` for a pair of unknown ports, or `frames/0x88b8`."""
    protocol, port = divmod(service, 1 << _PORT_BITS)
    if protocol == _FRAMES:
        return f"frames/0x{port:04x}"
    return protocol_name(protocol) if port == _NO_SERVICE_PORT else f"{protocol_name(protocol)}/{port}"


def service_code(name: str) -> int:
    """The inverse of `service_name`. Raises `ValueError`."""
    protocol, slash, port = name.lower().partition("/")
    number = _FRAMES if protocol == "frames" else PROTOCOLS.get(protocol) or int(protocol)
    if not 0 <= number <= _FRAMES or (slash and not 0 <= int(port, 0) < PORTS):
        raise ValueError(f"{name} is no service")
    return number << _PORT_BITS | (int(port, 0) if slash else _NO_SERVICE_PORT)


def frame_name(ether_type: int) -> str:
    return FRAME_NAMES.get(ether_type, f"EtherType 0x{ether_type:04x}")


def subnets(windows: Verdicts, end: str, ipv4_bits: int) -> np.ndarray:
    """A hash of the subnet of each `src` or `dst`. In IPv6 it is the /64."""
    prefix = np.where(windows["ip_version"] == 4, windows[f"{end}_low"] >> np.uint64(32 - ipv4_bits), 0)
    return mix(windows[f"{end}_high"] + np.uint64(ipv4_bits), prefix)


def is_private(windows: Verdicts, end: str) -> np.ndarray:
    """Whether each `src` or `dst` is an address that the internet does not route."""
    high, low = windows[f"{end}_high"], windows[f"{end}_low"]
    in_ipv4 = np.any([low >> 32 - bits == network >> 32 - bits for network, bits in _PRIVATE_IPV4], axis=0)
    return np.where(windows["ip_version"] == 6, (high >> 57 == 0xFC >> 1) | (high >> 54 == 0xFE80 >> 6), in_ipv4)
